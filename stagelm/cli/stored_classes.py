"""The classes that a run's own config may have instantiated. The parser would build any that is installed."""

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

from stagelm import user_code
from stagelm.errors import UntrustedCodeError, printable

_KINDS = (LightningModule, LightningDataModule, Callback, Logger, Profiler, Optimizer, LRScheduler)
_PLUGINS = (Strategy, Accelerator, Precision, CheckpointIO, ClusterEnvironment, LayerSync)


def check(config: dict[str, Any], run: Path) -> None:
    """`config` has been parsed, so whatever it names has been imported already."""
    for path in _class_paths(config):
        if not _is_expected(path):
            raise UntrustedCodeError(printable(f"{run}/config.yaml names {path}, which is no part of a training.", 400))
    attention = str(config["model"].get("init_args", {}).get("attention"))
    if "/" in attention:
        raise UntrustedCodeError(printable(f"{run}/config.yaml asks for the kernel {attention} from the hub.", 400))


def _class_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("class_path"), str):
        yield value["class_path"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _class_paths(item)


def _is_expected(path: str) -> bool:
    """A module of the user's own may also take PyTorch's layers, and classes of the user's own."""
    try:
        kind = pkgutil.resolve_name(path)
        is_own = not user_code.is_installed(Path(inspect.getfile(kind)))
    except (ImportError, AttributeError, ValueError, TypeError):
        return False
    if not inspect.isclass(kind):
        return is_own
    is_a_layer = issubclass(kind, nn.Module) and kind.__module__.startswith("torch.nn.modules.")
    return is_own or is_a_layer or issubclass(kind, _KINDS + _PLUGINS)
