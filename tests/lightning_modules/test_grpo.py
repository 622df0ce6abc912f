"""GRPO and distillation against a plain reference, and their engines."""

import copy
import itertools
import statistics

import pytest
import torch
from lightning.pytorch import Callback
from support import sglang
from support.data import largest_difference, read_jsonl, write_jsonl
from support.families import save_family
from support.training import fit
from support.vision import save_vision_family, write_image
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm import StagelmError
from stagelm.callbacks import SaveResult
from stagelm.datamodules import PromptData, SupervisedData
from stagelm.generation.loop import complete
from stagelm.generation.rows import Request
from stagelm.generation.sampling import Sampling
from stagelm.lightning_modules import GRPO, Distiller, LoraLM
from stagelm.models.source import ModelSource
from stagelm.models.weights import for_inference
from stagelm.rollouts import weights

UNEVEN = {"rewards": "support.policies:uneven", "reward_key": "score", "group_size": 4, "max_new_tokens": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    save_family(folder / "teacher", "qwen3")
    model = AutoModelForCausalLM.from_pretrained(save_family(folder / "base", "llama"))
    model.generation_config.eos_token_id = [2, *range(210, 265)]  # so that responses end at different lengths
    model.save_pretrained(folder / "base")
    write_jsonl(folder / "train.jsonl", [{"prompt": f"q{'x' * i}", "answer": "a"} for i in range(6)])
    return folder


def data(folder, **options):
    return PromptData(str(folder / "train.jsonl"), **{"holdout": 0, "batch_size": 3} | options)


class Watcher(Callback):
    """For each optimizer step: its rollout, the weights before it, and its gradient."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = {name: weight for name, weight in module.network.named_parameters() if weight.requires_grad}
        gradient = torch.cat([weight.grad.flatten() for weight in trained.values()])
        self.steps.append((module.rollout, copy.deepcopy(module.network), gradient.clone()))


def token_log_probs(model, sample, temperature):
    tokens = torch.tensor(sample.tokens)
    every = (model(tokens[None]).logits[0, :-1] / temperature).log_softmax(-1)
    return every[range(len(every)), tokens[1:]][-sample.response_length :]


def reference_loss(groups, now, then, start, teacher, settings):
    """One sample and one token at a time."""
    losses, temperature = [], settings.get("temperature", 1)
    for group in groups:
        counted = [s for s in group if s.status in ("completed", "truncated") and not s.remove_sample]
        rewards = [s.reward or 0 for s in counted]
        for sample, reward in zip(counted, rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            new, old, first, taught = (
                token_log_probs(m, sample, temperature) for m in (now, then, start, teacher or start)
            )
            own = []
            for t in itertools.compress(range(sample.response_length), sample.loss_mask):
                ratio, gain = (
                    (new[t] - old[t].item()).exp(),
                    advantage + (taught[t] - old[t]).item() * settings.get("teacher_weight", 0),
                )
                loss = -min(ratio * gain, ratio.clamp(0.8, 1 + settings.get("clip_high", 0.2)) * gain)
                if "importance_cap" in settings:
                    loss = loss * min((old[t] - sample.rollout_log_probs[t]).exp().item(), settings["importance_cap"])
                gap = first[t].item() - new[t]
                own.append(loss + settings.get("kl_weight", 0) * (gap.exp() - gap - 1))
            losses.append(torch.stack(own))
    return torch.stack([own.mean() for own in losses]).mean() if settings.get("average") else torch.cat(losses).mean()


class Skewed(Callback):
    """As if the engine's probabilities were not quite the trainer's."""

    def setup(self, trainer, module, stage):
        sample_share = module.sample_share

        def skewed(*arguments):
            groups = sample_share(*arguments)
            for sample in itertools.chain(*groups.values()):
                sample.rollout_log_probs = [value + (i % 3 - 1) for i, value in enumerate(sample.rollout_log_probs)]
            return groups

        module.sample_share = skewed


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 0, "kl_weight": 0.3, "temperature": 0.7, "clip_high": 0.28},
        {"kl_weight": 0.3, "average": "sample", "importance_cap": 2},
        {"generate_function": "support.policies:with_tools", "max_new_tokens": 30, "average": "sample"},
        {"rewards": "support.policies:brittle"},
        {"teacher_weight": 0.5, "temperature": 1.3},
        {"teacher_weight": 1, "rewards": None, "lora_rank": 0},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_loss_and_gradients_equal_a_plain_reference(folder, tmp_path, settings, monkeypatch):
    monkeypatch.setattr("stagelm.batch._CHUNK_LOGITS", 1)
    monkeypatch.setattr("stagelm.batch._FEWEST_LABELS", 32)
    teacher = AutoModelForCausalLM.from_pretrained(folder / "teacher") if "teacher_weight" in settings else None
    module = (
        Distiller(folder / "base", folder / "teacher", **UNEVEN | settings)
        if teacher
        else GRPO(folder / "base", **UNEVEN | settings)
    )
    watcher, prompts = Watcher(), data(folder, updates=2, lr=0.05, batch_size=2)
    _, _, trainer = fit(tmp_path, prompts, watcher, Skewed(), model=module, accumulate_grad_batches=2)
    assert len(watcher.steps) == 4 and trainer.callback_metrics["train/clip_share"] > 0
    for i, (rollout, now, gradient) in enumerate(watcher.steps):
        loss = reference_loss(rollout.groups, now, watcher.steps[i - i % 2][1], watcher.steps[0][1], teacher, settings)
        expected = torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [w for w in now.parameters() if w.requires_grad])]
        )
        assert (gradient - expected).norm() < 2e-4 * expected.norm()
    assert trainer.callback_metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert (
        len({sample.response_length for rollout, *_ in watcher.steps for sample in rollout.samples}) > 1
        or "generate_function" in settings
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_equal_rows_are_computed_once_and_give_what_they_give_alone(family, tmp_path):
    model, sizes = AutoModelForCausalLM.from_pretrained(save_family(tmp_path, family)), []
    requests = [Request([5, 6, 7][: 2 + i // 6], 6, i) for i in range(12)]
    alone = complete(model, requests, {2}, Sampling(0.2), batch_size=1, log_probs=True)
    model.register_forward_pre_hook(lambda _, __, options: sizes.append(len(options["input_ids"])), with_kwargs=True)
    together = complete(model, requests, {2}, Sampling(0.2), log_probs=True)
    assert (
        [own.tokens for own in together] == [own.tokens for own in alone]
        and sizes[0] == 2 < sizes[-1]
        and sizes[1] < 12
    )
    assert together[-1].log_probs == pytest.approx(alone[-1].log_probs, abs=1e-3)


def test_samples_record_what_happened_and_a_tools_tokens_are_masked(folder, tmp_path):
    module = GRPO(
        folder / "base", **UNEVEN | {"generate_function": "support.policies:with_tools", "max_new_tokens": 30}
    )
    fit(tmp_path, data(folder, lr=0), model=module)
    for sample in module.rollout.samples:
        given = module.tokenizer.decode(
            [t for t, m in zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True) if not m]
        )
        assert given in ("[</s>]</s><|tool|>ok<|assistant|>", "[</s>]<|tool|>ok<|assistant|>")
        assert sample.tokens.count(2) <= 4 and sample.weight_versions == ["0-1"] * 3 and sample.non_generation_time > 0
        expected = token_log_probs(module.network, sample, 1) * torch.tensor(sample.loss_mask)
        assert sample.rollout_log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        assert (sample.label, sample.generate_function_path) == ("a", "support.policies:with_tools")


def test_a_stop_text_ends_a_turn_and_the_limit_closes_the_function(trained, tmp_path):
    train = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "abc"}])
    module = GRPO(trained / "run", generate_function="support.policies:until_b", rewards=None, temperature=0.1)
    fit(tmp_path, PromptData(train, holdout=0), model=module)
    assert {(s.response, s.status, s.reward - s.index) for s in module.rollout.samples} == {("cb", "truncated", 0)}


@pytest.mark.parametrize("drop", [False, True])
def test_a_step_of_equal_rewards_changes_nothing(folder, tmp_path, drop, caplog):
    module = GRPO(folder / "base", **UNEVEN | {"rewards": "support.policies:constant"}, drop_flat_groups=drop)
    _, recorder, trainer = fit(tmp_path, data(folder, lr=0.1, epochs=5), model=module)
    assert largest_difference(recorder.starts[0], recorder.ends[-1]) == 0 and "nothing is learned" in caplog.text
    assert trainer.callback_metrics["train/trained_share"] == (not drop)


def test_a_reward_that_raises_fails_its_sample_and_is_counted(folder, tmp_path, caplog):
    module = GRPO(folder / "base", **UNEVEN | {"rewards": "support.policies:brittle"})
    _, _, trainer = fit(tmp_path, data(folder), model=module)
    assert trainer.callback_metrics["train/status/failed"] == 0.25
    assert caplog.text.count("support.policies:brittle: KeyError: 'no luck'") == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reward_key": None}, "set reward_key"),
        ({"rewards": None, "generate_function": "support.policies:with_tools"}, "no reward"),
    ],
)
def test_a_run_whose_every_sample_fails_stops(folder, tmp_path, settings, cause):
    with pytest.raises(StagelmError, match=f"Every sample fails.*{cause}"):
        fit(tmp_path, data(folder), model=GRPO(folder / "base", **UNEVEN | settings))


def test_another_vocabulary_is_refused_at_the_start(folder, trained, tmp_path):
    with pytest.raises(StagelmError, match="another vocabulary"):
        fit(tmp_path, data(folder), model=Distiller(folder / "base", trained / "run"))


def test_prompts_in_every_shape_with_their_labels_and_media(tmp_path):
    write_image(tmp_path / "a.png", 0)
    chat = [{"from": "human", "value": "1"}, {"from": "gpt", "value": "2"}, {"from": "human", "value": "3"}]
    rows = [
        {"question": "q", "answer": "007", "testCases": 3, "note": ""},
        {"instruction": "i", "input": "x", "output": "o"},
        {"conversations": [*chat, {"from": "gpt", "value": "4"}]},
        {"text": "t", "answer": 1.5},
        {"prompt": "<image>?", "label": "l", "images": ["a.png"]},
        {"prompt": "no label"},
        {"prompt": "<video>", "label": "l"},
        {"prompt": "<audio>", "label": "l", "audios": ["a.png"]},
        {"prompt": "x" * 99, "label": "l"},
    ]
    module = GRPO(
        save_vision_family(tmp_path / "base", "idefics3"), rewards=["exact_match", "regex:[a-z]"], max_new_tokens=3
    )
    prompts = PromptData(write_jsonl(tmp_path / "t.jsonl", rows), holdout=0, max_bad_share=1, max_length=50)
    _, _, trainer = fit(tmp_path, prompts, SaveResult(), model=module)
    first = {str(group[0].label): group[0] for group in module.rollout.groups}
    assert first.keys() == {"007", "o", "4", "1.5", "l"} and trainer.callback_metrics["train/rollout_gap"] < 1e-4
    assert (first["007"].metadata, first["o"].prompt, len(first["4"].prompt)) == (
        {"testCases": 3, "note": ""},
        "i\n\nx",
        3,
    )
    assert first["l"].multimodal_inputs == {"images": [str(tmp_path / "a.png")]}
    causes = [entry["cause"] for entry in read_jsonl((tmp_path / "skipped.jsonl").read_text())]
    expected = ["no label", 'no "videos"', "takes no audio, only image", "more than max_length 50"]
    assert all(part in cause for part, cause in zip(expected, causes, strict=True))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_weights_for_a_server_are_the_merged_model_in_bounded_buckets(family, folder, tmp_path):
    module = LoraLM(save_family(tmp_path / "base", family), special_tokens=["<new>"])
    fit(tmp_path, SupervisedData(str(folder / "train.jsonl"), holdout=0, lr=0.1), SaveResult(), model=module)
    buckets = weights.manifest(module.causal_lm, 20_000)
    assert (
        all(len(bucket) == 1 or sum(info.size for info in bucket) <= 20_000 for bucket in buckets) and len(buckets) > 2
    )
    weights.write_weights(module.causal_lm, tmp_path / "weights", 20_000)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "weights", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert largest_difference(loaded.state_dict(), for_inference(ModelSource(tmp_path), "cpu").state_dict()) < 1e-6
    assert len(AutoTokenizer.from_pretrained(tmp_path / "model")) == loaded.config.vocab_size


def test_a_server_gets_each_steps_weights_and_its_faults_are_outlasted(folder, tmp_path):
    with sglang.serving("busy", "slow", "refuse", *["abort"] * 4) as server:
        watcher, options = Watcher(), {"server_concurrency": 3, "server_timeout": 1, "temperature": 0.8}
        fit(
            tmp_path,
            data(folder, lr=0.1),
            watcher,
            model=GRPO(folder / "base", **UNEVEN, server_url=server.url, **options),
        )
    assert server.versions == ["0-0", "0-1"] and 1 < server.most_open <= 3
    assert [path.name for path in (tmp_path / "server-weights").iterdir()] == ["0-1"]
    [failed] = [sample for sample in watcher.steps[0][0].samples if not sample.is_usable]
    assert "HTTP 400" in failed.metadata["error"] and any(
        len(s.weight_versions) > 1 for s in watcher.steps[0][0].samples
    )
    for version, (rollout, network, _) in zip(server.versions, watcher.steps, strict=True):
        for sample in (sample for sample in rollout.samples if sample.is_usable):
            assert sample.rollout_log_probs == pytest.approx(token_log_probs(network, sample, 0.8).tolist(), abs=1e-4)
            assert set(sample.weight_versions) == {version} and sample.response_length <= 5


def test_a_server_that_is_gone_or_has_other_weights_stops_the_run(folder, tmp_path):
    def train(server):
        fit(tmp_path, data(folder), model=GRPO(folder / "base", **UNEVEN, server_url=server.url, server_retries=0))

    for faults, cause in (
        (["stale"], "weight version other, not 0-0"),
        (["busy"] * 12, "answered no request: HTTP 503"),
    ):
        with sglang.serving(*faults) as server, pytest.raises(StagelmError, match=cause):
            train(server)
    with pytest.raises(StagelmError, match="did not load .* must be running"):
        train(server)
