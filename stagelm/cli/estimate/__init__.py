"""`stagelm estimate`: from the pace of a few real steps to the cost of the whole fit."""

import json
import logging
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from tqdm import tqdm

from stagelm import ranks
from stagelm.callbacks import BestCheckpoint, FullOptimizerState, ScoreAnswers, WarmupCosine
from stagelm.cli.estimate.trial import Trial, mean_size
from stagelm.cli.terminal import seconds_since_start
from stagelm.datamodules.base import StagedDataModule
from stagelm.errors import counted
from stagelm.lightning_modules import BaseModule, PreferenceLM
from stagelm.plan import Plan
from stagelm.training import trainers

log = logging.getLogger(__name__)

_EXIT_SECONDS = 1.5  # for the result to be saved, and Python to end


def run(trainer: Trainer, model: BaseModule, data: StagedDataModule, config: dict[str, Any], as_json: bool) -> None:
    callbacks, timer = trainers.callbacks_of(trainer), trainers.timer_of(trainer)
    attached = list(callbacks)
    for scoring in (own for own in attached if isinstance(own, ScoreAnswers)):
        scoring.setup(trainer, model, "fit")
    trial, limits = Trial(model, data, attached), _Limits(trainer)
    callbacks[:] = [
        callbacks[0],
        *(own for own in attached if isinstance(own, FullOptimizerState | WarmupCosine)),
        trial,
    ]
    reference = model.reference if isinstance(model, PreferenceLM) else None
    if reference:
        reference.log_probs.is_skipped = True
    start_seconds = seconds_since_start()
    with tempfile.TemporaryDirectory() as folder:
        trial.run(trainer, Path(folder))
    assert data.plan
    steps, seconds = _whole_fit(data.plan, trial, limits)
    seconds["training"] = min(seconds["training"], (timer.time_remaining() or 0) if timer else math.inf)
    seconds = {"starting": start_seconds + trial.loading_seconds + _EXIT_SECONDS} | seconds
    if reference:  # a pass over all rows, as in a validation
        loaders = [data.loaders_of(stage.number)[0] for stage in data.plan.stages]
        once = {tuple(file.path for file in loader.split.pool.files): loader for loader in loaders}.values()
        seconds["starting"] += sum(len(own) * mean_size(own) for own in once) * trial.validating.seconds_a_token
    kept = 3 + len(data.plan.stages) * any(isinstance(own, BestCheckpoint) for own in attached)  # one is being written
    disk = trial.checkpoint_bytes * kept * (config["trainer"]["enable_checkpointing"] is not False) + trial.result_bytes
    peaks = ranks.gather(trial.peak_bytes)[: trainer.num_devices]
    peak = sum(peaks) if trainer.strategy.root_device.type == "cpu" else max(peaks)
    if not trainer.is_global_zero:
        return
    if as_json:
        print(
            json.dumps(
                {"seconds": round(sum(seconds.values()), 1), "peak_bytes": peak, "disk_bytes": disk, "steps": steps}
            )
        )
    else:
        parts = ", ".join(f"{name} {tqdm.format_interval(value)}" for name, value in seconds.items() if value >= 0.5)
        print(f"Time:        {tqdm.format_interval(sum(seconds.values()))} for {counted(steps, 'step')} ({parts})")
        print(f"Peak memory: {_size(peak)}\nDisk:        {_size(disk)}")
    _warn(trial, peak, disk, Path(config["run_dir"]).expanduser().resolve())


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

    def of_validation(self, batches: int) -> float:
        return min(batches, self.valid_batches) if isinstance(self.valid_batches, int) else batches * self.valid_batches


def _whole_fit(plan: Plan, trial: Trial, limits: _Limits) -> tuple[int, dict[str, float]]:
    steps, seconds = 0, dict.fromkeys(("training", "validating", "saving", "testing"), 0.0)
    for stage in plan.stages:
        epochs = min(stage.epochs, limits.epochs - stage.first_epoch, (limits.steps - steps) / stage.steps_per_epoch)
        epochs = max(epochs, 0)
        train, valid, _ = trial.data.loaders_of(stage.number)
        validations = math.floor(epochs * limits.validations(stage.batches)) * bool(valid)
        in_one = (
            sum(limits.of_validation(len(own)) * mean_size(own) for own in valid) * trial.validating.seconds_a_token
        )
        steps += round(epochs * stage.steps_per_epoch)
        seconds["training"] += epochs * stage.batches * mean_size(train, shuffled=True) * trial.training.seconds_a_token
        seconds["validating"] += validations * (in_one + trial.answering_seconds[stage.number])
        seconds["saving"] += (math.ceil(epochs) + validations) * trial.saving_seconds
    return steps, seconds | {"testing": trial.testing_seconds}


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
