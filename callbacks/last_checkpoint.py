import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from stagelm import ranks
from stagelm.buckets.mirror import BRIEF_PATIENCE, PATIENCE_SECONDS, shown
from stagelm.callbacks.bucket_sync import BucketSync
from stagelm.callbacks.save_result import SaveResult
from stagelm.callbacks.stage_switch import StageSwitch
from stagelm.errors import StagelmError, at_least
from stagelm.runs.run import Run
from stagelm.training import checkpoints, slurm
from stagelm.training.trainers import callbacks_of, is_dry_run, stop_broadcasting_sigterm

log = logging.getLogger(__name__)

_DUE = 1  # ranks agree on the largest of their reasons to save; those above this one are signals
_REQUEUING_SECONDS = 5  # within which SLURM sends SIGTERM


class LastCheckpoint(Checkpoint):
    """Keep `checkpoints/last.ckpt` current, and the one before it as `previous.ckpt`.

    It saves at each epoch's end, at intervals, and on SIGTERM or Ctrl-C: then the step is finished and saved, and
    the process exits with 128 plus the signal's number. A second Ctrl-C stops at once. In a SLURM job it also saves
    and exits on SIGUSR1, and requeues the job.

    Once `SaveResult` has finished a run of stages, `previous.ckpt` goes, and the others lose their optimizer state.

    Args:
        every_n_steps: Also save after each this many optimizer steps.
        every_n_seconds: Also save when this long has passed since the last save.
        keep_all: Leave a finished run's checkpoints as they are.
    """

    def __init__(
        self, every_n_steps: int | None = None, every_n_seconds: float | None = 600, keep_all: bool = False
    ) -> None:
        at_least(1, every_n_steps=every_n_steps)
        at_least(0, every_n_seconds=every_n_seconds)
        self._every_n_steps, self._every_n_seconds = every_n_steps, every_n_seconds
        self._keep_all = keep_all
        self._signal = 0
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._position: tuple[int, int] | None = None

    @staticmethod
    def find(run_dir: str | Path) -> Path | None:
        """The newest whole checkpoint of a run, to pass as `ckpt_path`. A damaged one is named and set aside."""
        return Run(run_dir, must_exist=False).newest_checkpoint()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        checkpoints.use_atomic_writes(trainer)
        BucketSync.add_to(trainer)
        slurm.listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal, self._saved_step, self._saved_at = 0, trainer.global_step, time.monotonic()
        if threading.current_thread() is threading.main_thread():  # Lightning puts the earlier handlers back
            signal.signal(signal.SIGTERM, self._note_signal)
            signal.signal(signal.SIGINT, self._note_signal)
            stop_broadcasting_sigterm(trainer)

    def _note_signal(self, number: int, frame: Any) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Here, not at a batch's end: a validation that was due has run, and the epoch is sure to go on.
        if batch_idx % trainer.accumulate_grad_batches or trainer.global_step == self._saved_step:
            return
        by_steps = self._every_n_steps is not None and trainer.global_step % self._every_n_steps == 0
        by_time = self._every_n_seconds is not None and time.monotonic() - self._saved_at >= self._every_n_seconds
        if ranks.largest(self._signal or slurm.warning() or (_DUE if by_steps or by_time else 0)):
            self._save(trainer, (trainer.current_epoch, batch_idx))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = trainer.fit_loop.batch_idx + 1
        if done >= trainer.num_training_batches or trainer.is_last_batch:
            self._save(trainer, (trainer.current_epoch + 1, 0))
        else:  # stopped by a limit
            self._save(trainer, (trainer.current_epoch, done - done % trainer.accumulate_grad_batches))

    def _save(self, trainer: Trainer, position: tuple[int, int]) -> None:
        if is_dry_run(trainer):
            return
        run, self._position = Run.of(trainer), position
        checkpoints.save(trainer, run.checkpoint("last"), keep_as=run.checkpoint("previous"))
        self._position, self._saved_step, self._saved_at = None, trainer.global_step, time.monotonic()
        stop, warning = ranks.largest(self._signal), ranks.largest(slurm.warning())
        ranks.on_first(run.upload)
        if stop or warning:
            self._stop(trainer, stop or warning, requeues=not stop)

    def _stop(self, trainer: Trainer, number: int, requeues: bool) -> NoReturn:
        try:
            ranks.on_first(lambda: Run.of(trainer).upload(BRIEF_PATIENCE if requeues else PATIENCE_SECONDS))
        except StagelmError:
            if not requeues:  # a job that is requeued goes on from what the bucket has
                raise
        if trainer.is_global_zero:
            name, last = signal.Signals(number).name, shown(Run.of(trainer).checkpoint("last"))
            log.warning(f"Stopped by {name}. Step {trainer.global_step} is saved in {last}, to be resumed")
        if requeues and ranks.on_first(slurm.requeue):
            deadline = time.monotonic() + _REQUEUING_SECONDS
            while not self._signal and time.monotonic() < deadline:  # once this handler is gone, SIGTERM would kill
                time.sleep(0.05)
        raise SystemExit(128 + number)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning calls this after that of `SaveResult`, as for any `Checkpoint`."""
        has_stages = all(callbacks_of(trainer, kind) for kind in (StageSwitch, SaveResult))
        if has_stages and not self._keep_all and not is_dry_run(trainer):
            ranks.on_first(Run.of(trainer).compact)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._position:
            checkpoints.place_loops(checkpoint, *self._position)
