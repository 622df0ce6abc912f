"""Cross-validation for a classifier with few rows."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.optimize import minimize_scalar
from support.command import stagelm
from support.data import largest_difference, result_weights, write_jsonl
from support.encoders import save_encoder

import stagelm as library
from stagelm import Run
from stagelm.datamodules import DecisionData
from stagelm.decisions import Predictor
from stagelm.jobs import folds

FIT = ["fit", "--config=classifier", "--model.base=encoder", "--data.train=rows.jsonl", "--data.epochs=1"]
FIT += ["--trainer.precision=32-true", "--calibration_folds=3"]


def noisy_rows(count):
    draw = random.Random(0)
    letters = [draw.choice("abc") for _ in range(count)]
    return [
        {"text": f"{letter} {letter} {letter} {i}", "label": letter if draw.random() < 0.85 else draw.choice("abc")}
        for i, letter in enumerate(letters)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    save_encoder(folder / "encoder")
    write_jsonl(folder / "rows.jsonl", noisy_rows(210))
    (folder / "out").write_text(stagelm(*FIT, "--run_dir=run", cwd=folder).ok().out)
    return folder


def temperature(run):
    return float(load_file(run / "model/readout.safetensors")["temperature"])


def test_the_temperature_is_that_of_runs_which_each_left_out_a_fold(folder, tmp_path, monkeypatch):
    held, setup = {}, DecisionData.setup

    def noting(self, stage):
        setup(self, stage)
        if self.fold:
            [loader] = self.val_dataloader()
            held[self.fold.place] = {record.line for record in loader.split.pool.examples(loader.split.members())}

    monkeypatch.setattr(DecisionData, "setup", noting)
    stagelm(*FIT, f"--run_dir={tmp_path}/again", cwd=folder).ok()
    rows, logits, labels = noisy_rows(210), [], []
    assert sorted(line for lines in held.values() for line in lines) == list(range(1, 211)) and len(held) == 3
    for fold, lines in held.items():
        left_out = [row for line, row in enumerate(rows, 1) if line in lines]
        assert all(
            abs(3 * sum(r["label"] == c for r in left_out) - sum(r["label"] == c for r in rows)) <= 3 for c in "abc"
        )
        data = {"train": [row for row in rows if row not in left_out], "epochs": 1}
        settings = {"model": {"base": folder / "encoder"}, "data": data, "trainer": {"precision": "32-true"}}
        run = library.fit("classifier", **settings, calibration_folds=0, run_dir=tmp_path / str(fold))
        for row, answers in zip(left_out, Predictor(run).decide([row["text"] for row in left_out]), strict=True):
            logits.append(np.log([answers["label"]["probabilities"][label] for label in "abc"]))
            labels.append("abc".index(row["label"]))
    scores, wanted = torch.tensor(np.array(logits)), torch.tensor(labels)
    best = minimize_scalar(lambda t: float(torch.nn.functional.cross_entropy(scores / t, wanted)), bounds=(0.25, 20))
    assert temperature(folder / "run") == pytest.approx(best.x * (3 / 2) ** (1 / 3), rel=0.02) and abs(best.x - 1) > 0.1
    accuracy = Run(folder / "run").verdict.changes[0].after.value
    assert accuracy == pytest.approx(float((scores.argmax(1) == wanted).float().mean()), abs=0.02)


def test_every_row_is_trained_on_as_without_it(folder):
    stagelm(*FIT, "--run_dir=plain", "--calibration_folds=0", "--data.holdout=0", cwd=folder).ok()
    assert largest_difference(result_weights(folder / "run"), result_weights(folder / "plain")) == 0
    assert Run(folder / "run").history[0]["examples"] == 210 and temperature(folder / "plain") == 1
    assert "on 210 rows that were held out by cross-validation" in (folder / "out").read_text()
    assert not (folder / "run/.scratch").exists()
    stored = json.loads((folder / "run/folds.json").read_text())["metrics"]
    assert library.validate(folder / "run").metrics["valid/calibration_error"] == stored["calibration_error"]


def test_a_run_that_was_stopped_ends_on_the_same_temperature(folder):
    stagelm(*FIT, "--run_dir=stopped", "--trainer.max_steps=2", cwd=folder).ok()
    assert temperature(folder / "stopped") != temperature(folder / "run")
    stagelm(*FIT, "--run_dir=stopped", cwd=folder).ok()
    assert temperature(folder / "stopped") == temperature(folder / "run")


@pytest.mark.slow
def test_two_ranks_find_the_same_temperature(folder):
    stagelm(*FIT, "--run_dir=two", "--trainer.devices=2", "--trainer.strategy=fsdp", cwd=folder, ranks=2).ok()
    assert temperature(folder / "two") == pytest.approx(temperature(folder / "run"), rel=1e-2)


@pytest.mark.parametrize(
    ("flags", "most", "expected"),
    [
        ([], 4000, (5, 0)),
        ([], 210, (0, 0.05)),
        (["--best_checkpoint.monitor=valid/accuracy"], 4000, (0, 0.05)),
        (["--data.holdout=0.2"], 4000, (0, 0.2)),
    ],
)
def test_it_is_the_default_for_few_rows_unless_validation_is_wanted(
    folder, tmp_path, monkeypatch, flags, most, expected
):
    monkeypatch.setattr(folds, "MOST_ROWS", most)
    monkeypatch.setattr(folds, "_ENOUGH_SCORED", 1)
    stagelm(*FIT[:-1], f"--run_dir={tmp_path}/run", *flags, cwd=folder).ok()
    config = Run(tmp_path / "run").config
    assert (config["calibration_folds"], config["data.holdout"]) == expected


def test_rows_that_the_base_was_trained_on_judge_nothing(folder):
    write_jsonl(folder / "more.jsonl", noisy_rows(250))
    flags = ["--model.base=run", "--data.lr=0"]
    assert "on 40 rows" in stagelm(*FIT, *flags, "--data.train=more.jsonl", "--run_dir=more", cwd=folder).ok().out
    assert "too few new rows" in stagelm(*FIT, *flags, "--run_dir=same", cwd=folder).ok().err
    assert temperature(folder / "same") == temperature(folder / "run")


def test_bad_numbers_of_folds_are_refused(folder):
    stagelm(*FIT, "--run_dir=bad", "--calibration_folds=1", cwd=folder).refused("2 or more")
    stagelm("fit", "--config=tiny", "--data.train=rows.jsonl", "--calibration_folds=2", cwd=folder).refused("a Decider")
