"""A whole model as files: whether it is the one that a result was trained on, and where it lies now."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from stagelm import files, migrations
from stagelm.errors import StagelmError, printable
from stagelm.load_errors import explained
from stagelm.models import folders

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
_POINT_AT_IT = "--base PATH (for fit and test: --model.base PATH; in Python: base=PATH)"


class MissingBaseError(StagelmError):
    pass


class OtherBaseError(StagelmError):
    def __init__(self, result: object, name: str) -> None:
        super().__init__(
            printable(f"{result} was trained on other weights than its base {name} has now, ")
            + f"and would answer wrongly. If you still have the earlier base, point at it with {_POINT_AT_IT}. "
            "If not, train again on the new one, in another run_dir."
        )


@dataclass(frozen=True)
class Base:
    """A whole model: a folder, or a name on the hub."""

    name: str
    revision: str | None = None

    def file(self, name: str) -> Path:
        """From the hub, it is downloaded first."""
        return Path(str(cached_file(self.name, name, revision=self.revision)))

    def read_json(self, name: str) -> Any:
        """Empty if the model has no such file."""
        file = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return files.read_json(Path(file)) if file else {}

    def commit(self) -> str:
        """The one that a revision on the hub stands for now. The download cache names its folders so."""
        with explained("model", self.name):
            return self.file("config.json").parent.name

    def remote_code(self) -> list[str]:
        """The classes that Transformers would take from the model's Python files, or from another repository's."""
        with explained("model", self.name):
            return sorted({name for config in _CONFIGS for name in _code_named_in(self.read_json(config))})

    def weight_files(self) -> list[Path]:
        with explained("model", self.name):
            index = self.read_json(SAFE_WEIGHTS_INDEX_NAME)
            names = sorted(set(index["weight_map"].values())) if index else [SAFE_WEIGHTS_NAME]
            return [self.file(name) for name in names]

    def fingerprint(self) -> str | None:
        """None if its weights cannot be read, as when a backbone adapter keeps them in some other way."""
        with suppress(StagelmError):
            return fingerprint(self.weight_files())
        return None


def _code_named_in(value: Any, is_code: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _code_named_in(item, is_code or key == "auto_map" or "attn_implementation" in key)
    elif isinstance(value, list):
        yield from (name for item in value for name in _code_named_in(item, is_code))
    elif is_code and isinstance(value, str) and ("." in value or "/" in value):
        yield value


def find(stored: Base, expected: str | None, result: Path, given: Base | None) -> Base:
    """The base of `result`: the one `given`, or as `stored`, or where it has moved along with the result."""
    is_on_the_hub = not (Path(stored.name).is_absolute() or Path(stored.name).exists())
    if given and (given.name != stored.name or not is_on_the_hub):
        if expected and given.fingerprint() != expected:
            given.weight_files()  # which says why, if it is no model at all
            raise OtherBaseError(result, given.name)
        return given
    is_there = Path(stored.name, "config.json").is_file()
    if is_on_the_hub or (is_there and (not expected or stored.fingerprint() == expected)):
        return stored
    places = [
        place
        for place in files.places_near(Path(stored.name), result)
        if (place / "config.json").is_file() and not folders.has_lora(place)
    ]
    for place in places:
        if _is_same(place, expected, result):
            log.info(printable(f"The base of {result} has moved to {place}"))
            return Base(str(place))
    if is_there or (places and expected):
        raise OtherBaseError(result, stored.name if is_there else str(places[0]))
    if not expected and Path(stored.name).is_dir():
        return stored
    raise MissingBaseError(
        printable(f"The base of {result}, {stored.name}, is no longer there. ") + f"Point at it with {_POINT_AT_IT}."
    )


def _is_same(place: Path, expected: str | None, result: Path) -> bool:
    if expected:
        return Base(str(place)).fingerprint() == expected
    return migrations.base_checksum(result) == by_content(place)


def by_content(folder: Path, pattern: str = "*.safetensors") -> str:
    """How a run's settings name a model or a tokenizer."""
    stored = sorted(file for file in folder.iterdir() if file.match(pattern))
    return f"SHA-256 {files.digest([files.sha256(file) for file in stored])[:12]}"


def fingerprint(paths: Sequence[Path], *more: str) -> str:
    """Tells models apart by a few rows of each stored weight, however those are named and split into files."""
    return files.digest(sorted([*more, *(digest for path in paths for digest in _digests(path))]))


def _digests(path: Path) -> Iterator[str]:
    """At bf16's precision, so that a copy in a wider type is the same model."""
    with explained("weights", path), safe_open(path, "pt") as stored:
        for name in stored.keys():  # noqa: SIM118
            weight: Any = stored.get_slice(name)
            shape = weight.get_shape()
            if shape and all(shape):
                rows = [weight[:]] if len(shape) == 1 else [weight[i : i + 1] for i in (0, shape[0] // 2, shape[0] - 1)]
                yield hashlib.sha256(torch.cat(rows).bfloat16().view(torch.int16).numpy().tobytes()).hexdigest()
