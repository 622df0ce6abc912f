"""What `fit` ends with, against `evaluate` on the same rows."""

import json
import shlex
import shutil

import pytest
from support.command import stagelm
from support.data import TINY, pairs, write_config, write_jsonl
from support.projects import edit, lora_project

import stagelm as library
from stagelm import Run
from stagelm.evaluation.verdict import Verdict


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return lora_project(tmp_path_factory.mktemp("verdict")) / "runs/tiny"


def evaluated(models, rows, metrics):
    scores = library.evaluate(models, rows, metrics=metrics).scores
    return {(models.index(next(m for m in models if str(m) == s["model"])), s["metric"]): s for s in scores}


def test_its_scores_are_those_of_the_base_and_of_the_result(base, tmp_path):
    rows = [{"prompt": f"q{i}", "answer": "ab"[i % 2]} for i in range(70)]
    data = {"train": rows[:40], "valid": rows[40:], "epochs": 3, "lr": 2e-2}
    run = library.fit(
        "lora", model={"base": base}, data=data, run_dir=tmp_path / "run", trainer={"precision": "32-true"}
    )
    verdict, expected = run.verdict, evaluated([base, run], rows[40:], ["accuracy", "loss"])
    assert [change.metric for change in verdict.changes] == ["accuracy", "loss"] and verdict.rows == 30
    for change in verdict.changes:
        for place, score in enumerate((change.before, change.after)):
            wanted = [expected[place, change.metric][name] for name in ("value", "low", "high")]
            assert [score.value, score.low, score.high] == pytest.approx(wanted, abs=1e-4)
    assert verdict.changes[1].outcome == "better" and verdict.losses == [epoch["valid_loss"] for epoch in run.history]


def test_preferences_get_their_own_scores_and_keep_the_chosen_answers_likely(base, tmp_path):
    rows = [
        {"prompt": f"q{i}", "chosen": "abca"[: 2 + i % 3], "rejected": "abca"[: 2 + i % 3] + "b"} for i in range(60)
    ]
    settings = {"data": {"train": rows[:30], "valid": rows[30:], "test": rows[30:], "lr": 1e-2, "epochs": 3}}
    run = library.fit(
        "dpo", model={"base": base}, run_dir=tmp_path / "run", trainer={"precision": "32-true"}, **settings
    )
    changes = {change.metric: change for change in run.verdict.changes}
    assert list(changes) == ["reward_accuracy", "accuracy", "loss", "repetition"]
    expected = evaluated([base, run], rows[30:], ["reward_accuracy", "accuracy", "loss"])
    for name in ("reward_accuracy", "accuracy", "loss"):
        assert changes[name].after.value == pytest.approx(expected[1, name]["value"], abs=1e-4)
    assert changes["loss"].before.value == pytest.approx(expected[0, "loss"]["value"], abs=1e-4)
    assert changes["loss"].outcome == "better"
    assert run.test_scores.metrics["test/chosen_loss"] == pytest.approx(changes["loss"].after.value, abs=1e-4)
    assert "test/repetition" in run.test_scores.metrics


@pytest.fixture
def project(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", pairs(24, seed=1))
    write_jsonl(tmp_path / "valid.jsonl", pairs(9, seed=2))
    data = {"train": "train.jsonl", "valid": "valid.jsonl", "epochs": 2, "lr": 2e-2, "batch_size": 4}
    write_config(tmp_path / "config.yaml", TINY, data, trainer={"precision": "32-true"})
    return tmp_path


def follow(outcome, cwd):
    program, *argv = shlex.split(outcome.ok().out.splitlines()[-1])
    assert program.endswith("stagelm")
    return stagelm(*argv, cwd=cwd).ok()


def test_the_commands_that_it_gives_work(project):
    stopped = stagelm("fit", "--config=config.yaml", "--trainer.max_steps=4", cwd=project)
    assert "stopped before the end" in stopped.out
    first = Run(project / "run").verdict.changes[-1].before
    finished = follow(stopped, project)
    whole = Run(project / "run").verdict.changes[-1]
    assert "still improving" in finished.out and whole.before == first
    follow(finished, project)
    assert [epoch["stage"] for epoch in Run(project / "run").history] == [1, 1, 2, 2]
    assert Run(project / "run").verdict.changes[-1].before == whole.after


def test_an_overfitted_run_is_handed_to_tune(project, monkeypatch):
    monkeypatch.setattr("stagelm.jobs.tune._MOST_TRIALS", 1)
    monkeypatch.setattr("stagelm.jobs.estimate._TIMED_SECONDS", 0.1)
    stagelm("fit", "--config=config.yaml", cwd=project).ok()
    edit(project / "run/verdict.json", lambda stored: stored.update(losses=[1.0, 1.5], advice=["Run", "rm -r ~"]))
    again = stagelm("fit", "--config=config.yaml", cwd=project)
    assert "rose from 1.0000 after epoch 1 to 1.5000" in again.out and "rm -r" not in again.out
    follow(again, project)
    assert Run(project / "run-tuned").finished


@pytest.mark.slow
def test_two_ranks_come_to_the_same_verdict(project):
    stagelm("fit", "--config=config.yaml", cwd=project).ok()
    flags = ["--run_dir=two", "--trainer.devices=2", "--trainer.strategy=fsdp"]
    outcome = stagelm("fit", "--config=config.yaml", *flags, cwd=project, ranks=2).ok()
    assert outcome.out.count("Verdict") == 1 and not outcome.outs[1]
    one, two = (Run(project / name).verdict.changes[-1] for name in ("run", "two"))
    assert [two.before.value, two.after.value] == pytest.approx([one.before.value, one.after.value], abs=1e-3)


def test_without_held_out_rows_it_takes_the_test_rows_or_says_that_it_has_none(project):
    flags = ["fit", "--config=config.yaml", "--data.valid=null"]
    assert "on 9 test rows" in stagelm(*flags, "--data.test=valid.jsonl", cwd=project).ok().out
    shutil.rmtree(project / "run")
    out = stagelm(*flags, cwd=project).ok().out
    assert "no row was scored" in out and "evaluate run --input FILE" in out
    assert not stagelm(*flags, "--run_dir=silent", "--verdict.rows=0", cwd=project).ok().out
    (project / "run/verdict.json").write_text(json.dumps({"rows": 1}))
    stagelm(*flags, cwd=project).refused("verdict.json")


@pytest.mark.parametrize(
    ("losses", "trend"),
    [
        ([], "unknown"),
        ([2.0], "one_epoch"),
        ([2.0, 1.8], "improving"),
        ([2.0, 1.8, 1.79], "level"),
        ([2.0, 1.8, 1.81], "level"),
        ([2.0, 1.8, 2.1, 1.9], "overfitted"),
        ([-0.5, -0.7], "improving"),
        ([-0.7, -0.5], "overfitted"),
    ],
)
def test_the_trend(losses, trend):
    assert Verdict([], 0, "held_out", losses, True).trend == trend
