"""One process, DDP and FSDP give the same model, and resume one another's runs. All with real processes."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import sabotage
from support.command import stagelm
from support.data import checkpoint, curves, history, largest_difference, result_weights, staged_project

RANKS = {"auto": 1, "ddp": 2, "fsdp": 2}
SHARDED = json.dumps({"class_path": "stagelm.strategies.FSDP2Strategy", "init_args": {"sharded_checkpoints": True}})


def fit(project, run, strategy, *flags, ranks=None):
    ranks = ranks or RANKS.get(strategy, 2)
    devices = ["--trainer.strategy", strategy, "--trainer.devices", ranks, "--last_checkpoint.keep_all=true"]
    return stagelm("fit", "--config", "config.yaml", "--run_dir", run, *devices, *flags, cwd=project, ranks=ranks)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return staged_project(tmp_path_factory.mktemp("strategies")).parent


@pytest.fixture(scope="module")
def unbroken(project):
    def run(strategy):
        if not (project / strategy).exists():
            flags = [sabotage.flag("ReportShares"), "--sample_answers.count=3", "--data.test=valid.jsonl"]
            outcome = fit(project, strategy, strategy, *flags, "--verdict.rows=5", f"--threads={RANKS[strategy]}").ok()
            assert not any(outcome.outs[1:] + outcome.errs[1:]), "only rank 0 prints"
        return project / strategy

    return run


def assert_same_run(run, reference, tolerance):
    assert largest_difference(result_weights(run), result_weights(reference)) <= tolerance
    assert history(run) == [pytest.approx(record, abs=tolerance, rel=0) for record in history(reference)]
    actual, expected = curves(run), curves(reference)
    for tag in ("train/loss", "train/lr", "train/grad_norm", "valid/loss"):
        assert actual[tag] == [pytest.approx(point, abs=tolerance, rel=tolerance) for point in expected[tag]]


@pytest.mark.parametrize(("strategy", "share"), [("ddp", 1), ("fsdp", 0.5)])
def test_a_strategy_gives_the_model_of_one_process(unbroken, strategy, share):
    assert_same_run(unbroken(strategy), unbroken("auto"), 1e-5)
    for rank in (0, 1):
        held, threads = (unbroken(strategy) / f"share{rank}").read_text().split()
        assert (float(held), threads) == (pytest.approx(share, abs=0.01), "1")


@pytest.mark.parametrize("strategy", RANKS)
def test_half_the_batch_with_accumulation_gives_the_same_model(project, unbroken, strategy):
    flags = ["--data.batch_size=4", "--trainer.accumulate_grad_batches=2", "--model.activation_checkpointing=true"]
    fit(project, f"accumulated-{strategy}", strategy, *flags).ok()
    assert_same_run(project / f"accumulated-{strategy}", unbroken("auto"), 1e-5)


@pytest.mark.parametrize(("saver", "resumer"), list(itertools.product(RANKS, RANKS)))
def test_any_strategy_resumes_any_other_mid_epoch(project, unbroken, saver, resumer):
    if not (stopped := project / f"stopped-{saver}").exists():
        outcome = fit(project, stopped, saver, sabotage.flag("AtStep", step=8, action="SIGTERM", rank=RANKS[saver] - 1))
        assert set(outcome.codes) == {143} and checkpoint(stopped)["global_step"] == 8, outcome.errs
    run = shutil.copytree(stopped, project / f"{saver}-to-{resumer}")
    assert "after step 8" in fit(project, run, resumer).ok().err
    assert_same_run(run, unbroken(resumer), 0 if saver == resumer else 1e-5)
    moments = [checkpoint(folder)["optimizer_states"][0]["state"][0] for folder in (run, unbroken("auto"))]
    assert largest_difference(*moments) < 1e-5


@pytest.mark.slow
def test_fsdp_resumes_on_a_stage_boundary_with_three_ranks(project, unbroken):
    fit(project, "boundary", "fsdp", "--trainer.max_epochs=2").ok()
    assert "after step 6" in fit(project, "boundary", "fsdp", ranks=3).ok().err
    assert_same_run(project / "boundary", unbroken("auto"), 1e-5)


def test_sharded_checkpoints_resume_and_give_the_result(project, unbroken):
    assert fit(project, "sharded", SHARDED, sabotage.flag("AtStep", step=8, action="SIGTERM")).code == 143
    assert len(list((project / "sharded/checkpoints/last.ckpt").glob("*.distcp"))) == 2
    fit(project, "sharded", "auto").refused("sharded_checkpoints must be True")
    fit(project, "sharded", SHARDED).ok()
    assert_same_run(project / "sharded", unbroken("fsdp"), 0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_with_unequal_work_generate_the_answers_of_one_process(trained, strategy):
    def tested(ranks, *flags):
        out = stagelm("test", "run", "--data.batch_size=29", *flags, cwd=trained, ranks=ranks).ok().out
        return [line for line in out.splitlines() if line.startswith("test/")]

    assert tested(2, "--trainer.strategy", strategy, "--trainer.devices=2") == tested(1) != []


@pytest.mark.parametrize("rank", [0, 1])
def test_when_one_rank_fails_all_exit_with_its_message(project, rank):
    outcome = fit(project, f"failed-{rank}", "fsdp", sabotage.flag("AtStep", step=2, action="raise", rank=rank))
    assert outcome.codes == [1, 1] and f"Rank {rank} failed" in outcome.err and "the sabotaged rank" in outcome.err


def test_when_rank_0_is_killed_the_others_exit(project):
    assert fit(project, "killed", "ddp", sabotage.flag("AtStep", step=2, action="SIGKILL")).codes == [-9, 1]


def test_a_mistake_or_a_nan_on_one_rank_is_one_message(project):
    fit(project, "missing", "ddp", "--data.valid=gone.jsonl").refused("no file gone.jsonl")
    nan = sabotage.flag("AtStep", step=1, action="nan gradient", rank=1)
    lines = fit(project, "nan", "fsdp", nan).refused("not finite at step 1").err.rpartition("first.jsonl: lines")[2]
    assert len(lines.split(",")) == 8


def launch(project, *command):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    return subprocess.Popen([sys.executable, "-m", *command], cwd=project, env=env, stderr=subprocess.PIPE, text=True)


def test_the_flag_alone_starts_the_ranks_and_sigterm_saves_them(project):
    flags = ["--trainer.strategy=fsdp", "--trainer.devices=2", sabotage.flag("AtStep", step=4, action="wait")]
    process = launch(project, "stagelm", "fit", "--config=config.yaml", "--run_dir=launched", *flags)
    while not (project / "waiting").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    (project / "waiting").unlink()
    assert process.communicate(timeout=120)[1].count("Stopped by SIGTERM") == 1 and process.returncode == 143
    assert checkpoint(project / "launched")["global_step"] == 4


@pytest.mark.slow
def test_muon_agrees_across_strategies_and_resumes(project, unbroken):
    """Only loosely, since Muon orthogonalises in bf16, where a gradient's last bit can tip a rounding."""
    fit(project, "muon", "auto", "--optimizer=Muon").ok()
    fit(project, "muon-moved", "fsdp", "--optimizer=Muon", "--trainer.max_steps=2").ok()
    fit(project, "muon-moved", "ddp", "--optimizer=Muon", "--trainer.max_steps=8").ok()
    fit(project, "muon-moved", "fsdp", "--optimizer=Muon").ok()
    muon, moved, adamw = map(result_weights, (project / "muon", project / "muon-moved", unbroken("auto")))
    assert largest_difference(moved, muon) < 0.1 * largest_difference(adamw, muon)
    assert history(project / "muon-moved") == [pytest.approx(r, abs=1e-3) for r in history(project / "muon")]
