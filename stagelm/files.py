"""Writes that land whole or not at all, and the cache that they make safe to share."""

import hashlib
import json
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import xxhash
import yaml
from filelock import FileLock
from jsonschema import Draft202012Validator
from platformdirs import user_cache_dir

from stagelm.errors import StagelmError, printable

RECORD = "stagelm.json"  # in a model's folder, says how it was trained

T = TypeVar("T")

_CHECKSUMS = "checksums.json"  # in a folder that is sealed
_WORTH_REMEMBERING = 1 << 20  # bytes
_WINDOW = 1 << 26  # of a file, in memory at a time
_SETTLED_SECONDS = 2  # within one tick of a file system's clock, a second change would not show in a file's times
_CACHED_KINDS = ["tokens", "tokenizers", "features", "reference", "media", "accepted-code", "remembered", "answers"]
_CACHED_KINDS += ["buckets", "received", "timings"]  # 0.1 wrote the last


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


def output_path(output: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(output):
        raise StagelmError("--output cannot be a URL. Write to this machine, and upload it with the store's own tool.")
    return Path(output).expanduser()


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


def fast_hash(data: Any) -> str:
    """Of a buffer. It shows damage at the speed of memory, but would not stop a forger."""
    hashed = xxhash.xxh3_128()
    hashed.update(data)  # which lets other threads run
    return hashed.hexdigest()


def checksum(path: Path) -> str:
    def read() -> str:
        hashed, size = xxhash.xxh3_128(), path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, _WINDOW):
                length = min(_WINDOW, size - start)
                with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as mapped:
                    hashed.update(mapped)
        return f"xxh3:{hashed.hexdigest()}"

    return until_changed(path, "checksum", read)


def seal(folder: Path) -> None:
    write_json(folder / _CHECKSUMS, _checksums(folder))


def is_sealed(folder: Path) -> bool:
    return (folder / _CHECKSUMS).exists()


def is_cached(folder: Path) -> bool:
    """Whether it is there, and as it was sealed."""
    try:
        return read_json(folder / _CHECKSUMS) == _checksums(folder)
    except (OSError, StagelmError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    held = (file for file in folder.rglob("*") if file.is_file() and file != folder / _CHECKSUMS)
    return {file.relative_to(folder).as_posix(): checksum(file) for file in held}


# The cache, which holds CACHE/KIND/KEY


def default_cache_dir() -> Path:
    return Path(os.environ.get("STAGELM_CACHE") or user_cache_dir("stagelm", appauthor=False))


def make_private(kind: Path) -> Path:
    """Make a cache's folder for one kind of entry. Tokens spell out the data, so the cache is closed to other users.

    The cache's own folder stays as it is if it holds anything else, as one that a user names may.
    """
    root = kind.parent
    with _writing_to_cache(root):
        root.mkdir(0o700, parents=True, exist_ok=True)
        kind.mkdir(0o700, exist_ok=True)
    with suppress(OSError):  # it is another user's
        ours = {kind, *(root / name for name in _CACHED_KINDS if any((root / name).glob("[0-9a-f]" * 32)))}
        is_all_ours = all(path in ours or path.name in _CACHED_KINDS for path in root.iterdir())
        for folder in ours | {root} if is_all_ours else ours:
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
    return kind


@contextmanager
def _writing_to_cache(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StagelmError(
            f"The cache in {root} cannot be written: {error.strerror}. Set the environment variable STAGELM_CACHE, "
            "or for one run --data.cache_dir, to a folder that you can write to."
        ) from error


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, which `build` fills unless an earlier call left it intact. One process builds; others wait."""
    make_private(folder.parent)
    if is_cached(folder):
        return folder
    with ExitStack() as stack:
        with _writing_to_cache(folder.parent.parent):
            stack.enter_context(FileLock(folder.with_name(f".{folder.name}.lock"), mode=0o600))
        if not is_cached(folder):
            with atomic(folder) as partial:
                with _writing_to_cache(folder.parent.parent):
                    partial.mkdir(0o700)
                build(partial)
                seal(partial)
                for file in filter(Path.is_file, partial.rglob("*")):
                    file.chmod(0o600)
    return folder


def remembered(key: Any, compute: Callable[[], T]) -> T:
    """A small JSON value that `key` decides. Where the user's cache cannot be written, it is computed each time."""
    note = default_cache_dir() / "remembered" / digest(key)
    with suppress(OSError, ValueError, TypeError):
        value, proof = json.loads(note.read_bytes())
        if proof == digest([key, value]):
            return value
    value = compute()
    with suppress(OSError, StagelmError):
        make_private(note.parent)
        note.touch(0o600)
        note.write_text(json.dumps([value, digest([key, value])]))
    return value


def until_changed(path: Path, what: str, compute: Callable[[], T]) -> T:
    """What follows from a large file's content is remembered by its inode, its size and its times."""
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING or time.time() - max(stat.st_ctime, stat.st_mtime) < _SETTLED_SECONDS:
        return compute()
    return remembered([what, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns], compute)
