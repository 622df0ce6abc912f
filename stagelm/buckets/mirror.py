"""A run or a model in a bucket, and the folder in the cache that stands for it."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from filelock import FileLock, Timeout

from stagelm import files
from stagelm.buckets import journal, lease
from stagelm.buckets.index import Index, is_shared, shared_files, stamp
from stagelm.buckets.store import MissingError, Store, StoreError, cache_folder, inside
from stagelm.buckets.uploader import Uploader
from stagelm.buckets.urls import is_url
from stagelm.errors import StagelmError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_SECONDS, BRIEF_PATIENCE = 3600, 30  # with a store that is down when a run ends
_MARKS = {"run.json", "study.log", "config.json", "adapter_config.json", "tokenizer.json", lease.FOLDER}
_LARGE = ("checkpoints/", "trials/")  # a reader gets these only by asking
_ATTEMPTS = 5  # to read a run that is being written


class Mirror:
    """The bucket is the truth, unless this disk was the last to write to it. Then the folder has all that it has."""

    _opened: ClassVar[dict[Path, "Mirror"]] = {}  # no file says so, since a stranger's folder could hold one

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self.path, self.url = store, path, store.url
        self.left_there: set[str] = set()  # the names at its top that were not downloaded
        self._uploader: Uploader | None = None

    @classmethod
    def of(cls, url: str) -> "Mirror":
        """Nothing is read yet."""
        store, path = Store(url), place_of(url)
        return cls._opened.setdefault(path, cls(store, path))

    @classmethod
    def around(cls, path: Path) -> "Mirror | None":
        return next((mirror for place, mirror in cls._opened.items() if path.is_relative_to(place)), None)

    def _lock(self, purpose: str, timeout: float = -1) -> FileLock:
        return FileLock(self.path.with_name(f".{purpose}.lock"), timeout=timeout)

    def download(self, everything: bool = False) -> Self:
        if not self._uploader:
            with self._lock("download"):
                index, self.left_there = Index.of(self.path), set()
                is_ahead = index.writer and (
                    self._has_a_writer() or lease.was_last(index.writer, lease.writers(self._store))
                )
                if not is_ahead:
                    self._download(index, everything)
        return self

    def _has_a_writer(self) -> bool:
        """In another process on this disk."""
        with suppress(Timeout), self._lock("writer", timeout=0):
            return False
        return True

    def _set_aside(self, index: Index) -> None:
        """What was never uploaded is not thrown away."""
        if any(stamp(self.path / name) != index.stamps.get(name) for name in shared_files(self.path)):
            aside = self.path.replace(self.path.with_name(f"{self.path.name}-{time.time_ns()}"))
            log.warning(
                f"{self.url} has changed or gone since this machine wrote to it. What it had not uploaded is kept in "
                f"{aside}, which is a run too"
            )

    def _download(self, index: Index, everything: bool) -> None:
        names = self._store.names()
        if index.writer:
            self._set_aside(index)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                self._copy(journal.committed(self._store) if names & _MARKS else {}, index, everything)
                break
            except MissingError:
                if attempt == _ATTEMPTS:
                    raise
        is_taken = (name for name in names if names & _MARKS and (everything or f"{name}/" not in _LARGE))
        self.left_there = names - set(is_taken)

    def _copy(self, there: dict[str, tuple[str, str | None]], index: Index, everything: bool) -> None:
        """A file that somebody has put into the folder stays."""
        versions = {name: version for name, (_, version) in there.items() if is_shared(name)}
        here = set(shared_files(self.path))
        current = {
            name
            for name in here & versions.keys()
            if versions[name] and versions[name] == index.versions.get(name)
            if index.stamps.get(name) == stamp(self.path / name)
        }
        for name in here - current:
            if name in index.stamps:
                (self.path / name).unlink()
                for folder in Path(name).parents[:-1]:
                    with suppress(OSError):  # it holds more
                        (self.path / folder).rmdir()
        stamps = {name: index.stamps[name] if name in current else None for name in versions}
        index.writer, index.versions, index.stamps = None, versions, stamps
        index.save(self.path)
        for name in sorted(versions.keys() - current):
            if everything or not name.startswith(_LARGE):
                self._store.download(there[name][0], inside(self.path, name))
                stamps[name] = stamp(self.path / name)
        index.save(self.path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For one process anywhere. It begins with all of the run, and ends once all is uploaded."""
        if self._uploader:
            yield
            return
        with ExitStack() as undo:
            with self._lock("download"):
                try:
                    undo.enter_context(self._lock("writer", timeout=0))
                except Timeout:
                    raise lease.refusal(self.url) from None
                index = Index.of(self.path)
                held = lease.Lease(self._store, index.writer)
                undo.callback(held.abandon)
                self._take_over(held, index)
            self._uploader = Uploader(self._store, held, self.path, index, self.path.with_name(".outbox"))
            undo.callback(setattr, self, "_uploader", None)
            undo.callback(self._uploader.stop)
            try:
                yield
            except BaseException as error:
                try:
                    if not _is_an_interrupt(error):
                        self._hand_back(held, index, BRIEF_PATIENCE)
                except StagelmError as second:
                    if str(second) != str(error):
                        log.warning(str(second))
                raise
            self._hand_back(held, index, PATIENCE_SECONDS)

    def _take_over(self, held: lease.Lease, index: Index) -> None:
        for writer in held.earlier:
            journal.carry_out(self._store, writer)
        if not held.follows_own:
            self._download(index, everything=True)
        index.writer, self.left_there = held.folder, set()
        index.save(self.path)
        for writer in held.earlier:
            self._store.remove_folder(writer)

    def _hand_back(self, held: lease.Lease, index: Index, patience: float) -> None:
        self.upload(patience)
        with suppress(StoreError):  # all is there, and the next writer clears up
            index.writer, index.versions = None, self._store.walk()
            for name in index.versions:
                if name.startswith(f"{held.folder}/") and not name.endswith("/beat"):
                    self._store.remove(name)
            index.save(self.path)
        held.release()

    def upload(self, patience: float | None = None) -> None:
        """The folder as it is now, if this process is its writer. Only with a `patience` is that waited for."""
        if self._uploader:
            self._uploader.submit()
            if patience:
                self._uploader.wait(patience)


def _is_an_interrupt(error: BaseException) -> bool:
    """Within a fit, Lightning turns it into an exit."""
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code == 1)


def place_of(url: str) -> Path:
    url = url.rstrip("/")
    return cache_folder() / files.digest(["run", url]) / re.sub(r"^\.|[^\w.-]", "_", url.rpartition("/")[2])


def local(model: T) -> T | Path:
    """For a URL that the user has named, a fresh copy of its run or model. Anything else stays as it is."""
    return Mirror.of(str(model)).download().path if is_url(model) else model


def shown(path: str | os.PathLike[str]) -> str:
    """As the user knows it: by its URL, if it lies in such a copy."""
    mirror = Mirror.around(Path(path))
    if mirror:
        return "/".join([mirror.url, *Path(path).relative_to(mirror.path).parts])
    return os.fspath(path).replace(os.sep, "/")  # a backslash would need quotes, which Windows' shells differ on
