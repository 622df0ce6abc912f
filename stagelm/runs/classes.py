"""The classes that a config names, and the plain values that stand for objects in one."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from datetime import date
from functools import cache
from typing import Any

from jsonargparse._parameter_resolvers import get_signature_parameters

from stagelm.buckets.mirror import shown
from stagelm.errors import StagelmError
from stagelm.reading.in_memory import RowsInMemory
from stagelm.reading.sources import as_entries
from stagelm.runs.config import Config

StoreRows = Callable[[RowsInMemory, str], os.PathLike[str]]


@cache
def parameters(kind: Any) -> dict[str, Any]:
    """By name, with those that it takes as keywords and passes on."""
    return {parameter.name: parameter for parameter in get_signature_parameters(kind)}


def arguments_for(kind: type, given: Mapping[str, Any]) -> Config:
    """Without those that another class, such as a subclass, would take."""
    return {name: value for name, value in given.items() if name in parameters(kind)}


def class_path(kind: type) -> str:
    """Ours go by their public names."""
    module = ".".join(kind.__module__.split(".")[:2]) if kind.__module__.startswith("stagelm.") else kind.__module__
    return f"{module}.{kind.__name__}"


def plain_config(config: Config, store: StoreRows) -> Config:
    return {name: plain(value, name, store) for name, value in config.items()}


def plain(value: Any, key: str, store: StoreRows) -> Any:
    """A setting as a config holds it. Rows in memory become the path that `store` gives them."""
    name = key.rpartition(".")[2]
    if key.startswith("data.") and name in ("train", "valid", "test") and value is not None:
        paths = [
            entry if isinstance(entry, str) else os.fspath(store(entry, name)) for entry in as_entries(value, name)
        ]
        return paths[0] if len(paths) == 1 else paths
    if is_dataclass(value) and not inspect.isclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        within = key if key == "data.stages" else "other"
        return {inner: plain(item, f"{within}.{inner}", store) for inner, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, key, store) for item in value]
    if inspect.isclass(value):
        return class_path(value)
    if isinstance(value, os.PathLike):
        return shown(value)
    value = value.item() if hasattr(value, "dtype") and not value.ndim else value  # NumPy's numbers
    if not isinstance(value, str | int | float | date | None):
        raise StagelmError(
            f"{key} cannot be a {type(value).__name__}, since a run stores its settings. Rows go into data.train, "
            "data.valid or data.test; a function is named as module:function; and an object is given by its "
            "class_path and init_args."
        )
    return value
