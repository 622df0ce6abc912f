"""The other ranks of a job that a program has called. Lightning would run the whole program again for each."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from stagelm.errors import StagelmError
from stagelm.jobs.boundary import restoring_environment

_RANK = "import json, sys, stagelm; getattr(stagelm, sys.argv[1])(**json.load(sys.stdin))"


@contextmanager
def other_ranks(trainer: Trainer, command: str, arguments: dict[str, Any]) -> Iterator[None]:
    """Each calls the same function, and ends with it. Afterwards this process is alone again."""
    text = json.dumps(arguments, default=str)
    if '"__main__.' in text:
        raise StagelmError(
            "With several devices, each process imports the classes and functions that the settings name. Move yours "
            "from the script or notebook into a module."
        )
    cluster = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
    meeting = {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": str(cluster.main_port), "LOCAL_RANK": "0"}
    meeting |= {"NODE_RANK": str(cluster.node_rank()), "WORLD_SIZE": str(trainer.num_devices * trainer.num_nodes)}
    with restoring_environment(meeting), ExitStack() as undo:
        os.environ.update(meeting)
        undo.callback(_leave_the_group)
        children = []
        for rank in range(1, trainer.num_devices):
            environment = os.environ | {"LOCAL_RANK": str(rank), "PYTHONPATH": os.pathsep.join(sys.path)}
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _RANK, command], stdin=subprocess.PIPE, env=environment
            )
            undo.enter_context(child)
            undo.callback(child.kill)  # if this rank fails, it would wait for ever
            assert child.stdin
            with child.stdin:
                child.stdin.write(text.encode())
            children.append(child)
        yield
        for child in children:
            child.wait()


def _leave_the_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
