"""`PreferenceLM`: its losses against plain formulas on padded rows, its reference, and the command."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from support.command import stagelm
from support.data import curves, largest_difference, pairs, result_weights, write_jsonl
from support.projects import lora_project, retrain_base
from support.training import QUIET
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM

from stagelm import StagelmError
from stagelm.batch import Batch, Example
from stagelm.datamodules import PreferenceData
from stagelm.lightning_modules import PreferenceLM, reference
from stagelm.models.adapters.base import TextOnlyAdapter
from stagelm.models.log_probs import log_probs as models_log_probs

ROWS = [
    {"prompt": row["prompt"], "chosen": row["answer"][:6], "rejected": "x" * (1 + i % 4)}
    for i, row in enumerate(pairs(9))
]
FIT = ["fit", "--config=dpo", "--model.base=runs/tiny", "--data.train=pairs.jsonl", "--data.valid=pairs.jsonl"]
FIT += [
    "--data.batch_size=4",
    "--data.lr=3e-3",
    "--data.epochs=2",
    "--trainer.precision=32-true",
    "--sample_answers.count=0",
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = lora_project(tmp_path_factory.mktemp("preferences"))
    write_jsonl(folder / "pairs.jsonl", ROWS)
    return folder


@pytest.fixture
def project(shared, tmp_path):
    return shutil.copytree(shared, tmp_path / "project")


class SecondStep(Callback):
    """The weights, rows, loss and gradients of the second step, at which the model differs from its reference."""

    def __init__(self):
        self.sides, self.loss = [], 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.current_epoch:
            self.sides += batch.examples
            self.loss = float(trainer.callback_metrics["train/loss"])

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.weights = copy.deepcopy(module.network.state_dict())
        self.gradients = {name: weight.grad.clone() for name, weight in module.network.named_parameters()}


def log_probs(model, example):
    tokens = torch.from_numpy(example.tokens)
    return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def plain_loss(name, model, start, sides, smoothing, sft_weight):
    def answers(own, examples):
        return [log_probs(own, e)[torch.from_numpy(e.loss_mask[1:])] for e in examples]

    tokens, beta = answers(model, sides), 0.3
    own, lengths = torch.stack([own.sum() for own in tokens]), torch.tensor(list(map(len, tokens)))
    gains = own - torch.stack([own.sum() for own in answers(start, sides)]).detach()
    weights = [sft_weight or min(0.25 / -own.mean().item(), 20) for own in answers(start, sides[::2])]
    total = -torch.cat([weight * own for weight, own in zip(weights, tokens[::2], strict=True)]).mean()
    if name == "kto":
        others = [side.mismatched for side in sides]
        drift = [
            (a.sum() - b.sum()).item() for a, b in zip(answers(model, others), answers(start, others), strict=True)
        ]
        kl = max(sum(drift) / len(drift), 0)
        assert kl > 0.01
        return (
            total
            + torch.cat(
                [1 - (beta * (gains[::2] - kl)).sigmoid(), 2 * (1 - (beta * (kl - gains[1::2])).sigmoid())]
            ).mean()
        )
    if name == "ipo":
        return total + (((gains / lengths)[::2] - (gains / lengths)[1::2] - 1 / (2 * beta)) ** 2).mean()
    if name == "orpo":
        odds = (own / lengths).exp() / (1 - (own / lengths).exp())
        return (
            total
            - torch.cat([log_probs(model, e) for e in sides[::2]]).mean()
            - beta * logsigmoid((odds[::2] / odds[1::2]).log()).mean()
        )
    logits = (
        beta * (gains[::2] - gains[1::2])
        if name == "dpo"
        else beta * ((own / lengths)[::2] - (own / lengths)[1::2]) - 0.5
    )
    return total - ((1 - smoothing) * logsigmoid(logits) + smoothing * logsigmoid(-logits)).mean()


@pytest.mark.parametrize(
    ("loss", "sft_weight"), [("dpo", None), ("ipo", 0.5), ("simpo", 0.5), ("orpo", 0.5), ("kto", 0.5)]
)
def test_loss_and_gradients_are_those_of_the_plain_formula(shared, loss, sft_weight):
    """Accumulated over uneven batches, but for KTO, whose divergence is that of one batch."""
    smoothing, size, seen = 0.1 if loss in ("dpo", "simpo") else 0.0, 9 if loss == "kto" else 4, SecondStep()
    options = {"beta": 0.3, "sft_weight": sft_weight, "label_smoothing": smoothing, "undesirable_weight": 2, "lr": 0.01}
    rows = [row | {"rejected": row["chosen"][::-1] + "a"} for row in ROWS]
    trainer = Trainer(callbacks=[seen], accumulate_grad_batches=-(-9 // size), max_epochs=-1, **QUIET)
    data = PreferenceData(rows, epochs=2, batch_size=size, holdout=0)
    trainer.fit(PreferenceLM(str(shared / "runs/tiny"), loss, **options), datamodule=data)
    start, model = (AutoModelForCausalLM.from_pretrained(shared / "runs/tiny/model") for _ in range(2))
    model.load_state_dict(seen.weights)
    expected = plain_loss(loss, model, start, seen.sides, smoothing, sft_weight)
    expected.backward()
    assert len(seen.sides) == 18 and seen.loss == pytest.approx(expected.item(), abs=1e-5)
    assert largest_difference(seen.gradients, {name: weight.grad for name, weight in model.named_parameters()}) < 1e-5


def test_the_command_trains_tests_evaluates_and_exports(project):
    out = stagelm(*FIT, "--data.epochs=8", "--data.test=pairs.jsonl", "--model.sft_weight=0", cwd=project).ok().out
    assert "test/reward_accuracy: 100.00%" in out and (project / "runs/dpo/model/model.safetensors").exists()
    drawn = curves(project / "runs/dpo")
    for name in ("reward_margin", "reward_accuracy", "accuracy", "log_prob_chosen", "log_prob_rejected"):
        assert f"train/{name}" in drawn and f"valid/{name}" in drawn
    assert drawn["train/loss"][0] == (1, pytest.approx(0.693147, abs=1e-5))
    assert out.startswith(stagelm("test", "runs/dpo", "--data.cache_dir=empty", cwd=project).ok().out)
    outcome = stagelm("evaluate", "runs/dpo", "runs/tiny", "--input=pairs.jsonl", "--output=scored", cwd=project).ok()
    scores = {
        (own["model"], own["metric"]): own["value"] for own in json.loads((project / "scored/scores.json").read_text())
    }
    assert scores["runs/dpo", "reward_accuracy"] == 1 and f"test/accuracy: {scores['runs/dpo', 'accuracy']:.2%}" in out
    assert ("runs/tiny", "reward_accuracy") not in scores and "9 rows also in the training data" in outcome.err
    stagelm("export", "runs/dpo", "--ckpt_path=last", "--format=merged", "--output=out", cwd=project).ok()
    retrain_base(project / "runs/tiny")
    stagelm("test", "runs/dpo", "--data.cache_dir=another", cwd=project).refused("reference had other weights")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_resume_is_exact_without_the_cache(project, rank):
    fit, name = [*FIT, f"--model.lora_rank={rank}"], "adapter_model.safetensors" if rank else "model.safetensors"
    stagelm(*fit, "--run_dir=whole", cwd=project).ok()
    stagelm(*fit, "--trainer.max_steps=4", cwd=project).ok()
    stagelm(*fit, "--data.cache_dir=empty", cwd=project).ok()
    assert (project / "whole/model" / name).read_bytes() == (project / "runs/dpo/model" / name).read_bytes()
    assert not (project / "empty/reference").exists()


@pytest.mark.parametrize(("strategy", "loss"), [("fsdp", "kto"), ("ddp", "orpo")])
def test_two_ranks_train_as_one_process(project, strategy, loss):
    """Each epoch ends on one row, which leaves a rank nothing."""
    fit = [*FIT, f"--model.loss={loss}", "--model.sft_weight=1"]
    stagelm(*fit, "--run_dir=alone", cwd=project).ok()
    flags = ["--trainer.devices=2", f"--trainer.strategy={strategy}", "--data.cache_dir=own"]
    stagelm(*fit, *flags, cwd=project, ranks=2).ok()
    assert largest_difference(result_weights(project / "alone"), result_weights(project / "runs/dpo")) < 1e-5


def test_the_reference_is_the_run_that_was_tuned_before_and_is_computed_once(project, monkeypatch):
    stagelm("fit", "--config=lora.yaml", cwd=project).ok()
    passes, computed = [], reference.score_examples
    monkeypatch.setattr(reference, "score_examples", lambda *arguments: passes.append(1) or computed(*arguments))
    monkeypatch.setattr("stagelm.models.weights.for_scoring", None)
    for run in ("first", "second"):
        stagelm(*FIT, "--model.base=runs/lora", f"--run_dir={run}", "--data.cache_dir=own", cwd=project).ok()
        assert curves(project / run)["train/reward_chosen"][0] == (1, pytest.approx(0, abs=1e-6))
    assert passes == [1] and (project / "first/model/adapter_config.json").exists()


def test_single_answers_need_kto(shared):
    rows = [{"prompt": f"q{i}", "completion": "ab"[i % 2], "label": i % 2 == 0} for i in range(8)]
    base, data = str(shared / "runs/tiny"), PreferenceData(rows, test=rows, epochs=6, lr=1e-2, holdout=0)
    with pytest.raises(StagelmError, match="set model.loss to kto"):
        Trainer(max_epochs=-1, **QUIET).fit(PreferenceLM(base), datamodule=data)
    trainer, model = Trainer(max_epochs=-1, **QUIET), PreferenceLM(base, "kto", lora_rank=4)
    trainer.fit(model, datamodule=data)
    [metrics] = trainer.test(model, datamodule=data, verbose=False)
    assert metrics["test/reward_margin"] > 0 and "test/accuracy" not in metrics
    assert len(trainer.predict(model, datamodule=data)[0]) == 8


def test_log_probs_through_a_frozen_head_have_the_plain_gradient(shared, monkeypatch):
    monkeypatch.setattr("stagelm.models.log_probs.labels_in_a_chunk", lambda *_: 6)
    model = AutoModelForCausalLM.from_pretrained(shared / "runs/tiny/model")
    model.get_output_embeddings().requires_grad_(False)
    examples = [Example(np.array([5, 9, 11, n, 7, 20]), np.arange(6) > 1) for n in (12, 13, 12)]
    adapter, weights, trained = TextOnlyAdapter(), torch.linspace(-1, 2, 12), model.model.norm.weight
    logits = model(torch.tensor(np.stack([e.tokens for e in examples]))).logits[:, 1:-1] / 0.7
    plain = logits.log_softmax(-1).gather(2, torch.tensor(np.stack([e.tokens[2:, None] for e in examples]))).flatten()
    [expected] = torch.autograd.grad(plain @ weights, trained)
    adapter.probe(model)
    ours = models_log_probs(adapter, model, Batch.from_examples(examples), 0.7)
    torch.testing.assert_close((ours, *torch.autograd.grad(ours @ weights, trained)), (plain, expected))
