"""The parts of a config: recipes, files, mappings and flags. They are checked before PyTorch is imported."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stagelm.buckets.urls import is_url
from stagelm.configs import find_recipe
from stagelm.errors import StagelmError

_USUAL_CLASSES = {"model.help": "TinyLM", "data.help": "SupervisedData"}  # alone, these would describe the base classes


class Flag(NamedTuple):
    """As it was typed. The parser reads its text by the setting's type, and `name+` appends to a list."""

    name: str
    text: str | None


Part = str | os.PathLike[str] | Mapping[str, Any] | Flag
Parts = Part | list[Any] | None


def as_list(parts: Parts) -> list[Any]:
    return list(parts) if isinstance(parts, list | tuple) else [parts]


def parts_of(argv: list[str], command: str) -> Iterator[Any]:
    """Configs and flags, in the order in which they were given."""
    words = ["--run_dir", *argv] if command in ("test", "validate") and argv and argv[0][:1] != "-" else list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise StagelmError(
                f"{word} belongs to no flag. Write each setting as --NAME VALUE, and a list as '[a, b]'."
            )
        name, has_text, text = {"-c": "--config", "-h": "--help"}.get(word, word).lstrip("-").partition("=")
        if not has_text:
            is_alone = name in ("help", "print_config") or not words or words[0].startswith("--")
            text = _USUAL_CLASSES.get(name) if is_alone else words.pop(0)  # type: ignore[assignment]
        if name != "config" or not text:
            yield Flag(name, text)
        elif text.lstrip().startswith("{"):
            yield _mapping(text)
        else:
            is_one_of_several = "RANK" in os.environ or "SLURM_PROCID" in os.environ  # which must meet before one fails
            if not (Path(text).expanduser().exists() or is_url(text) or is_one_of_several):
                find_recipe(text)
            yield text


def _mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise StagelmError(f"--config is not valid YAML: {error}") from error
