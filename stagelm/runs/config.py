"""Configs as flat dicts, whose keys are the names of the flags. The key `model` holds a class, `model.lr` its setting.

A path in a file is relative to that file. In a flag or a recipe, it is relative to the working directory.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader, set_dumper

from stagelm.buckets.urls import HUB, is_url
from stagelm.configs import find_recipe
from stagelm.encoding.templates import TEMPLATES
from stagelm.encoding.training import KINDS
from stagelm.errors import StagelmError

Config = dict[str, Any]

CLASSES = ("model", "data", "optimizer")  # the sections that name a class
_PATHS = ("run_dir", "ckpt_path", "train", "valid", "test", "cache_dir", "draft_template", "draft_config")
_PATHS_OR_NAMES = ("tokenizer", "chat_template", "base", "teacher")
_NO_PATHS = ("options", "rewards", "media_options", "chat_template_kwargs")


def flattened(config: Mapping[str, Any]) -> Config:
    """A section's settings may stand under `init_args`, or without it."""
    flat: Config = {}
    for key, value in config.items():
        name = setting_name(str(key))
        if isinstance(value, Mapping) and "." not in name:
            flat |= flattened({f"{name}.{inner}": item for inner, item in value.items()})
        elif value is not None or not str(key).endswith(".init_args"):
            flat[name] = value
    return flat


def setting_name(key: str) -> str:
    return re.sub(r"^(model|data|optimizer)\.(init_args|class_path)\b", r"\1", key)


def nested(config: Config) -> dict[str, Any]:
    """As LightningCLI has it."""
    whole: dict[str, Any] = {}
    for key, value in config.items():
        section, _, name = key.partition(".")
        if section in CLASSES and name not in ("", "dict_kwargs"):
            whole[section] = whole.get(section) or {}
            whole[section].setdefault("init_args", {})[name] = value
        elif name or (section in CLASSES and value is not None):
            whole[section] = (whole.get(section) or {}) | {name or "class_path": value}
        else:
            whole[section] = value
    return whole


class _Dumper(yaml.SafeDumper):
    """It quotes text such as 1e-4, which the parser's YAML would read as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d_]+[eE][-+]?\d+$"), list("-+.0123456789"))
_dump: Callable[[Any], Any] = partial(yaml.dump, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
set_dumper("yaml", _dump)  # the parser reads its own output again


def as_yaml(config: Config) -> str:
    return _dump(nested(config))


def section(config: Config, name: str) -> Config:
    return {key.removeprefix(f"{name}."): value for key, value in config.items() if key.startswith(f"{name}.")}


def read(path: Path) -> Config:
    """With its paths as they hold from the working directory."""
    config = _read_yaml(path)
    for name in ("model", "data", "trainer"):  # as in LightningCLI, a section may be a file of its own
        part = config.get(name)
        if isinstance(part, str) and (path.parent / part).is_file():
            config[name] = _rebased({name: _read_yaml(path.parent / part)}, Path(part).parent, path.parent)[name]
    return flattened(_rebased(config, path.parent))


def read_recipe(name: str) -> Config:
    return flattened(_read_yaml(find_recipe(name)))


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        config = get_loader("yaml")(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise StagelmError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise StagelmError(f"{path} is no config: it should hold keys such as run_dir, model and data.")
    return config


def absolute(config: Config) -> Config:
    return map_paths(config, lambda path: os.path.normpath(_under(Path.cwd(), path)))


def _rebased(config: dict[str, Any], base: Path, within: Path = Path()) -> dict[str, Any]:
    return map_paths(config, lambda path: _under(base, path, within), within / base)


def _under(base: Path, path: str, within: Path = Path()) -> str:
    """If `path` is a glob, the folder's name must not become part of the pattern."""
    is_glob = glob.has_magic(path) and not (within / base / path).exists()
    return str(Path(glob.escape(str(base)) if is_glob else base) / Path(path).expanduser())


def map_paths(value: Any, change: Callable[[str], str], base: Path = Path(), key: str = "") -> Any:
    """Change every path. A value that may also be a name counts as a path only if it exists under `base`."""
    name = key.rpartition(".")[2]
    if key.startswith("trainer") or name in _NO_PATHS:
        return value
    if isinstance(value, dict):
        return {inner: map_paths(item, change, base, str(inner)) for inner, item in value.items()}
    if isinstance(value, list):
        return [map_paths(item, change, base, key) for item in value]
    if not isinstance(value, str) or value.startswith(HUB) or is_url(value):
        return value
    is_a_name = value in KINDS or value in TEMPLATES
    exists = os.path.exists(base / os.path.expanduser(value))  # noqa: PTH110, PTH111 - these take any text
    is_a_path = name in _PATHS_OR_NAMES and not is_a_name and (exists or Path(value).is_absolute())
    return change(value) if name in _PATHS or is_a_path else value


def urls_in(value: Any, key: str) -> Iterator[str]:
    """Those that a setting has in place of paths."""
    name = key.rpartition(".")[2]
    if isinstance(value, dict) and name not in _NO_PATHS:
        yield from (url for inner, item in value.items() for url in urls_in(item, str(inner)))
    elif isinstance(value, list):
        yield from (url for item in value for url in urls_in(item, key))
    elif name in (*_PATHS, *_PATHS_OR_NAMES) and is_url(value):
        yield value
