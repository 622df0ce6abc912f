"""Writes that land whole or not at all, and the cache that they make safe to share."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from jsonschema import Draft202012Validator
from platformdirs import user_cache_dir

from stagelm.errors import StagelmError, printable

RECORD = "stagelm.json"  # in a model's folder, says how it was trained


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def partial_path(path: Path) -> Path:
    """Where `path` is built: beside it, because a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.partial")


def publish(source: Path, path: Path) -> None:
    """Rename a file or folder over `path`, durably."""
    retired = path.with_name(f".{path.name}.old")
    remove(retired)
    if path.exists() and (path.is_dir() or source.is_dir()):  # only a file can replace a file in one step
        path.replace(retired)
    source.replace(path)
    _sync(path.parent)
    remove(retired)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder. It becomes `path` once it is whole and on disk."""
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial)
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _sync(written)
        publish(partial, path)
    except OSError as error:
        raise StagelmError(f"Could not write {path}: {error.strerror or error}. Nothing was replaced.") from error
    finally:
        if os.path.lexists(partial):
            remove(partial)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, schema: str | None = None) -> Any:
    """`schema` is a name in `schemas.yaml`."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise StagelmError(f"{path} is damaged: {error}.") from error
    return checked(value, schema, path) if schema else value


def checked(value: Any, schema: str, source: Path) -> Any:
    for error in Draft202012Validator(_schemas()[schema]).iter_errors(value):
        place = "".join(f'"{key}": ' for key in error.absolute_path)
        raise StagelmError(printable(f"{source} is damaged: {place}{printable(error.message, 200)}."))
    return value


@cache
def _schemas() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("schemas.yaml").read_bytes())


def refuse_existing(output: Path, may_be_an_empty_folder: bool = False) -> None:
    if output.exists() and not (may_be_an_empty_folder and output.is_dir() and not any(output.iterdir())):
        raise StagelmError(f"--output {output} exists already. Choose a new path, or remove it.")


def places_near(path: Path, near: Path) -> Iterator[Path]:
    """Where `path` may lie if it was moved together with `near`: its last parts, under each folder above that."""
    for start in range(1, len(path.parts)):
        for above in near.resolve().parents:
            place = above.joinpath(*path.parts[start:])
            if os.path.exists(place) and not place.is_relative_to(near.resolve()):  # noqa: PTH110 - it may be closed to us
                yield place


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def default_cache_dir() -> Path:
    return Path(os.environ.get("STAGELM_CACHE") or user_cache_dir("stagelm", appauthor=False))


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, which `build` fills unless an earlier call left it whole. One process builds; others wait."""
    if not is_cached(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not is_cached(folder):
                with atomic(folder) as partial:
                    partial.mkdir()
                    build(partial)
                    sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
                    (partial / "sizes.json").write_text(json.dumps(sizes))
    return folder


def is_cached(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes.json").read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
