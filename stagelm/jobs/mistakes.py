"""One sentence on the setting that the parser has refused, in place of its account of each type that it tried."""

import inspect
import pkgutil
from argparse import ArgumentError
from collections.abc import Iterator
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import ArgumentParser
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from torch.optim import Optimizer

from stagelm.datamodules import Stage
from stagelm.errors import StagelmError, did_you_mean, printable
from stagelm.jobs.parser import CALLBACKS
from stagelm.lightning_modules import BaseModule
from stagelm.runs.classes import parameters
from stagelm.runs.config import CLASSES, Config, section

_BASES: dict[str, type] = {"model": BaseModule, "data": LightningDataModule, "optimizer": Optimizer}
_BASES |= {"trainer.callbacks": Callback, "trainer.logger": Logger}
_TYPES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list", tuple: "a list"}
_TYPES[dict] = "a mapping"


def explain(error: ArgumentError, asked: Config, flags: list[str]) -> str:
    """`flags` are the parser's, without those of the classes that a config chooses."""
    try:
        _check(asked, flags)
        cause = "\n".join(printable(line, 300) for line in str(error).splitlines()[:8])
    except StagelmError as found:
        cause = printable(str(found), 600)
    return f"{cause}\nFor all settings: stagelm fit --help, --model.help CLASS and --data.help CLASS"


def _check(asked: Config, flags: list[str]) -> None:
    kinds: dict[str, type] = {"trainer": Trainer, **CALLBACKS}
    for name, value in asked.items():
        for path in _class_paths(value) if name.rstrip("+") in _BASES else ():
            kinds[name] = _resolve(name.rstrip("+"), path)
    known = [*flags, *(f"{key}.{name}" for key in CLASSES if key in kinds for name in parameters(kinds[key]))]
    for name, value in reversed(asked.items()):  # the later first, since a change of class drops earlier settings
        key, _, setting = name.rstrip("+").partition(".")
        if key in kinds and setting in parameters(kinds[key]):
            _check_value(name, value, parameters(kinds[key])[setting].annotation)
        elif key in CLASSES and key in kinds and setting and list(asked).index(name) > list(asked).index(key):
            _check_name(kinds[key], key, setting.partition(".")[0])
        elif key not in CLASSES and ".".join(name.rstrip("+").split(".")[:2]) not in flags:
            elsewhere = next((flag for flag in known if flag.endswith(f".{name.rpartition('.')[2]}")), None)
            hint = f" Did you mean {elsewhere}?" if elsewhere else did_you_mean(name, known)
            raise StagelmError(f"There is no setting {name}.{hint}")
    for stage in asked["data.stages"] if isinstance(asked.get("data.stages"), list) else ():
        for name, value in stage.items() if isinstance(stage, dict) else ():
            _check_name(Stage, "data.stages", name)
            _check_value(f"data.stages.{name}", value, parameters(Stage)[name].annotation)
    for key in kinds.keys() & {"model", "data"}:
        for name, parameter in parameters(kinds[key]).items():
            if parameter.default is inspect.Parameter.empty and name not in section(asked, key):
                raise StagelmError(f"{key}.{name} is needed, as in --{key}.{name} VALUE.")


def _class_paths(value: Any) -> Iterator[str]:
    for item in value if isinstance(value, list) else [value]:
        path = item.get("class_path") if isinstance(item, dict) else item
        if (
            isinstance(path, str)
            and path.replace(".", "").isidentifier()
            and path.lower() not in ("true", "false", "null")
        ):
            yield path


def _resolve(setting: str, path: str) -> type:
    subclasses = {kind.__name__: kind for kind in _subclasses(_BASES[setting])}
    if "." not in path and path not in subclasses:
        hint = did_you_mean(path, subclasses) or " Name a class of your own as module.Class."
        raise StagelmError(f"{setting}: there is no class {path}.{hint}")
    try:
        kind = subclasses.get(path) or pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        cause = f"{setting}: {path} could not be imported: {error}"
        raise StagelmError(f"{cause}. Is it installed, or in the working directory?") from error
    if not (isinstance(kind, type) and issubclass(kind, _BASES[setting])):
        raise StagelmError(f"{setting}: {path} is no subclass of {_BASES[setting].__name__}.")
    return kind


def _subclasses(kind: Any) -> list[type]:
    return [kind, *(found for subclass in kind.__subclasses__() for found in _subclasses(subclass))]


def _check_name(kind: type, key: str, name: str) -> None:
    if name not in parameters(kind):
        raise StagelmError(f"{kind.__name__} has no setting {key}.{name}.{did_you_mean(name, parameters(kind))}")


def _check_value(name: str, value: Any, annotation: Any) -> None:
    """Only if its type is a plain one."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    choices = [choice for option in options if get_origin(option) is Literal for choice in get_args(option)]
    allowed = [_TYPES[kind] for kind in (get_origin(option) or option for option in options) if kind in _TYPES]
    if (
        not (choices or allowed)
        or name.startswith(("trainer.callbacks", "trainer.logger"))
        or name.rstrip("+") == "data.stages"
    ):
        return
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=annotation)
    try:
        parser.parse_object({"value": value})
    except ArgumentError:
        *others, last = dict.fromkeys(map(str, allowed + choices))
        listed = f"{', '.join(others)} or {last}" if others else last
        raise StagelmError(
            f"{name} must be {listed}, but is {value}.{did_you_mean(str(value), map(str, choices))}"
        ) from None
