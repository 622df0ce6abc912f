"""Stages that are added to a finished run, stages that run out of patience, time limits, and estimates."""

import json
import shutil

import pytest
from support import sabotage
from support.command import stagelm
from support.data import curves, history, largest_difference, pairs, result_weights, staged_project, write_jsonl
from support.projects import edit

FIT = ["fit", "--config=config.yaml"]
FSDP = ["--trainer.devices=2", "--trainer.strategy=fsdp"]
THIRD = {"train": "first.jsonl", "epochs": 1, "lr": 1e-3, "start_from": "best", "max_length": 200}


@pytest.fixture
def project(tmp_path):
    return staged_project(tmp_path, dropout=0.1).parent


def set_stages(project, change):
    edit(project / "config.yaml", lambda config: change(config["data"]["init_args"]["stages"]))


def assert_same(project, *names):
    first, second = (project / name for name in names)
    assert largest_difference(result_weights(first), result_weights(second)) == 0 and history(first) == history(second)


@pytest.mark.parametrize("flags", [[], FSDP], ids=["one process", "fsdp"])
def test_added_stages_end_on_the_weights_of_a_run_that_had_them_from_the_start(project, flags):
    def fit(*more):
        return stagelm(*FIT, *flags, *more, cwd=project, ranks=1 + bool(flags)).ok()

    set_stages(project, lambda stages: stages[1].update(epochs=1))
    fit()
    set_stages(project, lambda stages: stages.append(THIRD))
    err = fit().err
    assert "after step 11" in err and "Stage 3/3" in err and "Stage 2/3" not in err
    fit("--run_dir=whole")
    assert_same(project, "run", "whole")
    assert curves(project / "run")["train/loss"] == curves(project / "whole")["train/loss"]


def test_the_earlier_result_stays_until_the_new_one_is_whole(project):
    stagelm(*FIT, cwd=project).ok()
    shutil.copytree(project / "run", project / "earlier")
    set_stages(project, lambda stages: stages.append(THIRD | {"lr": 1.0}))
    assert stagelm(*FIT, sabotage.flag("AtStep", step=18, action="SIGKILL"), cwd=project).code == -9
    set_stages(project, lambda stages: stages[2].update(lr=1e-3))  # nothing of it was saved, so it may still change
    assert "earlier result stays" in stagelm(*FIT, "--trainer.max_steps=17", cwd=project).ok().err
    assert largest_difference(result_weights(project / "run"), result_weights(project / "earlier")) == 0
    set_stages(project, lambda stages: stages.append(THIRD))
    stagelm(*FIT, cwd=project).refused("once it has finished")
    set_stages(project, lambda stages: stages.pop())
    stagelm(*FIT, cwd=project).ok()
    assert [record["stage"] for record in history(project / "run")] == [1, 1, 2, 2, 3]
    assert "has finished" in stagelm(*FIT, cwd=project).ok().err
    set_stages(project, lambda stages: stages.pop())
    stagelm(*FIT, cwd=project).refused("stage 3 epochs: was 1, is now absent")
    set_stages(project, lambda stages: stages[0].update(lr=1.0) or stages.extend([THIRD, THIRD]))
    stagelm(*FIT, cwd=project).refused("stage 1 lr")


def test_a_finished_runs_checkpoint_is_not_resumed_within_a_stage(project):
    fit = [*FIT, "--data.stages=[{train: first.jsonl, epochs: 2}]", "--trainer.val_check_interval=2"]
    for name, keep in {"small": "false", "whole": "true"}.items():
        stagelm(*fit, f"--run_dir={name}", f"--last_checkpoint.keep_all={keep}", cwd=project).ok()
    again = [*fit, "--run_dir=again", "--ckpt_path"]
    stagelm(*again, "small/checkpoints/stage1-best.ckpt", cwd=project).refused("optimizer state", "keep_all")
    stagelm(*again, "whole/checkpoints/stage1-best.ckpt", cwd=project).ok()
    assert_same(project, "again", "small")


def test_what_an_added_stage_cannot_make_up_for_is_said(project):
    first = ["--data.valid=null", "--data.holdout=0.1"]
    stagelm(*FIT, *first, "--data.stages=[{train: first.jsonl, epochs: 1}]", cwd=project).ok()
    stages = [{"train": "first.jsonl", "epochs": 1}] + [{"train": f"{i}.jsonl", "epochs": 1} for i in range(3)]
    for i in range(3):
        write_jsonl(project / f"{i}.jsonl", pairs(17, seed=1)[5 * i : 5 * i + 5])
    err = stagelm(*FIT, *first, f"--data.stages={json.dumps(stages)}", cwd=project).ok().err
    assert "It keeps its tokenizer" in err and "Stage 2: 1 example held out" not in err


