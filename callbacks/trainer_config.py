"""The config with which the command would do what a user's Trainer does."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.callbacks.warmup_cosine import WarmupCosine
from stagelm.errors import StagelmError
from stagelm.plan import global_seed
from stagelm.runs import classes
from stagelm.runs.config import Config, absolute
from stagelm.runs.run import Run
from stagelm.runs.settings import completed
from stagelm.training import trainers


def config_of(trainer: Trainer, run: Run) -> Config:
    """A setting that is no plain value is left out."""
    module: Any = trainer.lightning_module
    data, keeper = trainers.data_of(trainer), BestCheckpoint.of(trainer)
    schedule = [*trainers.callbacks_of(trainer, WarmupCosine), WarmupCosine(0, 0, 1)][0]  # without one, a constant rate
    given: Config = {"seed_everything": global_seed(), "model": type(module), "data": "SupervisedData"}
    parts: dict[str, Any] = {"model": (type(module), module.hparams), "warmup_cosine": (WarmupCosine, vars(schedule))}
    if data:  # a script's class cannot be imported again
        kind = next(
            kind for kind in type(data).__mro__ if kind.__module__ != "__main__" and "<" not in kind.__qualname__
        )
        given["data"], parts["data"] = kind, (kind, data.arguments)
    factory = module.optimizer_factory
    given["optimizer"] = factory and getattr(factory, "func", factory)
    given |= {f"optimizer.{name}": value for name, value in getattr(factory, "keywords", {}).items() if name != "lr"}
    for section, (kind, arguments) in parts.items():
        given |= {f"{section}.{name}": value for name, value in classes.arguments_for(kind, arguments).items()}
    given |= {f"best_checkpoint.{name}": keeper and getattr(keeper, name) for name in ("monitor", "mode")}
    for name in ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"):
        given[f"trainer.{name}"] = getattr(getattr(trainer, name), "value", getattr(trainer, name))
    given["trainer.limit_train_batches"] = (
        None if repr(trainer.limit_train_batches) == "1.0" else trainer.limit_train_batches
    )
    config = {}
    for name, value in given.items():
        with suppress(StagelmError):
            config[name] = classes.plain(value, name, run.store_rows)
    return absolute(completed(config, module, data))
