import math
import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from stagelm import progress
from stagelm.training.interfaces import VALID_LOSS
from stagelm.training.trainers import is_fitting, plan_of, timer_of

_LINE_EVERY = 50


class Progress(ProgressBar):
    """On stderr: a bar over the whole run on a terminal, or else a line every 50 steps or 15 seconds.

    Each validation gets a line too. All have the loss, and whatever the module logs with `prog_bar=True`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None
        self._steps = self._first_step = self._step = self._shown_step = 0
        self._began = self._after_first = self._printed_at = time.monotonic()

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(" ".join(map(str, args)), file=sys.stderr)
        self._printed_at = time.monotonic()

    def _is_line_due(self) -> bool:
        return self._bar is None and time.monotonic() - self._printed_at >= progress.LINE_SECONDS

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._printed_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = _last_step(trainer, trainer.fit_loop.batch_idx + 1)
        self._first_step = self._step = trainer.global_step
        self._began = 0.0
        if self._enabled and sys.stderr.isatty():
            layout = "{desc} |{bar}| {n_fmt}/{total_fmt}{postfix}"
            self._bar = tqdm(total=self._steps, initial=self._step, bar_format=layout, dynamic_ncols=True, leave=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if plan_of(trainer):  # a stage may have ended early
            self._steps = _last_step(trainer, 0)
            if self._bar is not None:
                self._bar.total = self._steps

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._began = self._began or time.monotonic()  # after whatever the module does before its first step

    def _time_left(self, trainer: Trainer) -> str:
        done, timer = self._step - self._first_step, timer_of(trainer)
        pace = (time.monotonic() - self._after_first) / (done - 1) if done > 1 else self._after_first - self._began
        needed, allowed = pace * max(self._steps - self._step, 0), timer.time_remaining() if timer else None
        if allowed is not None and allowed < needed:
            return f"{tqdm.format_interval(max(allowed, 0))} left until max_time"
        return f"{tqdm.format_interval(needed)} left"

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step == self._step and self._is_line_due():
            self.print(f"{_place(trainer)}, accumulating the batches of step {self._step + 1}/{self._steps}")
        if trainer.global_step == self._step or not self._enabled:
            return
        if self._step == self._first_step:  # that one has kernels to load, and so says little of the pace
            self._after_first = time.monotonic()
        self._step = trainer.global_step
        if self._bar is None and self._step % _LINE_EVERY and not self._is_line_due():
            return
        loss = trainer.callback_metrics.get("train/loss", outputs.get("loss") if isinstance(outputs, dict) else None)
        losses = [] if loss is None else [f"loss {float(loss):.4f}"]
        shown = ", ".join([*losses, *_bar_metrics(trainer), self._time_left(trainer)])
        if self._bar is not None:
            self._bar.set_description_str(_place(trainer), refresh=False)
            self._bar.set_postfix_str(shown, refresh=False)
            self._bar.update()
        else:
            self.print(f"{_place(trainer)}, step {self._step}/{self._steps}, {shown}")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._is_line_due():
            self.print(f"{'Testing' if trainer.testing else 'Validating'}: batch {batch_idx + 1:,}")

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = trainer.callback_metrics.get(VALID_LOSS)
        shown = [*([] if loss is None else [f"validation loss {float(loss):.4f}"]), *_bar_metrics(trainer)]
        if is_fitting(trainer) and shown:
            self.print(f"{_place(trainer)}: {', '.join(shown)}")
            self._shown_step = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        if _bar_metrics(trainer) and self._shown_step != trainer.global_step:
            self.print(f"Step {trainer.global_step}: {', '.join(_bar_metrics(trainer))}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _last_step(trainer: Trainer, batches_done: int) -> int:
    """`batches_done` are those of the epoch under way."""
    plan = plan_of(trainer)
    if plan and trainer.max_epochs != -1:
        ahead = sum(plan.stage_at(i).steps_per_epoch for i in range(trainer.current_epoch, trainer.max_epochs or 0))
        steps: float = trainer.global_step + ahead - math.ceil(batches_done / trainer.accumulate_grad_batches)
    else:
        steps = trainer.estimated_stepping_batches
    return int(min(steps, trainer.max_steps if trainer.max_steps >= 0 else sys.maxsize))


def _bar_metrics(trainer: Trainer) -> list[str]:
    """Those that were logged with `prog_bar=True`, but for the two losses."""
    metrics = trainer.progress_bar_metrics
    return [f"{name} {value:.4g}" for name, value in metrics.items() if name not in ("train/loss", VALID_LOSS)]


def _place(trainer: Trainer) -> str:
    plan = plan_of(trainer)
    if plan is None:
        return f"Epoch {trainer.current_epoch + 1}"
    stage = plan.stage_at(trainer.current_epoch)
    return (
        f"Stage {stage.number}/{len(plan.stages)}, epoch {trainer.current_epoch - stage.first_epoch + 1}/{stage.epochs}"
    )
