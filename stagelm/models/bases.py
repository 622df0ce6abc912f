"""A whole model as files: whether it is the one that a result was trained on, and where it lies now."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from stagelm import files, migrations
from stagelm.errors import StagelmError, printable
from stagelm.load_errors import explained
from stagelm.models import folders
from stagelm.models.fingerprints import Fingerprint, described

log = logging.getLogger(__name__)

_CONFIGS = ("config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
_POINT_AT_IT = "--base PATH (for fit and test: --model.base PATH; in Python: base=PATH)"


class MissingBaseError(StagelmError):
    pass


class OtherBaseError(StagelmError):
    def __init__(self, result: object, name: str, differences: Sequence[str] = ("weights",)) -> None:
        super().__init__(
            printable(f"{result} was trained on {described(differences)} than its base {name} has now, ")
            + f"and would answer wrongly. If you still have the earlier base, point at it with {_POINT_AT_IT}. "
            "If not, train again on the new one, in another run_dir."
            + ("" if is_local(name) else " If the download is damaged, take it out of the hub's cache.")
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

    def folder(self) -> Path:
        """From the hub, it holds what has been downloaded so far."""
        with explained("model", self.name):
            return self.file("config.json").parent

    def commit(self) -> str:
        """The one that a revision on the hub stands for now. The download cache names its folders so."""
        return self.folder().name

    def remote_code(self) -> list[str]:
        """The classes that Transformers would take from the model's Python files, or from another repository's."""
        with explained("model", self.name):
            return sorted({name for config in _CONFIGS for name in _code_named_in(self.read_json(config))})

    def weight_files(self) -> list[Path]:
        with explained("model", self.name):
            with suppress(OSError):  # where both are there, Transformers too takes this one
                return [self.file(SAFE_WEIGHTS_NAME)]
            index = self.read_json(SAFE_WEIGHTS_INDEX_NAME)
            names = sorted(set(index["weight_map"].values())) if index else [SAFE_WEIGHTS_NAME]
            return [self.file(name) for name in names]

    def fingerprint(self) -> Fingerprint | None:
        """None if its weights cannot be read, as when a backbone adapter keeps them in some other way."""
        with suppress(StagelmError):
            return Fingerprint(self.weight_files(), self.folder(), (self.name, self.revision), self.folder())
        return None


def _code_named_in(value: Any, is_code: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _code_named_in(item, is_code or key == "auto_map" or "attn_implementation" in key)
    elif isinstance(value, list):
        yield from (name for item in value for name in _code_named_in(item, is_code))
    elif is_code and isinstance(value, str) and ("." in value or "/" in value):
        yield value


def is_local(name: str) -> bool:
    """An export names a local base as ./NAME, which says that it is not on the hub, but not where it lies."""
    return Path(name).is_absolute() or name.startswith(".") or Path(name).exists()


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Around `explained`. The hub's cache lies in the home folder too, and has a setting of its own."""
    try:
        yield
    except StagelmError as error:
        cause = error.__cause__
        while cause and not getattr(cause, "errno", None):
            cause = cause.__cause__
        if is_local(name) or not (isinstance(cause, OSError) and cause.filename):
            raise
        raise StagelmError(
            printable(f"{name} cannot be downloaded to {constants.HF_HUB_CACHE}: {cause.strerror}. ")
            + "Set the environment variable HF_HOME to a folder that you can write to."
        ) from error


def find(stored: Base, expected: str | None, result: Path, given: Base | None) -> Base:
    """The base of `result`: the one `given`, or as `stored`, or where it has moved along with the result."""
    if given and (given.name != stored.name or is_local(stored.name)):
        if expected and not given.fingerprint():
            given.weight_files()  # which says why it is no model at all
        return _checked(given, expected, result)
    if not is_local(stored.name):
        return _checked(stored, expected, result)
    is_there = Path(stored.name, "config.json").is_file()
    if is_there and (not expected or stored.fingerprint() == expected):
        return Base(str(Path(stored.name).absolute()))
    places = [
        place
        for place in _places(Path(stored.name), result)
        if os.path.isfile(place / "config.json") and not folders.has_lora(place)  # noqa: PTH113 - it may be closed to us
    ]
    for place in places:
        if _is_same(place, expected, result, stored):
            log.info(printable(f"The base of {result} has moved to {place}"))
            return Base(str(place))
    if is_there or (places and expected):
        nearest = stored if is_there else Base(str(places[0]))
        nearest.weight_files()
        return _checked(nearest, expected, result)
    if not expected and Path(stored.name).is_dir():
        return stored
    raise MissingBaseError(
        printable(f"The base of {result}, {stored.name}, is no longer there. ") + f"Point at it with {_POINT_AT_IT}."
    )


def _checked(base: Base, expected: str | None, result: Path) -> Base:
    fingerprint = base.fingerprint() if expected else None
    differences = fingerprint.differences(expected) if fingerprint and expected else []
    if differences:
        raise OtherBaseError(result, base.name, differences)
    return base


def _places(path: Path, result: Path) -> Iterator[Path]:
    if path.is_absolute():
        yield from files.places_near(path, result)
        return
    above = [*result.resolve().parents[:2], Path.cwd()]
    for folder in (*above, *(folder / "runs" for folder in above)):
        yield from (folder / path, folder / path / "model")


def _is_same(place: Path, expected: str | None, result: Path, stored: Base) -> bool:
    if expected:
        return Base(str(place)).fingerprint() == expected
    return not Path(stored.name).is_absolute() or migrations.is_checksum_of(migrations.base_checksum(result), place)
