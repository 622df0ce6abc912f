"""One sentence for a setting that jsonargparse refuses, in place of its account of each type that it tried."""

import pkgutil
import re
from collections.abc import Collection

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.loggers import Logger
from torch.optim import Optimizer

from stagelm import datamodules, lightning_modules
from stagelm.cli.modules import argument_names
from stagelm.errors import did_you_mean, printable
from stagelm.lightning_modules import BaseModule

_KINDS: dict[str, type] = {
    "model": BaseModule,
    "data": LightningDataModule,
    "optimizer": Optimizer,
    "trainer.callbacks": Callback,
    "trainer.logger": Logger,
}
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_TYPES |= {"list": "a list", "List": "a list", "tuple": "a list", "dict": "a mapping", "Dict": "a mapping"}
_HELP = "For all settings: stagelm fit --help"


def explain(message: str, flags: Collection[str]) -> str:
    """`flags` are the parser's own keys, without those of the classes that a config chooses."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    classes = re.findall(r"Problem with given class_path '([^']+)'", message)
    setting = ".".join(keys)
    cause = (
        _unknown_flag(message, flags)
        or _unknown_argument(message, setting)
        or _unknown_class(message, setting)
        or _missing_argument(message, setting)
        or _wrong_value(message, setting)
        or re.sub(r"\s*Given value( type)?:.*", "", message)
    )
    more = f", or --{keys[0]}.help {classes[0].rpartition('.')[2]}" if classes and keys[0] in _KINDS else ""
    return "\n".join([*(printable(line, 300) for line in cause.splitlines()), _HELP + more])


def _unknown_flag(message: str, flags: Collection[str]) -> str | None:
    found = re.search(r"unrecognized arguments: -*([^\s=]+)|does not accept option '([^']+)'", message)
    if not found:
        return None
    name = re.split(r"\.(?:class_path|init_args)", found[1] or found[2])[0]
    ours = {"model": lightning_modules, "data": datamodules}
    known = [
        f"{key}.{argument}"
        for key, package in ours.items()
        for own in package.__all__
        for argument in argument_names(getattr(package, own))
    ]
    known += flags
    in_a_section = next((own for own in known if own.endswith(f".{name.rpartition('.')[2]}")), None)
    hint = f" Did you mean {in_a_section}?" if in_a_section else did_you_mean(name, known)
    return f"There is no setting {name}.{hint}"


def _unknown_argument(message: str, setting: str) -> str | None:
    found = re.search(r"class_path '([^']+)':\s*Option '([^']+)' is not accepted", message)
    if not found:
        return None
    path, name = found.groups()
    if name == "class_path":
        return f"{setting}: beside class_path, the settings belong under init_args."
    hint = did_you_mean(name, argument_names(pkgutil.resolve_name(path)))
    return f"{path.rpartition('.')[2]} has no setting {setting}.{name}.{hint}"


def _unknown_class(message: str, setting: str) -> str | None:
    found = re.search(r"Expected a dot import path string: (\S+)", message)
    if found and setting in _KINDS:
        hint = did_you_mean(found[1], _subclass_names(_KINDS[setting])) or " Name a class of your own as module.Class."
        return f"{setting}: there is no class {found[1]}.{hint}"
    found = re.search(r"class_path '([^']+)':\s*(No module named .*|.* has no attribute .*)", message)
    if found:
        return f"{setting}: {found[1]} could not be imported: {found[2]}. Is it installed, or in the working directory?"
    found = re.search(r"Import path (\S+) does not correspond to a subclass", message)
    if found and setting in _KINDS:
        return f"{setting}: {found[1]} is no subclass of {_KINDS[setting].__name__}."
    return None


def _missing_argument(message: str, setting: str) -> str | None:
    found = re.search(r"the following arguments are required: (\w+)", message)
    return f"{setting}.{found[1]} is needed, as in --{setting}.{found[1]} VALUE." if found and setting else None


def _wrong_value(message: str, setting: str) -> str | None:
    innermost = message.rpartition("Parser key")[2]
    expected = re.findall(r"Expected an? (?:<class '|typing\.)?(\w+)(?:\[(.*?)\])?", innermost)
    choices = [choice.strip(" '") for kind, listed in expected if kind == "Literal" for choice in listed.split(",")]
    kinds = choices or [_TYPES[kind] for kind, _ in expected if kind in _TYPES]
    if not kinds or not setting:
        return None
    given = re.search(r"(?:Got|Given) value: (.*)", innermost)
    hint = did_you_mean(given[1], choices) if given else ""
    *others, last = dict.fromkeys(kinds)
    allowed = f"{', '.join(others)} or {last}" if others else last
    return f"{setting} must be {allowed}" + (f", but is {given[1]}." if given else ".") + hint


def _subclass_names(kind: type) -> list[str]:
    subclasses: list[type] = kind.__subclasses__()
    return [name for own in subclasses for name in (own.__name__, *_subclass_names(own))]
