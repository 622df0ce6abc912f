"""`estimate`: from the pace of a few real steps to the cost of the whole fit."""

import logging
import math
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from tqdm import tqdm

from stagelm import ranks
from stagelm.callbacks import BestCheckpoint, FullOptimizerState, ScoreAnswers, WarmupCosine
from stagelm.errors import counted
from stagelm.jobs import folds
from stagelm.jobs.estimate.trial import Trial, mean_size
from stagelm.jobs.parts import Parts
from stagelm.jobs.session import Session, run_job
from stagelm.lightning_modules import PreferenceLM
from stagelm.plan import Plan
from stagelm.training import trainers

log = logging.getLogger(__name__)

_TIMED_SECONDS = 10  # of training steps
_EXIT_SECONDS = 1.5  # for the result to be saved, and Python to end


@dataclass(frozen=True)
class Estimate:
    """What a whole fit will take.

    Attributes:
        steps: Of the optimizer.
        parts: The seconds of starting, training, validating, saving, scoring for the verdict and testing; and of any
            calibrating by cross-validation.
        peak_bytes: Of memory: on a CPU, of all of a node's processes together.
        disk_bytes: Of the run's folder.
    """

    steps: int
    parts: dict[str, float]
    peak_bytes: int
    disk_bytes: int

    @property
    def seconds(self) -> float:
        """Of all parts together."""
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {tqdm.format_interval(value)}" for name, value in self.parts.items() if value >= 0.5)
        return (
            f"Time:        {tqdm.format_interval(self.seconds)} for {counted(self.steps, 'step')} ({parts})\n"
            f"Peak memory: {_size(self.peak_bytes)}\nDisk:        {_size(self.disk_bytes)}"
        )


def estimate(config: Parts = None, *, trust_remote_code: bool = False, **settings: Any) -> Estimate:
    """Predict the time, memory and disk of a `fit` with these arguments. It writes to the cache alone."""
    return run_job("estimate", partial(estimate_of, began=time.monotonic()), config, trust_remote_code, settings)


def estimate_of(session: Session, began: float | None = None, most_seconds: float = math.inf) -> Estimate:
    """It uses up the session's module and trainer."""
    trainer, model, data = session.trainer, session.model, session.data
    folds.spare_the_rows(session)
    callbacks, timer, keeper = trainers.all_callbacks(trainer), trainers.timer_of(trainer), BestCheckpoint.of(trainer)
    for scoring in trainers.callbacks_of(trainer, ScoreAnswers):
        scoring.setup(trainer, model, "fit")
    trial, limits = Trial(model, data, list(callbacks), min(most_seconds, _TIMED_SECONDS)), _Limits(trainer)
    needed = [callback for callback in callbacks if isinstance(callback, FullOptimizerState | WarmupCosine)]
    callbacks[:] = [callbacks[0], *needed, trial]
    reference = model.reference if isinstance(model, PreferenceLM) else None
    if reference:
        reference.log_probs.is_skipped = True
    start_seconds = time.monotonic() - began if began else 0
    with tempfile.TemporaryDirectory() as folder:
        trial.run(trainer, Path(folder))
    assert data.plan
    steps, seconds = _whole_fit(data.plan, trial, limits)
    seconds["training"] = min(seconds["training"], (timer.time_remaining() or 0) if timer else math.inf)
    seconds = {"starting": start_seconds + trial.loading_seconds + _EXIT_SECONDS} | seconds
    if reference:  # a pass over all rows, as in a validation
        loaders = [data.loaders_of(stage.number)[0] for stage in data.plan.stages]
        once = {tuple(file.path for file in loader.split.pool.files): loader for loader in loaders}.values()
        seconds["starting"] += (
            sum(len(loader) * mean_size(loader) for loader in once) * trial.validating.seconds_per_token
        )
    if count := folds.folds_to_train(session):
        share = 1 - 0.6 / session.config["calibration_folds"]  # the rows of a fold are validated on, and not trained
        seconds["calibrating"] = count * (share * seconds["training"] + trial.loading_seconds)
    kept = 3 + len(data.plan.stages)  # each stage's best, last, previous, and one that is being written
    disk = trial.result_bytes + (trial.checkpoint_bytes * kept if keeper else 0)
    peaks = ranks.gather(trial.peak_bytes)[: trainer.num_devices]
    peak = sum(peaks) if trainer.strategy.root_device.type == "cpu" else max(peaks)
    if trainer.is_global_zero:
        _warn(trial, peak, disk, session.run.path.resolve())
    return Estimate(steps, seconds, peak, disk)


class _Limits:
    """The trainer's settings, before the trial changes them."""

    def __init__(self, trainer: Trainer) -> None:
        self.steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        self.epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
        self.every_n_epochs, self.interval = trainer.check_val_every_n_epoch, trainer.val_check_interval
        self.valid_batches = trainer.limit_val_batches

    def validations(self, batches: int) -> float:
        """In an epoch of that many batches."""
        in_each = batches // self.interval if isinstance(self.interval, int) else 1 / (self.interval or 1)
        return in_each / self.every_n_epochs if self.every_n_epochs else batches / (self.interval or batches)

    def validation_batches(self, batches: int) -> float:
        return min(batches, self.valid_batches) if isinstance(self.valid_batches, int) else batches * self.valid_batches


def _whole_fit(plan: Plan, trial: Trial, limits: _Limits) -> tuple[int, dict[str, float]]:
    steps, seconds = 0, dict.fromkeys(("training", "validating", "saving"), 0.0)
    for stage in plan.stages:
        epochs = min(stage.epochs, limits.epochs - stage.first_epoch, (limits.steps - steps) / stage.steps_per_epoch)
        epochs = max(epochs, 0)
        train, valid, _ = trial.data.loaders_of(stage.number)
        validations = math.floor(epochs * limits.validations(stage.batches)) if valid else 0
        tokens = sum(limits.validation_batches(len(loader)) * mean_size(loader) for loader in valid)
        steps += round(epochs * stage.steps_per_epoch)
        step_seconds = mean_size(train, shuffled=True) * trial.training.seconds_per_token
        validation_seconds = tokens * trial.validating.seconds_per_token + trial.answering_seconds[stage.number]
        seconds["training"] += epochs * stage.batches * step_seconds
        seconds["validating"] += validations * validation_seconds
        seconds["saving"] += (math.ceil(epochs) + validations) * trial.saving_seconds
    return steps, seconds | {
        "scoring": trial.scoring_seconds if limits.valid_batches else 0.0,
        "testing": trial.testing_seconds,
    }


def _warn(trial: Trial, peak: int, disk: int, run: Path) -> None:
    if trial.lacking_bytes > 0:
        log.warning(
            f"WARNING: the memory is not there. The longest batch would take about {_size(peak)}, which is "
            f"{_size(trial.lacking_bytes)} more than is free, so it was not tried. Lower data.batch_size or "
            "data.max_length, or set model.activation_checkpointing"
        )
    free = shutil.disk_usage(next(folder for folder in (run, *run.parents) if folder.exists())).free
    if disk > free:
        log.warning(f"WARNING: the disk has only {_size(free)} free for {run}")


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
