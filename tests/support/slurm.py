"""A SLURM cluster of one node, on loopback. Jobs in the partition `urgent` preempt those in `usual`."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.command import free_port, wait_for

_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@contextmanager
def cluster():
    """Yields a function that runs one of SLURM's commands."""
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        pytest.skip("SLURM needs root and slurm-wlm")
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        ports, host = [free_port(), free_port()], socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIG.format(host=host, ports=ports, folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": str(Path(__file__).parents[1])}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

        def start(*command):
            log = undo.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = undo.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            undo.callback(daemon.terminate)

        def run(*command, cwd=None):
            return subprocess.run(list(map(str, command)), env=env, cwd=cwd, capture_output=True, text=True).stdout

        named = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in named.items()))
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: "idle" in run("sinfo"), 60)
        undo.callback(run, "scancel", "--me", "--signal=KILL")
        yield run
