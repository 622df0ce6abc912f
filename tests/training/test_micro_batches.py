"""A batch that is computed in passes gives the step of the whole batch."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from support.command import stagelm
from support.data import TINY, history, largest_difference, pairs, result_weights, write_jsonl
from support.families import save_family
from support.training import fit

from stagelm import StagelmError
from stagelm.batch import Batch, Example
from stagelm.callbacks import WarmupCosine
from stagelm.datamodules import DecisionData, PreferenceData, PromptData, SupervisedData
from stagelm.kernels import block
from stagelm.lightning_modules import GRPO, Decider, Eagle3Draft, LoraLM, Outcome, PreferenceLM, TinyLM
from stagelm.training import micro_batches
from stagelm.training.muon import MuonBesideAdamW

SGD = {"optimizer": torch.optim.SGD}
SMALL = {"epochs": 1, "lr": 0.5, "batch_size": 6, "holdout": 0}
ROWS = pairs(14)
RANKED = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in ROWS]
LABELLED = [{"text": row["prompt"] * 9, "label": "abc"[i % 3]} for i, row in enumerate(ROWS)]
UNEVEN = {"rewards": "support.policies:uneven", "reward_key": "score", "group_size": 3, "max_new_tokens": 4}
CASES = {
    "tiny": lambda base, **own: (TinyLM(**TINY, **own), SupervisedData(ROWS, ROWS, **SMALL)),
    "decider": lambda base, **own: (Decider(base, lora_dropout=0, **own), DecisionData(LABELLED, LABELLED, **SMALL)),
    "padded": lambda base, **own: (
        LoraLM(base, lora_dropout=0, attention="eager", **own),
        SupervisedData(ROWS, ROWS, **SMALL),
    ),
    "orpo": lambda base, **own: (PreferenceLM(base, "orpo", **own), PreferenceData(RANKED, RANKED, **SMALL)),
    "kto": lambda base, **own: (PreferenceLM(base, "kto", **own), PreferenceData(RANKED, RANKED, **SMALL)),
    "grpo": lambda base, **own: (GRPO(base, kl_weight=0.1, **UNEVEN, **own), PromptData(ROWS, ROWS, **SMALL)),
    "eagle3": lambda base, **own: (Eagle3Draft(base, steps=2, **own), SupervisedData(ROWS, ROWS, **SMALL)),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("passes") / "base", "llama", num_hidden_layers=8, initializer_range=0.05)


def batch_of(rows):
    return Batch.from_examples([Example(np.array(row), np.ones(len(row), bool)) for row in rows])


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), max_size=20), st.integers(1, 100), st.booleans())
def test_each_example_is_in_one_pass_and_a_pass_keeps_to_its_limit(rows, limit, on_trees):
    batch = batch_of(rows)
    groups = micro_batches.MicroBatches(Trainer(barebones=True), 1, limit, on_trees).split(batch)
    assert sorted(i for group in groups for i in group) == list(range(len(rows)))
    for group in groups:
        width = max((len(rows[i]) for i in group), default=0)
        assert (batch.select(group).size if on_trees else len(group) * width) <= max(limit, 2 * width)


def test_a_long_prefix_is_not_computed_for_each_example():
    batch = batch_of([[9] * 500 + [i] * 20 for i in range(10, 60)])
    assert sum(batch.select(group).size for group in micro_batches.split_tree(batch, 100)) < 1.5 * batch.size


@pytest.mark.parametrize(("case", "accumulation"), [*((case, 1) for case in CASES), ("tiny", 2), ("grpo", 2)])
def test_passes_change_no_weight_and_no_metric(base, tmp_path, case, accumulation):
    def train(limit):
        module, data = CASES[case](base, tokens_per_pass=limit, **SGD)
        calls = mock.Mock(return_value=None)
        module.register_forward_hook(calls)
        *_, trainer = fit(tmp_path, data, model=module, accumulate_grad_batches=accumulation)
        metrics = {
            name: float(trainer.callback_metrics[name]) for name in ("train/loss", "train/grad_norm", "valid/loss")
        }
        return module.state_dict(), metrics, calls.call_count

    (whole, expected, few), (split, actual, many) = train(None), train(12)
    assert many > few + 2 and largest_difference(whole, split) < 1e-5 and actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_ranks_with_unequal_passes_train_the_same_model(base, tmp_path, strategy):
    write_jsonl(tmp_path / "rows.jsonl", RANKED[:13])
    flags = ["--config=dpo", "--model.base", base, "--data.train=rows.jsonl", "--data.valid=rows.jsonl"]
    flags += [
        "--model.loss=kto",
        "--data.batch_size=6",
        "--trainer.precision=32-true",
        "--optimizer=SGD",
        "--data.lr=1",
        "--verdict.rows=0",
    ]
    stagelm("fit", *flags, "--run_dir=one", cwd=tmp_path).ok()
    flags += ["--model.tokens_per_pass=12", "--trainer.devices=2", "--trainer.strategy", strategy]
    stagelm("fit", *flags, "--run_dir=two", cwd=tmp_path, ranks=2).ok()
    assert largest_difference(result_weights(tmp_path / "one"), result_weights(tmp_path / "two")) < 1e-5
    assert history(tmp_path / "two") == [pytest.approx(record, abs=1e-5) for record in history(tmp_path / "one")]


class HardestHalf(LoraLM):
    """A loss that compares the examples of a batch."""

    def forward(self, batch):
        log_probs = self.log_probs(batch)
        return Outcome(-log_probs.sort().values[: len(log_probs) // 2].sum(), len(log_probs))


class Declared(HardestHalf):
    is_additive = True


@pytest.mark.parametrize(("kind", "is_split"), [(LoraLM, True), (HardestHalf, False), (Declared, True)])
def test_a_loss_of_ones_own_gets_whole_batches_unless_it_says_otherwise(base, tmp_path, monkeypatch, kind, is_split):
    monkeypatch.setattr(micro_batches, "_CPU_ACTIVATIONS", 1)
    monkeypatch.setattr(micro_batches, "_FEWEST_TOKENS", 12)
    module, calls = kind(base), mock.Mock(return_value=None)
    module.register_forward_hook(calls)
    fit(tmp_path, SupervisedData(ROWS, **SMALL), model=module)
    assert (calls.call_count > 3) == is_split
    if not is_split:
        with pytest.raises(StagelmError, match="is_additive"):
            kind(base, tokens_per_pass=12)


def test_only_what_would_not_fit_is_recomputed(tmp_path, monkeypatch):
    def train(free):
        monkeypatch.setattr("stagelm.hardware.free_bytes", lambda _: free)
        rows = [{"prompt": "a", "answer": "b" * length} for length in (5, 700)]
        with mock.patch.object(block, "_NODE", wraps=block._NODE) as blocks:
            data = SupervisedData(rows, holdout=0, epochs=1, batch_size=1, max_length=800)
            model, *_ = fit(tmp_path, data, model=TinyLM(**TINY | {"tokenizer": "hybrid", "vocab_size": 300}))
        assert not model.network.get_input_embeddings()._forward_hooks
        return model.state_dict(), blocks.call_count

    (roomy, calls), (tight, more_calls) = train(1e12), train(1e3)
    assert more_calls == calls + TINY["num_layers"] and largest_difference(roomy, tight) == 0


# Fewer steps


def test_a_flat_rate_falls_in_a_straight_line_at_the_end():
    schedule = WarmupCosine(2, 0, final_share=0.2, decay_share=0.5)
    expected = [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    assert [schedule.factor(step, 10) for step in range(1, 11)] == pytest.approx(expected)


@pytest.mark.parametrize("faster", ["lora_B", "embed_tokens"])
def test_some_weights_learn_at_a_multiple_of_the_rate(base, tmp_path, faster):
    def change(factor):
        model = LoraLM(base, lora_plus_ratio=factor, **SGD)
        model = model if faster == "lora_B" else TinyLM(**TINY, embedding_lr_factor=factor, **SGD)
        _, recorder, _ = fit(tmp_path, SupervisedData(ROWS[:6], **SMALL), model=model)
        return {name: value - recorder.starts[0][name] for name, value in model.state_dict().items()}

    expected = {name: value * (4 if faster in name or "lm_head" in name else 1) for name, value in change(None).items()}
    assert largest_difference(change(4), expected) < 1e-6 and any(value.any() for value in expected.values())


def test_zero_init_makes_each_block_begin_as_the_identity(tmp_path):
    model, recorder, _ = fit(tmp_path, SupervisedData(ROWS, **SMALL), model=TinyLM(**TINY, zero_init=True))
    tokens, first = torch.tensor([[5, 6, 7]]), recorder.first.model
    torch.testing.assert_close(first(tokens).last_hidden_state, first.norm(first.embed_tokens(tokens)))
    assert all(weight.any() for weight in model.parameters())


@pytest.mark.parametrize("variant", ["use_rslora", "use_dora"])
def test_a_variant_of_lora_is_saved_as_peft_knows_it(base, tmp_path, variant):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    flags = ["--config=lora", "--model.base", base, "--data.train=rows.jsonl", "--data.epochs=1", "--model.dtype=int8"]
    stagelm("fit", *flags, f"--model.{variant}=true", cwd=tmp_path).ok()
    assert json.loads((tmp_path / "runs/lora/model/adapter_config.json").read_text())[variant] is True
    assert stagelm("generate", "runs/lora", "--prompt=a", "--max_new_tokens=3", cwd=tmp_path).ok().out
    stagelm("fit", *flags, cwd=tmp_path).refused(f"model.{variant}: was true")


def test_muon_on_stacked_matrices_equals_pytorchs():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(8, 24), (24, 8), (8, 24), (8, 8)]]
    theirs = [torch.nn.Parameter(torch.zeros_like(weight)) for weight in ours]
    options = {"lr": 0.1, "adjust_lr_fn": "original"}
    optimizers = MuonBesideAdamW(torch.optim.Muon(ours, **options), None), torch.optim.Muon(theirs, **options)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(ours, theirs, strict=True))
