"""Reward and generate functions that were written for slime."""

import sys
from importlib import import_module
from unittest import mock

import pytest
from support import sglang
from support.data import largest_difference, pairs
from support.families import save_family
from support.training import fit

from stagelm import StagelmError
from stagelm.datamodules import PromptData
from stagelm.lightning_modules import GRPO
from stagelm.rollouts.slime import modules

OURS = {"rewards": "support.policies:uneven", "reward_key": "score", "group_size": 4, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("base"), "qwen3_moe")


@pytest.fixture
def trained(base, tmp_path):
    def train(prompts=4, **options):
        options = {
            k: f"support.for_slime:{v}" if k in ("rewards", "generate_function") else v for k, v in options.items()
        }
        data = PromptData(pairs(prompts), pairs(1), batch_size=2, lr=0.01)
        module, recorder, trainer = fit(tmp_path, data, model=GRPO(base, **OURS | options), num_sanity_val_steps=0)
        return module.rollout.samples, recorder, trainer.callback_metrics

    return train


@pytest.mark.parametrize(
    "options", [{"rewards": "reward"}, {"rewards": "rewards"}, {"generate_function": "as_usual", "rewards": "reward"}]
)
def test_they_train_the_same_model_as_our_own_forms(options, trained):
    (samples, recorder, metrics), (expected, ours, our_metrics) = (
        trained(replay_routing=True, **own) for own in (options, {})
    )
    assert metrics["valid/reward"] == our_metrics["valid/reward"] > 0
    for name in ("prompt", "tokens", "response", "reward", "status", "label", "weight_versions"):
        assert [getattr(own, name) for own in samples] == [getattr(own, name) for own in expected]
    assert largest_difference(recorder.ends[0], ours.ends[0]) == 0 < largest_difference(ours.starts[0], ours.ends[0])


def test_a_tools_tokens_bear_no_loss_in_this_process_or_with_a_server(trained):
    with sglang.serving("busy") as server:
        for url in (None, server.url):
            samples, _, metrics = trained(generate_function="with_a_tool", server_url=url)
            assert all(own.is_usable and own.loss_mask.count(0) == 4 and own.tool_calls == 1 for own in samples)
            assert metrics["train/rollout_gap"] < 1e-5 and all("[ok]" in own.response for own in samples)
        assert len(server.requests) > 2 * 4 * 4


def test_functions_that_wait_for_each_other_and_keep_no_log_probs_are_trained_on(trained, monkeypatch):
    monkeypatch.setattr("stagelm.rollouts.slime.playing._PATIENCE", 0.01)
    samples, recorder, metrics = trained(generate_function="by_text", importance_cap=2)
    assert [own.reward for own in samples] == [own.index for own in samples] == list(range(8))
    assert not set("abcde") & set("".join(own.response for own in samples))
    assert metrics["train/rollout_gap"] == 0 < largest_difference(recorder.starts[0], recorder.ends[0])


def test_a_reward_may_ask_a_server_and_what_it_lacks_fails_its_sample_alone(trained):
    with sglang.serving() as server:
        server.judge = lambda body: (200, {"score": len(body["response"])})
        samples, _, _ = trained(rewards="judged", slime_args={"rm_url": f"{server.url}/judge"})
    assert all(own.reward == len(own.response) for own in samples if own.index % 4)
    assert "args has no missing; give it one with slime_args" in samples[0].metadata["error"]


def test_mistakes_are_named(trained):
    samples, _, _ = trained(generate_function="mistaken")
    for sample, cause in zip(samples, ("has min_p", "not the model's", "a list, and not one sample"), strict=False):
        assert cause in sample.metadata["error"]
    assert all(own.is_usable for own in samples[3:])
    samples, _, _ = trained(rewards="exiting")
    assert "CancelledError" in samples[0].metadata["error"] and "SystemExit" in samples[1].metadata["error"]
    with pytest.raises(StagelmError, match="Set temperature"):
        trained(slime_args={"rollout_temperature": 0.3})
    with pytest.raises(StagelmError, match="it gave 1 rewards for 4 samples"):
        trained(rewards="too_few")


def test_an_installed_slimes_graders_are_found_and_their_package_is_run_only_if_needed(tmp_path, monkeypatch):
    (graders := tmp_path / "slime/rollout/rm_hub").mkdir(parents=True)
    (graders / "f1.py").write_text("score = 1")
    (graders / "__init__.py").write_text("from slime.utils.types import Sample\nfrom .f1 import score as async_rm")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] == "slime"]:
            del sys.modules[name]
        modules.install()
        assert import_module("slime.rollout.rm_hub.f1").score == 1
        assert "async_rm" not in vars(sys.modules["slime.rollout.rm_hub"])
        from slime.rollout.rm_hub import async_rm

        assert async_rm == 1