@pytest.mark.parametrize("interval", [1.0, 2])
def test_a_stage_out_of_patience_hands_over_to_the_next_and_resumes_alike(project, interval):
    """Without a learning rate nothing improves, and each validation ties with the best."""
    set_stages(project, lambda stages: stages[0].update(lr=0.0, epochs=50, patience=2, train="second.jsonl"))
    fit, last = [*FIT, f"--trainer.val_check_interval={interval}"], 15 if interval == 1 else 7
    err = stagelm(*fit, "--run_dir=whole", cwd=project).ok().err
    assert f"Stage 1 ends at step {last}, after 2 validations" in err and "Stopped early" not in err
    assert [record["epoch"] for record in history(project / "whole")][-2:] == [51, 52]
    for step in (last - 1, last + 1):
        assert stagelm(*fit, sabotage.flag("AtStep", step=step, action="SIGKILL"), cwd=project).code == -9
    if interval == 2:  # as if it had been killed between the best checkpoint and the last
        for name in ("last", "previous"):
            (project / f"run/checkpoints/{name}.ckpt").unlink()
    stagelm(*fit, cwd=project).ok()
    assert_same(project, "run", "whole")


def test_patience_needs_validation_and_early_stopping_points_to_it(project):
    stopping = '--trainer.callbacks+={"class_path": "EarlyStopping", "init_args": {"monitor": "valid/loss"}}'
    assert "give a stage a patience" in stagelm(*FIT, stopping, "--trainer.max_epochs=1", cwd=project).ok().err
    flags = ["--data.valid=null", "--data.holdout=0", "--data.patience=1", "--run_dir=other"]
    stagelm(*FIT, *flags, cwd=project).refused("patience", "nothing to validate on")


def test_max_time_shows_in_the_time_left_and_the_same_command_goes_on(project, monkeypatch):
    monkeypatch.setattr("stagelm.progress.LINE_SECONDS", 0)
    monkeypatch.setattr(
        "lightning.pytorch.callbacks.Timer.time_elapsed", lambda self, stage="train": self._offset + len(seen)
    )
    monkeypatch.setattr("stagelm.callbacks.Progress.on_before_backward", lambda *_: seen.append(1))
    for step in (3, 6):
        seen = []
        err = stagelm(*FIT, "--trainer.max_time=00:00:00:03", cwd=project).ok().err
        assert f"at step {step} of 16" in err and "It can be resumed" in err and "00:00 left until max_time" in err


@pytest.fixture
def quick_trial(monkeypatch):
    monkeypatch.setattr("stagelm.jobs.estimate._TIMED_SECONDS", 0.1)


def test_an_estimate_counts_the_steps_and_the_disk_and_writes_no_run(project, quick_trial):
    estimate = ["estimate", *FIT[1:], "--data.test=valid.jsonl", "--sample_answers.count=2"]
    guess = json.loads(stagelm(*estimate, "--json", cwd=project).ok().out)
    assert (
        guess["steps"] == 16 and guess["seconds"] > 0 and guess["peak_bytes"] > 1e8 and not (project / "run").exists()
    )
    stagelm(*FIT, "--last_checkpoint.keep_all=true", cwd=project).ok()
    written = sum(path.stat().st_size for path in (project / "run").rglob("*") if path.is_file())
    assert guess["disk_bytes"] == pytest.approx(written, rel=0.3)
    assert "for 4 steps" in stagelm(*estimate, "--trainer.max_steps=4", cwd=project).ok().out


def test_an_estimate_warns_of_a_batch_that_would_not_fit_and_does_not_try_it(project, quick_trial, monkeypatch):
    peaks = iter(range(0, 10**12, 10**9))  # the first is that of the loaded model, before any step
    monkeypatch.setattr("stagelm.hardware.peak_bytes", lambda device: next(peaks))
    monkeypatch.setattr("stagelm.hardware.free_bytes", lambda device: 3 * 10**9)
    outcome = stagelm("estimate", *FIT[1:], cwd=project).ok()
    assert "Peak memory: 8.0 GB" in outcome.out and "the memory is not there" in outcome.err
