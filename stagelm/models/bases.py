"""Whether a model is the one that a result was trained on, and where that lies now."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from stagelm import files, migrations
from stagelm.errors import StagelmError, printable
from stagelm.load_errors import explained
from stagelm.models import folders, loading

log = logging.getLogger(__name__)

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

    def weight_files(self) -> list[Path]:
        return loading.weight_files(self.name, self.revision)

    def fingerprint(self) -> str | None:
        """None if its weights cannot be read, as when a backbone adapter keeps them in a way of its own."""
        with suppress(StagelmError):
            return fingerprint(self.weight_files())
        return None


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
