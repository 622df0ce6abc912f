"""SLURM's warning that a job's time is nearly over. Lightning's own handler would save in the middle of a step."""

import logging
import os
import signal
import subprocess
import threading

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from stagelm.errors import printable

log = logging.getLogger(__name__)

_warnings: list[int] = []  # one that comes between two fits holds for the next


def listen(trainer: Trainer) -> None:
    """Before Lightning does, which leaves a signal to the handler that it has."""
    environment = trainer._accelerator_connector.cluster_environment
    is_wanted = "SLURM_JOB_ID" in os.environ and getattr(environment, "auto_requeue", True)
    if is_wanted and threading.current_thread() is threading.main_thread():
        number = environment.requeue_signal if isinstance(environment, SLURMEnvironment) else None
        signal.signal(number or signal.SIGUSR1, lambda received, _: _warnings.append(received))


def warning() -> int:
    """The number of that signal, or 0 if it has not come."""
    return _warnings[0] if _warnings else 0


def requeue() -> bool:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = printable(str(getattr(error, "stderr", error)).strip(), 200)
        log.warning(f"Job {job} could not be requeued ({cause}). Submit it again")
        return False
    log.info(f"Job {job} is requeued")
    return True


def ignore_hpc_checkpoints(trainer: Trainer) -> None:
    """Under SLURM, Lightning loads any that lies in the folder, however old, where it was given no checkpoint."""
    trainer._checkpoint_connector._CheckpointConnector__max_ckpt_version_in_folder = lambda *_: None  # type: ignore[attr-defined]
