import json
import shutil
import time
from datetime import timedelta

import pytest
from support.command import Started, run_script, stagelm
from support.data import TINY, largest_difference, pairs, result_weights, write_config, write_jsonl
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import stagelm as library
from stagelm import Run, StagelmError
from stagelm.jobs import tune as tuning
from stagelm.jobs.budget import as_seconds
from stagelm.jobs.tune.trials import outcome_of

TUNE = ["tune", "--config=config.yaml", "--budget=1h"]
STOP_AFTER = """
import stagelm.cli, stagelm.jobs.estimate, stagelm.jobs.tune
stagelm.jobs.estimate._TIMED_SECONDS, stagelm.jobs.tune._MOST_TRIALS = 0.1, {}
stagelm.cli.main({!r})
"""


def project(folder, rows=60, valid=True, **data):
    """Copying a word, which a fair rate learns, and a high one cannot."""
    words = [{"prompt": f"{i} {'abc'[i % 3]}", "answer": "abc"[i % 3] * 3} for i in range(rows + 40)]
    write_jsonl(folder / "train.jsonl", words[:rows])
    write_jsonl(folder / "valid.jsonl", words[rows:])
    data = {"train": "train.jsonl", "test": "valid.jsonl", "epochs": 2, "batch_size": 4} | data
    write_config(folder / "config.yaml", TINY | {"num_layers": 1}, data | ({"valid": "valid.jsonl"} if valid else {}))
    return folder


def trials(folder):
    return json.loads((folder / "run/trials.json").read_text())


@pytest.fixture
def few_trials(monkeypatch):
    """The budget is never what ends a test's search, so that a busy machine changes nothing."""
    monkeypatch.setattr(tuning, "_MOST_TRIALS", 4)
    monkeypatch.setattr("stagelm.jobs.estimate._TIMED_SECONDS", 0.1)


def test_from_a_bad_rate_it_ends_on_the_run_that_fit_makes_of_the_best_trial(tmp_path, few_trials):
    tuned = stagelm(*TUNE, "--data.lr=30", cwd=project(tmp_path)).ok()
    recipe, own, *_ = found = trials(tmp_path)
    assert recipe["settings"]["data.lr"] < 0.01 and own["settings"] == {"data.lr": 30}
    assert own["state"] == "stopped" and "far behind" in own["reason"]
    [best] = (trial for trial in found if trial["is_best"])
    assert best["number"] > 0  # so it began on weights that were put back
    assert best["valid_loss"] == min(trial["valid_loss"] for trial in found if trial["state"] == "complete")
    assert "Trial 3: data.lr" in tuned.err and "test/loss" in tuned.out and "Verdict, on 40 held-out rows" in tuned.out

    plain = stagelm(
        "fit", "--config=config.yaml", f"--data.lr={best['settings']['data.lr']}", "--run_dir=plain", cwd=tmp_path
    )
    assert largest_difference(result_weights(tmp_path / "run"), result_weights(tmp_path / "plain")) == 0
    assert plain.ok().out.partition("Verdict")[0] == tuned.out.partition("Verdict")[0]
    assert Run(tmp_path / "run").verdict.changes == Run(tmp_path / "plain").verdict.changes
    assert Run(tmp_path / "run").finished and not (tmp_path / "run/trials").exists()
    assert "has finished" in stagelm("fit", "--config=run/config.yaml", cwd=tmp_path).ok().err
    stagelm("fit", "--config=run/config.yaml", "--data.stages=[{}, {}]", cwd=tmp_path).ok()
    assert len(Run(tmp_path / "run").history) == 4

    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "run/tensorboard"))
    events.Reload()
    assert {f"trials/{number}" for number in range(4)} <= set(events.PluginRunToTagToContent("hparams"))


def test_little_data_is_all_trained_on_in_a_final_run(tmp_path, few_trials):
    run = library.tune(project(tmp_path, valid=False) / "config.yaml", budget=timedelta(hours=1))
    assert [epoch["examples"] for epoch in run.history] == [60, 60] and run.test_scores
    [best] = (trial for trial in trials(tmp_path) if trial["is_best"])
    assert run.config["data.lr"] == best["settings"]["data.lr"]


def test_the_rates_of_stages_keep_their_ratio(tmp_path, few_trials):
    stages = [{"lr": 2e-3, "epochs": 1}, {"lr": 1e-3, "epochs": 1}]
    run = library.tune(project(tmp_path, epochs=None, stages=stages) / "config.yaml", budget="1 hour")
    first, second = (stage["lr"] for stage in run.config["data.stages"])
    assert first == pytest.approx(2 * second, rel=0.05) and second > 1e-3


