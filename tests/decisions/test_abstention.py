"""Out of scope, and a promised error rate."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import binom
from support.command import stagelm as command
from support.data import write_jsonl
from support.encoders import save_encoder
from support.training import fit

import stagelm
from stagelm import StagelmError
from stagelm.datamodules import DecisionData
from stagelm.decisions import Predictor
from stagelm.decisions.promise import promise
from stagelm.decisions.scope import Limit
from stagelm.lightning_modules import Decider

LETTERS = {"a": "abcd", "k": "klmn", "x": "wxyz", "out_of_scope": "0123"}
FIT = ["fit", "--config=classifier", "--model.base=encoder", "--data.epochs=1", "--verdict.rows=0"]
FIT += ["--trainer.precision=32-true", "--data.train=train.jsonl"]


def rows(count, seed, labels="akx"):
    draw = random.Random(seed)
    chosen = [labels[i % len(labels)] for i in range(count)]
    return [{"text": " ".join(draw.choices(LETTERS[own], k=draw.randint(10, 20))), "label": own} for own in chosen]


STRANGE = rows(30, 3, ["out_of_scope"])


def flagged(model, texts):
    return np.mean([answers["label"]["out_of_scope"] for answers in Predictor(model).decide(texts)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abstention")
    save_encoder(folder / "encoder")
    write_jsonl(folder / "train.jsonl", rows(120, 0))
    write_jsonl(
        folder / "valid.jsonl", [*rows(200, 1), *STRANGE[:15], *(row | {"label": "other"} for row in STRANGE[15:])]
    )
    write_jsonl(folder / "test.jsonl", [*rows(300, 2), *STRANGE])
    command(*FIT, "--data.valid=valid.jsonl", "--data.test=test.jsonl", "--run_dir=run", cwd=folder).ok()
    return folder


def test_the_limit_flags_one_new_row_in_twenty():
    draw = torch.Generator().manual_seed(0)
    signs = torch.randn(400, 139, 2, generator=draw, dtype=torch.float64) * torch.tensor([0.01, 3])
    assert np.mean([Limit.of(own[:39]).flags(own[39:]).numpy() for own in signs]) == pytest.approx(0.05, abs=0.006)
    assert Limit.of(signs[0, :9]) is None


@pytest.mark.parametrize("max_error", [0.05, 0.1])
def test_the_promise_holds_nine_times_in_ten(max_error):
    """A row is wrong with a chance of 0.6 times its doubt, so above a threshold t the error is 0.3 (1 - t)."""
    draw, errors = np.random.default_rng(0), []
    for _ in range(300):
        confidence = draw.random(10_000)
        try:
            kept = promise(max_error, confidence, draw.random(10_000) > 0.6 * (1 - confidence), 10_000)
            errors.append(0.3 * (1 - kept.min_confidence))
        except StagelmError:
            errors.append(0)
    assert np.mean(np.array(errors) > max_error) <= 0.1 and np.median(errors) > max_error / 2


def test_the_threshold_is_the_last_that_the_binomial_test_passes():
    confidence, is_right = np.linspace(1, 0.5, 400), (np.arange(400) < 300) | (np.arange(400) % 2 == 1)
    is_right[3] = False
    passing = [n for n in range(1, 401) if binom.cdf(sum(~is_right[:n]), n, 0.05) <= 0.05]
    assert promise(0.05, confidence, is_right, 500).coverage == max(passing) / 500
    with pytest.raises(StagelmError, match="too few to promise an error of at most 0.5%. That takes 598"):
        promise(0.005, confidence, is_right, 500)
    with pytest.raises(StagelmError, match="cannot promise an error of at most 1%"):
        promise(0.01, confidence, is_right, 500)


def test_every_answer_says_whether_its_text_is_out_of_scope(folder, tmp_path):
    assert flagged(folder / "run", STRANGE) == 1 and 0.01 < flagged(folder / "run", rows(300, 2)) < 0.1
    assert flagged(folder / "run", rows(200, 1)) == 9 / 200
    exported = stagelm.export(folder / "run", format="merged", output=tmp_path / "merged")
    assert flagged(exported, STRANGE) == 1


def test_evaluate_scores_the_rows_that_are_out_of_scope(folder):
    scores = {score["metric"]: score for score in stagelm.evaluate(folder / "run", folder / "test.jsonl").scores}
    assert [scores[name]["rows"] for name in ("accuracy", "out_of_scope_caught", "false_alarms")] == [300, 30, 300]
    assert scores["out_of_scope_caught"]["value"] == 1
    assert scores["false_alarms"]["value"] == pytest.approx(flagged(folder / "run", rows(300, 2)))


def test_max_error_says_what_it_will_answer_and_abstains_on_what_is_out_of_scope(folder):
    said = command("decide", "run", "--input=test.jsonl", "--max_error=0.05", cwd=folder).ok()
    answers = [json.loads(line)["answers"]["label"] for line in said.out.splitlines()]
    assert "It expects to answer 83%" in said.err and "its 230 held-out rows" in said.err
    assert all(answer["abstained"] and answer["choice"] is None for answer in answers[300:])
    assert np.mean([answer["abstained"] for answer in answers[:300]]) < 0.1
    command("decide", "run", "--text=a", "--max_error=0.012", cwd=folder).refused("too few", "--calibration")
    more = ["--calibration", "test.jsonl", "train.jsonl"]
    assert (
        "its 330 held-out rows" in command("decide", "run", "--text=a", "--max_error=0.012", *more, cwd=folder).ok().err
    )
    command("decide", "run", "--text=a", "--max_error=5", cwd=folder).refused("between 0 and 1")


def test_folds_stand_for_held_out_rows_and_training_rows_may_be_out_of_scope(folder, tmp_path):
    shutil.copytree(folder / "encoder", tmp_path / "encoder")
    write_jsonl(tmp_path / "train.jsonl", [*rows(120, 0), *STRANGE[:20]])
    command(*FIT, "--run_dir=run", "--calibration_folds=2", cwd=tmp_path).ok()
    assert Predictor(tmp_path / "run").promise(0.1).rows == 140
    assert flagged(tmp_path / "run", STRANGE[20:]) == 1 and flagged(tmp_path / "run", rows(300, 2)) < 0.1


def test_a_module_from_a_trainer_of_your_own_can_tell_too(folder, tmp_path):
    data = DecisionData(rows(120, 0), rows(60, 1), epochs=1, lr=1e-4)
    module, _, _ = fit(tmp_path, data, model=Decider(str(folder / "encoder"), lora_rank=0))
    assert flagged(module, STRANGE) == 1
