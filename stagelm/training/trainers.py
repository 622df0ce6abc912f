"""What a `Trainer` holds, and where its fit stands. All reads of attributes that Lightning leaves untyped are here."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, Timer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner.lr_finder import _LRCallback
from torch import Tensor
from torch.optim import Optimizer

from stagelm.errors import StagelmError
from stagelm.models.dtypes import Frozen
from stagelm.plan import Plan, PlannedStage
from stagelm.training.interfaces import Module, StagedData

C = TypeVar("C")

LIGHTNINGS_MAX_EPOCHS = 1000  # what it puts in where a fit was given no limit at all


def module_of(trainer: Trainer) -> Module | None:
    """None for a plain LightningModule."""
    module = trainer.lightning_module
    return module if isinstance(module, Module) else None


def data_of(trainer: Trainer) -> StagedData | None:
    """None for plain loaders, or a datamodule that is not ours."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return data if isinstance(data, StagedData) else None


def all_callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in all_callbacks(trainer) if isinstance(callback, kind)]


def plan_of(trainer: Trainer) -> Plan | None:
    data = data_of(trainer)
    return data.plan if data else None


def train_loader(trainer: Trainer) -> Iterable[Any]:
    """The user's loader, for a pass before the fit's."""
    loader = trainer.fit_loop._data_source.dataloader()
    if isinstance(loader, Iterator):
        raise StagelmError("The training data is read more than once, so give a DataLoader or a list, not an iterator.")
    return loader


def epochs_done(trainer: Trainer) -> int:
    """`current_epoch` can be stale after a resume."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def stage_number(trainer: Trainer) -> int:
    """The stage under way, from 1. Without a plan the whole fit is one stage."""
    plan = plan_of(trainer)
    return plan.stage_at(trainer.current_epoch).number if plan else 1


def validation_tags(trainer: Trainer, dataloader_idx: int) -> list[str]:
    """A loader's metrics go into those of all files together, and into its own. {} stands for a metric's name."""
    loaders = trainer.val_dataloaders
    if not (isinstance(loaders, list) and len(loaders) > 1):
        return ["valid/{}"]
    return ["valid/{}", "valid/{}/" + str(getattr(loaders[dataloader_idx], "name", dataloader_idx))]


def validation_examples(trainer: Trainer) -> int | None:
    """Those that a validation sees, under `limit_val_batches`. None if a loader does not tell."""
    plan, loaders = plan_of(trainer), trainer.val_dataloaders
    listed: Any = loaders if isinstance(loaders, list) else [loaders]
    with suppress(TypeError, AttributeError, ZeroDivisionError):
        whole = plan.stage_at(trainer.current_epoch).valid_examples if plan else sum(len(own.dataset) for own in listed)
        return round(whole * min(sum(trainer.num_val_batches) / sum(map(len, listed)), 1))
    return None


def timer_of(trainer: Trainer) -> Timer | None:
    """The one that keeps `max_time`."""
    return next((timer for timer in callbacks_of(trainer, Timer) if timer.time_remaining() is not None), None)


def end_epoch(trainer: Trainer) -> None:
    """After the batch that is under way, as if it were the last."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def train_for_one_epoch(trainer: Trainer) -> None:
    """Over all that the loader gives, with a step for each batch and no validation."""
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 1, -1
    trainer.accumulate_grad_batches, trainer.limit_train_batches, trainer.limit_val_batches = 1, 1.0, 0
    trainer.val_check_interval, trainer.check_val_every_n_epoch = 1.0, 1


def skip_epochs(trainer: Trainer, count: int) -> None:
    progress: Any = trainer.fit_loop.epoch_progress
    for tracker in (progress.current, progress.total):
        for name in ("ready", "started", "processed", "completed"):
            setattr(tracker, name, getattr(tracker, name) + count)


def peak_lr(trainer: Trainer, stage: PlannedStage) -> float | None:
    """The stage's own, or the module's, or the data's. None leaves a plain module the one of its own optimizer."""
    module = module_of(trainer)
    if module is None:
        return None if stage.lr_from == "default" else stage.lr
    return stage.lr if module.lr is None or stage.lr_from == "stage" else module.lr


def set_lr(optimizer: Optimizer, peak: float | None, factor: float = 1.0) -> None:
    """With no peak, each group's is the learning rate that it was made with."""
    for group in optimizer.param_groups:
        initial = group.setdefault("initial_lr", group["lr"])
        group["lr"] = (initial if peak is None else peak * group.get("lr_factor", 1)) * factor


def backward(trainer: Trainer, loss: Tensor) -> None:
    """From within `training_step`, where DDP is not yet waiting for gradients, and so reduces none."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    with torch.autocast(loss.device.type, enabled=False):
        (scaler.scale(loss) if scaler else loss).backward()


def exempt_from_casting(trainer: Trainer, batch_type: type) -> None:
    """A precision such as bf16-true casts each batch, field by field. Ours hold ids and counts, and are frozen."""
    cast = trainer.precision_plugin.convert_input
    trainer.precision_plugin.convert_input = lambda data: data if isinstance(data, batch_type) else cast(data)  # type: ignore[method-assign]


def limit_epochs(trainer: Trainer, epochs: int) -> None:
    """But not for `Tuner.lr_find`, which needs its steps however short the plan is."""
    if not any(finder._early_exit for finder in callbacks_of(trainer, LearningRateFinder)):
        trainer.fit_loop.max_epochs = epochs


def stop_broadcasting_sigterm(trainer: Trainer) -> None:
    """For whoever handles that signal. To tell all ranks of it, Lightning waits for the device before each batch."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def fast_dtype(trainer: Trainer) -> torch.dtype | None:
    """That of its matmuls under mixed precision."""
    return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(str(trainer.precision))


def frozen(trainer: Trainer, setting: str) -> Frozen:
    """How to hold frozen weights, given their `dtype`."""
    in_float16 = fast_dtype(trainer) == torch.float16
    return Frozen.for_training(setting, computes_in_bf16(trainer), trainer.strategy.root_device, in_float16)


def check_attention(trainer: Trainer, name: str | None) -> None:
    if "flash" in (name or "") and (trainer.strategy.root_device.type == "cpu" or "16" not in str(trainer.precision)):
        raise StagelmError(f"The attention {name} needs a GPU, and a precision of 16 bits. Leave attention out.")


def reloads_each_epoch(trainer: Trainer) -> bool:
    return trainer.reload_dataloaders_every_n_epochs == 1  # type: ignore[attr-defined]


def is_finding_lr(trainer: Trainer) -> bool:
    return bool(callbacks_of(trainer, _LRCallback))


def is_fitting(trainer: Trainer) -> bool:
    """A fit's validations count, but not its sanity check."""
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def is_dry_run(trainer: Trainer) -> bool:
    """Under `fast_dev_run` nothing is written."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def is_logged(trainer: Trainer, step: int) -> bool:
    return step == 1 or step % max(trainer.log_every_n_steps, 1) == 0  # type: ignore[attr-defined]


def computes_in_bf16(trainer: Trainer) -> bool:
    return str(trainer.precision).startswith("bf16")


def scales_gradients(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def tensorboards_of(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def write_metrics(trainer: Trainer, metrics: Mapping[str, float], step: int) -> None:
    """Straight to the loggers: `self.log` is slow, and counts steps in its own way after a resume."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(dict(metrics), step)
