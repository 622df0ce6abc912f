"""The few things that are asked of a store. Unlike fsspec's `exists` and `find`, none takes an outage for absence."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

from stagelm import files
from stagelm.buckets import urls
from stagelm.errors import StagelmError, printable

Versions = dict[str, str | None]  # by name. A file's version changes with its content; None if the store does not tell

_VERSION_KEYS = ("ETag", "etag", "generation", "xet_hash", "mtime", "last_modified", "modify", "created")


class StoreError(StagelmError):
    """The store is down, or refuses."""


class MissingError(StoreError):
    """The store has said that there is no such file."""


class Store:
    """The place that a URL names. Names are relative to it, and have forward slashes."""

    def __init__(self, url: str) -> None:
        urls.check(url)
        self.url = url.rstrip("/")
        with self._explained():
            self._fs, root = url_to_fs(url)
        self.root: str = root.rstrip("/")
        self._fs.dircache.use_listings_cache = False
        self.holds_objects: bool = self._fs.async_impl  # then it copies by itself, and has no folders to make

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise MissingError(printable(f"{self.url}: not found ({error}).", 500)) from error
        except Exception as error:  # each store's library has errors of its own
            cause = printable(str(error).strip().rstrip(".") or type(error).__name__, 300)
            remedy = "" if isinstance(error, ImportError) else " Check the URL, the connection and your credentials."
            raise StoreError(f"{printable(self.url, 300)} cannot be used: {cause}.{remedy}") from error

    def _key(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _place_for(self, name: str) -> str:
        if not self.holds_objects:
            self._fs.makedirs(posixpath.dirname(self._key(name)), exist_ok=True)
        return self._key(name)

    def _entries(self, folder: str) -> dict[str, dict[str, Any]]:
        entries, prefix = [], f"{self._key(folder).lstrip('/')}/"
        with suppress(MissingError), self._explained():
            entries = self._fs.ls(self._key(folder), detail=True)
        named = ((entry["name"].strip("/"), entry) for entry in entries)
        return {name.removeprefix(prefix): entry for name, entry in named if name.startswith(prefix)}

    def names(self, folder: str = "") -> set[str]:
        """Of the files and folders directly in it."""
        return set(self._entries(folder))

    def walk(self, folder: str = "", depth: float = math.inf) -> Versions:
        found: Versions = {}
        for name, entry in self._entries(folder).items():
            if entry["type"] != "directory":
                found[posixpath.join(folder, name)] = _version(entry)
            elif depth > 1:
                found |= self.walk(posixpath.join(folder, name), depth - 1)
        return found

    def as_a_file(self) -> Versions:
        """Empty unless the URL itself names one."""
        with suppress(MissingError), self._explained():
            entry = self._fs.info(self.root)
            return {} if entry["type"] == "directory" else {"": _version(entry)}
        return {}

    def read(self, name: str) -> bytes | None:
        with suppress(MissingError), self._explained():
            return self._fs.cat_file(self._key(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explained():
            self._fs.pipe_file(self._place_for(name), content)

    def download(self, name: str, path: Path) -> None:
        with files.atomic(path) as partial, self._explained():
            self._fs.get_file(self._key(name), str(partial))

    def upload(self, path: Path, name: str) -> None:
        with self._explained():
            self._fs.put_file(str(path), self._place_for(name))

    def copy(self, source: str, name: str) -> None:
        with self._explained():
            self._fs.cp_file(self._key(source), self._key(name))

    def move(self, source: str, name: str) -> None:
        if self.holds_objects:
            self.copy(source, name)
            self.remove(source)
            return
        with self._explained():
            self._fs.mv(self._key(source), self._place_for(name))

    def remove(self, name: str) -> None:
        with suppress(MissingError), self._explained():
            self._fs.rm_file(self._key(name))

    def remove_folder(self, folder: str) -> None:
        with suppress(MissingError), self._explained():
            self._fs.rm(self._key(folder), recursive=True)


def _version(entry: dict[str, Any]) -> str | None:
    return next((f"{entry[key]} {entry.get('size')}" for key in _VERSION_KEYS if entry.get(key)), None)


def inside(folder: Path, name: str) -> Path:
    """A key in a bucket may be any text."""
    path = folder / name
    if ".." in path.parts[len(folder.parts) :] or not path.is_relative_to(folder):
        raise StagelmError(f"The store has a file named {printable(name, 200)}, which leads out of its folder.")
    return path


def cache_folder() -> Path:
    return files.make_private(files.default_cache_dir() / "buckets").resolve()
