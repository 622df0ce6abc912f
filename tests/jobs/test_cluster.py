"""Launchers, by their variables alone. `tests/systems` has the real ones."""

import os
import shutil
import signal

import pytest
from support import sabotage
from support.command import stagelm
from support.data import checkpoint, staged_project

from stagelm import StagelmError
from stagelm.jobs import cluster

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "6", "GROUP_WORLD_SIZE": "3"}
JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_NNODES": "2", "ENVIRONMENT": "BATCH"}


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        ({}, {}, {"devices": 1}),
        ({}, {"strategy": "ddp"}, {}),
        (TORCHRUN, {"num_nodes": 4}, {"num_nodes": 3, "devices": 2}),
        (JOB, {}, {"devices": 1}),
        (JOB | {"SLURM_STEP_ID": "0"}, {"devices": 2}, {"num_nodes": 2}),
        (TORCHRUN, {"devices": 4}, "trainer.devices is 4, but each node has 2 tasks"),
        (TORCHRUN | {"WORLD_SIZE": "7"}, {}, "7 processes on 3 nodes"),
    ],
)
def test_the_launcher_says_how_many_processes_there_are(monkeypatch, variables, given, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options = {"devices": "auto", "strategy": "auto"} | given
    if isinstance(expected, str):
        with pytest.raises(StagelmError, match=expected):
            cluster.suit(options, [])
    else:
        assert {name: value for name, value in cluster.suit(options, []).items() if name != "plugins"} == expected


def test_slurms_warning_saves_a_whole_step_and_requeues_and_no_hpc_checkpoint_is_loaded(tmp_path, monkeypatch):
    project = staged_project(tmp_path).parent
    (project / "scontrol").write_text('#!/bin/sh\necho "$@" > asked\nkill -TERM $PPID\n')
    (project / "scontrol").chmod(0o700)
    job = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2", "SLURM_NTASKS": "1"}
    env = job | {"PATH": f"{project}{os.pathsep}{os.environ['PATH']}"}
    warning = sabotage.flag("AtStep", step=5, action="SIGUSR1")
    outcome = stagelm("fit", "--config=config.yaml", warning, cwd=project, env=env)
    assert outcome.code == 128 + signal.SIGUSR1 and checkpoint(project / "run")["global_step"] == 5, outcome.err
    assert (project / "asked").read_text() == "requeue 7_2\n" and not list(project.rglob("hpc_*"))

    shutil.copy(project / "run/checkpoints/last.ckpt", project / "run/hpc_ckpt_1.ckpt")
    stagelm("fit", "--config=config.yaml", cwd=project).ok()
    elsewhere = stagelm("validate", "run", cwd=project).ok().out
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert stagelm("validate", "run", cwd=project).ok().out == elsewhere
