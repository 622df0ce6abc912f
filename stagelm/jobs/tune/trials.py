"""One trial: an ordinary fit, which is stopped once it is far behind the best, or cannot end in time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import ranks
from stagelm.batch import Batch
from stagelm.callbacks import BeforeAndAfter
from stagelm.evaluation.results import is_higher_better
from stagelm.jobs import fit
from stagelm.jobs.boundary import quiet
from stagelm.jobs.session import Session
from stagelm.lightning_modules import BaseModule
from stagelm.models import folders
from stagelm.runs.config import Config
from stagelm.runs.run import Run
from stagelm.strategies import FSDP2Strategy
from stagelm.training import trainers

ENOUGH_ROWS = 200  # to choose by the task's metric. On fewer, the loss tells models apart more surely.
_TIE = 1e-3  # the weight of the loss beside that metric
_PACING_SECONDS, _PACING_STEPS = 5, 10


class StoppedError(Exception):
    def __init__(self, reason: str, epochs_that_fit: int = 0) -> None:
        super().__init__(reason)
        self.epochs_that_fit = epochs_that_fit


@dataclass(eq=False)
class Watch(Callback):
    """Rank 0 decides, for all ranks."""

    deadline: float
    overhead: float  # all that is left to do beside the steps, as a share of their time
    is_behind: Callable[[int, float], bool]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first: tuple[int, float] | None = None  # step and time
        self._quarter, self._sums = 0, (0.0, 0)
        self._has_losses = issubclass(pl_module.batch_type, Batch) and not trainer.global_step  # a policy's say nothing

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._first = self._first or (trainer.global_step, time.time())
        quarter, totals = int(4 * (batch_idx + 1) / trainer.num_training_batches), pl_module.history.totals
        if self._has_losses and not trainer.current_epoch and quarter > self._quarter and totals:
            (loss, count), self._sums = self._sums, (totals[0].loss_sum, totals[0].loss_tokens)
            self._quarter, count = quarter, self._sums[1] - count
            if count and ranks.on_first(lambda: self.is_behind(quarter, (self._sums[0] - loss) / count)):
                raise StoppedError("its loss was far behind that of the best")
        epochs = ranks.on_first(lambda: self._epochs_that_fit(trainer))
        if epochs is not None:
            raise StoppedError("it could not have ended in time", epochs)

    def _epochs_that_fit(self, trainer: Trainer) -> int | None:
        """In a new trial. None if this one will do."""
        plan, now = trainers.plan_of(trainer), time.time()
        assert plan and self._first
        steps, seconds = trainer.global_step - self._first[0], now - self._first[1]
        if now > self.deadline:
            return 0
        if seconds < _PACING_SECONDS or steps < _PACING_STEPS:
            return None
        pace = seconds / steps
        needed = pace * (plan.steps - trainer.global_step) * (1 + self.overhead)
        if needed <= self.deadline - now:
            return None
        return math.floor((self.deadline - now) / (1.1 * pace * (1 + self.overhead)) / plan.steps * plan.epochs)


class Trials(Callback):
    """They share a module for as long as its base stays: its trained weights are put back to where they began."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._module: BaseModule | None = None
        self._base: str | None = None
        self._weights: dict[str, Any] = {}
        self._before: dict[str, Any] = {}

    def train(self, settings: Config, watch: Watch) -> Run:
        if self._module and self._base == settings.get("model.base"):
            self._module.load_state_dict(self._weights)
            self._module.zero_grad()
        else:
            self._module, self._weights, self._before = None, {}, {}
        self._base = settings.get("model.base")
        trial = self._session.variant(settings, self._module)
        for grader in trainers.callbacks_of(trial.trainer, BeforeAndAfter) if self._before else ():
            grader.load_state_dict(self._before)
        trainers.all_callbacks(trial.trainer).extend([self, watch])
        with quiet():
            fit.train(trial)
        return trial.run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._module or trainer.global_step or isinstance(trainer.strategy, FSDP2Strategy)):
            assert isinstance(pl_module, BaseModule)
            self._module = pl_module
            self._weights = {name: value.to("cpu", copy=True) for name, value in pl_module.state_dict().items()}
            self._before = trainers.callbacks_of(trainer, BeforeAndAfter)[0].state_dict()


def outcome_of(run: Run) -> tuple[float | None, dict[str, Any]]:
    """What is to be lowest, if it has that; and the trial's record."""
    verdict, loss = run.verdict, folders.read_record(run.model)["weights"]["valid_loss"]
    loss = verdict.losses[-1] if verdict and verdict.source == "folds" and verdict.losses else loss
    if loss is None:
        return None, {"reason": "it was never validated"}
    if not (verdict and verdict.changes):
        return loss, {"valid_loss": loss}
    metric, score = verdict.changes[0].metric, verdict.changes[0].after
    record = {"valid_loss": loss, "metric": metric, "score": score.value, "low": score.low, "high": score.high}
    if verdict.rows < ENOUGH_ROWS:
        return loss, record
    return (-score.value if is_higher_better(metric) else score.value) + _TIE * loss, record
