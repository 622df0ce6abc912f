"""The classes that a stored run may name. The parser would build any that is installed."""

import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stagelm import lightning_modules, user_code
from stagelm.buckets.urls import is_url
from stagelm.errors import UntrustedCodeError, printable
from stagelm.lightning_modules import BaseModule
from stagelm.runs import reach
from stagelm.runs.config import Config, nested
from stagelm.runs.run import Run

_KINDS = (LightningModule, LightningDataModule, Callback, Logger, Profiler, Optimizer, LRScheduler)
_DANGER = "write outside its folder or send your data elsewhere"
_PLUGINS = (Strategy, Accelerator, Precision, CheckpointIO, ClusterEnvironment, LayerSync)


def built_in_module(kind: str | None) -> type[BaseModule] | None:
    """Ours of that kind. A subclass stores the kind of its parent, which can open what it trained."""
    found = getattr(lightning_modules, kind) if kind in lightning_modules.__all__ else None
    return None if kind in ("BaseModule", "Outcome") else found


def check(config: Config, run: Run) -> None:
    for path in _class_paths(nested(config)):
        if not _is_expected(path):
            raise UntrustedCodeError(printable(f"{run.config_file} names {path}, which is no part of a training.", 400))
    attention = str(config.get("model.attention"))
    if "/" in attention:
        raise UntrustedCodeError(printable(f"{run.config_file} asks for the kernel {attention} from the hub.", 400))


def check_reach(run: Run, setting: reach.Setting) -> None:
    name, value = setting
    if not reach.is_accepted(run.path, setting):
        shown = printable(str(value.get("class_path", value) if isinstance(value, dict) else value), 200)
        danger = "reach another place with your credentials" if is_url(value) and not name.endswith("url") else _DANGER
        raise UntrustedCodeError(
            printable(f"The run in {run} has {name} ({shown}), by which it could {danger}. ")
            + "To do without that, take it out of the run."
        )


def _class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("class_path"), str):
        yield value["class_path"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _class_paths(item)


def _is_expected(path: str) -> bool:
    """A user's module may also take PyTorch's layers, and other classes that the user wrote."""
    try:
        kind = pkgutil.resolve_name(path)
        is_the_users = not user_code.is_installed(Path(inspect.getfile(kind)))
    except (ImportError, AttributeError, ValueError, TypeError):
        return False
    if not inspect.isclass(kind):
        return is_the_users
    is_a_layer = issubclass(kind, nn.Module) and kind.__module__.startswith("torch.nn.modules.")
    return is_the_users or is_a_layer or issubclass(kind, _KINDS + _PLUGINS)
