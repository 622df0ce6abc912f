"""The example for SLURM, on a real cluster of one node."""

from pathlib import Path

import pytest
from support import sabotage
from support.command import wait_for
from support.data import history, largest_difference, result_weights
from support.slurm import cluster

pytestmark = pytest.mark.system

EXAMPLE = Path(__file__).parents[2] / "examples/slurm.sbatch"


@pytest.fixture(scope="module")
def slurm():
    with cluster() as run:
        yield run


class Job:
    def __init__(self, slurm, project, run, *flags, script=(EXAMPLE,)):
        self.slurm, self._log = slurm, run.with_suffix(".log")
        fit = ["--config=config.yaml", f"--run_dir={run}", *flags]
        self.id = slurm("sbatch", "--parsable", f"--output={self._log}", *script, *fit, cwd=project).strip()

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def state(self):
        return self.slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={self.id}").strip()

    def wait(self):
        wait_for(lambda: self.state in ("COMPLETED", "FAILED", "TIMEOUT"), 180)
        assert self.state == "COMPLETED", self.log

    def start_again(self):
        """SLURM would hold it for two minutes."""
        wait_for(lambda: self.state == "PENDING", 60)
        self.slurm("scontrol", "update", f"JobId={self.id}", "StartTime=now", "TimeLimit=60")


def test_a_time_limit_a_preemption_and_a_requeue_change_no_bit(slurm, project, tmp_path):
    Job(slurm, project, tmp_path / "unbroken", "--trainer.strategy=fsdp").wait()
    pauses = [sabotage.flag("AtStep", step=step, action="wait for a signal", rank=0) for step in (2, 8, 13)]
    job, waiting = Job(slurm, project, tmp_path / "run", "--trainer.strategy=fsdp", *pauses), project / "waiting"
    interruptions = [
        ["scontrol", "update", f"JobId={job.id}", "TimeLimit=5"],  # so that the warning is due
        ["sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true"],
        ["scontrol", "requeue", job.id],
    ]
    for command in interruptions:
        wait_for(waiting.exists)
        waiting.unlink()
        slurm(*command)
        job.start_again()
    job.wait()
    for step, name in ((2, "SIGUSR1"), (8, "SIGTERM"), (13, "SIGTERM")):
        assert f"Stopped by {name}. Step {step} is saved" in job.log and f"after step {step}" in job.log, job.log
    assert "Error:" not in job.log and not list(tmp_path.rglob("hpc_*")), job.log
    assert largest_difference(result_weights(tmp_path / "run"), result_weights(tmp_path / "unbroken")) == 0
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")


@pytest.mark.parametrize(("line", "processes"), [("srun stagelm fit", 2), ("stagelm fit", 1)])
def test_a_script_with_ntasks_alone(slurm, project, tmp_path, alone, line, processes):
    (tmp_path / "script").write_text(f'#!/bin/sh\n{line} "$@"\n')
    job = Job(slurm, project, tmp_path / "run", script=["--ntasks=2", tmp_path / "script"])
    job.wait()
    assert f"on {processes} x cpu" in job.log
    assert largest_difference(result_weights(tmp_path / "run"), result_weights(alone)) <= 1e-5