def test_the_same_command_changes_nothing_and_another_is_refused(tmp_path, few_trials):
    stagelm(*TUNE, cwd=project(tmp_path)).ok()
    before = trials(tmp_path), (tmp_path / "run/model/model.safetensors").stat().st_mtime_ns
    again = stagelm(*TUNE, cwd=tmp_path).ok()
    assert "has finished" in again.err and "Verdict" in again.out
    stagelm(*TUNE, "--data.batch_size=2", cwd=tmp_path).refused("a search with other settings")
    assert (trials(tmp_path), (tmp_path / "run/model/model.safetensors").stat().st_mtime_ns) == before


def test_a_budget_that_is_too_small_is_refused_with_the_time_needed(tmp_path):
    stagelm(*TUNE, "--budget=2s", "--data.epochs=9000", cwd=project(tmp_path)).refused("too small", "Give --budget ")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("budget", ["soon", "", "-5m", "10 m 3 x", "nan"])
def test_a_budget_must_be_a_time(budget):
    with pytest.raises(StagelmError, match="such as 90s"):
        library.tune("tiny", budget=budget)


def test_budgets_as_people_type_them():
    assert {as_seconds(text) for text in ("1h30m", "1.5H", "90 min", "90 minutes", 5400, "5400s")} == {5400}


def test_what_it_cannot_work_with_is_left_alone(trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    stagelm(*TUNE, cwd=tmp_path).refused("holds a run of fit")
    stagelm(*TUNE, "--run_dir=new", "--trainer.max_steps=3", cwd=tmp_path).refused("Leave trainer.max_steps out")


def test_a_trial_that_cannot_end_in_time_is_stopped(tmp_path, few_trials, monkeypatch):
    """From its second trial on, each look at the clock costs a minute."""
    real, ticks = time.time, []
    train = tuning.Trials.train

    def slow(self, settings, watch):
        monkeypatch.setattr(time, "time", lambda: real() + 60 * len(ticks))
        if settings["run_dir"][-1] != "0":
            check = watch._epochs_that_fit
            watch._epochs_that_fit = lambda trainer: ticks.append(1) or check(trainer)
        return train(self, settings, watch)

    monkeypatch.setattr(tuning.Trials, "train", slow)
    run = library.tune(project(tmp_path) / "config.yaml", budget="20m")
    first, second, *_ = trials(tmp_path)
    assert first["is_best"] and "in time" in second["reason"] and run.finished and len(ticks) <= 21


def test_it_chooses_by_the_tasks_metric_only_on_enough_rows(tmp_path):
    write_jsonl(project(tmp_path) / "valid.jsonl", pairs(200))
    for rows in (199, 200):
        run = library.fit(
            tmp_path / "config.yaml", run_dir=tmp_path / str(rows), verdict={"rows": rows}, data={"test": None}
        )
        value, outcome = outcome_of(run)
        assert value == pytest.approx(-outcome["score"] if rows == 200 else outcome["valid_loss"], abs=0.01)


def searching(folder, most):
    script = STOP_AFTER.format(most, TUNE)
    return Started(script, cwd=folder, target=run_script)


def test_it_resumes_after_a_kill_in_the_trial_that_it_was_in(tmp_path):
    first = searching(project(tmp_path, epochs=12), 3)
    deadline = time.monotonic() + 120
    while not (tmp_path / "run/trials/1/checkpoints/last.ckpt").exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    first.processes[0].kill()
    first.wait()
    [done] = trials(tmp_path)
    assert "Resuming the search, after 1 trial" in searching(tmp_path, 3).wait().ok().err
    assert [trial["number"] for trial in trials(tmp_path)] == [0, 1, 2]
    assert trials(tmp_path)[0]["seconds"] == done["seconds"] and Run(tmp_path / "run").finished


@pytest.mark.slow
def test_two_processes_share_a_study(tmp_path):
    both = [searching(project(tmp_path, epochs=6), 6), searching(tmp_path, 6)]
    errs = [process.wait().ok().err for process in both]
    tried = [[line.partition(":")[0] for line in err.splitlines() if line.startswith("Trial ")] for err in errs]
    assert all(tried) and sorted(tried[0] + tried[1]) == [f"Trial {trial['number']}" for trial in trials(tmp_path)]
    assert sorted("The best is trial" in err for err in errs) == [False, True] and Run(tmp_path / "run").finished


@pytest.mark.slow
def test_two_ranks_search_together(tmp_path):
    argv = [*TUNE, "--trainer.devices=2", "--trainer.strategy=ddp"]
    script = STOP_AFTER.format(3, argv)
    Started(script, cwd=project(tmp_path), target=run_script, ranks=2).wait().ok()
    [best] = (trial["settings"] for trial in trials(tmp_path) if trial["is_best"])
    stagelm("fit", "--config=config.yaml", f"--data.lr={best['data.lr']}", "--run_dir=plain", cwd=tmp_path).ok()
    assert largest_difference(result_weights(tmp_path / "run"), result_weights(tmp_path / "plain")) < 1e-3
