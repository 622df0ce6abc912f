"""Brings a bucket from one moment of the run's folder to a later one, while training goes on."""

import logging
import os
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from stagelm import files
from stagelm.buckets import journal, lease
from stagelm.buckets.index import Index, shared_files, stamp
from stagelm.buckets.store import Store, StoreError
from stagelm.errors import StagelmError

log = logging.getLogger(__name__)

_REPLACED_WHOLE = (".ckpt", ".safetensors", ".distcp")  # and so a second name keeps their content
# An upload takes CPU time from training. Unless it is waited for, the next comes after a pause that fits its size.
_PAUSE_FOR_A_BYTE, _LONGEST_PAUSE = 1 / 2e6, 30


@dataclass(frozen=True)
class _Snapshot:
    stamps: dict[str, str]  # of all files
    folder: Path  # holds those that the bucket lacked


class Uploader:
    """Of the snapshots that wait, only the newest is kept. So a slow store costs neither time nor disk."""

    def __init__(self, store: Store, held: lease.Lease, folder: Path, index: Index, outbox: Path) -> None:
        self._store, self._lease, self._folder, self._index, self._outbox = store, held, folder, index, outbox
        self._changed = threading.Condition()
        self._waiting: _Snapshot | None = None
        self._is_busy = self._is_stopped = self._is_awaited = False
        self._outage: StoreError | None = None
        self._failed_at, self._sent_bytes = 0.0, 0
        self._failure: Exception | None = None
        files.remove(outbox)
        outbox.mkdir()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self) -> None:
        """The folder as it is now."""
        self._lease.raise_if_lost()
        stamps = {name: stamp(self._folder / name) for name in shared_files(self._folder)}
        snapshot = _Snapshot(stamps, Path(tempfile.mkdtemp(dir=self._outbox)))
        for name in (name for name in stamps if stamps[name] != self._index.stamps.get(name)):
            _keep(self._folder / name, snapshot.folder / name)
        with self._changed:
            outdated, self._waiting = self._waiting, snapshot
            self._changed.notify_all()
        if outdated:
            files.remove(outdated.folder)
        if self._failure:
            raise self._failure

    def wait(self, patience: float) -> None:
        """Until all is uploaded, or an attempt fails after that many seconds."""
        deadline = time.monotonic() + patience
        with self._changed:
            self._is_awaited = True
            self._changed.notify_all()
            while (self._waiting or self._is_busy) and not self._failure:
                if self._outage and self._failed_at > deadline:
                    raise StagelmError(
                        f"{self._outage}\nThe run is whole in {self._folder}. To upload it, run the same command "
                        "again on this machine."
                    )
                self._changed.wait(0.2)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _work(self) -> None:
        while not self._failure:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_stopped)
                snapshot, self._waiting, self._is_busy = self._waiting, None, True
            if self._is_stopped or snapshot is None:
                return
            try:
                while not (self._try(snapshot) or self._waiting or self._is_stopped):
                    time.sleep(lease.BEAT_SECONDS / 2)
                files.remove(snapshot.folder)
            except Exception as error:
                self._failure = error
            with self._changed:
                pause, self._sent_bytes = min(self._sent_bytes * _PAUSE_FOR_A_BYTE, _LONGEST_PAUSE), 0
                self._is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_awaited or self._is_stopped, pause)

    def _try(self, snapshot: _Snapshot) -> bool:
        try:
            self._commit(snapshot)
        except StoreError as error:
            if not self._outage:
                log.warning(f"{error} The run goes on in {self._folder}, and is uploaded once that works again")
            self._outage, self._failed_at = error, time.monotonic()
            return False
        if self._outage:
            log.info(f"{self._store.url} is up to date again")
        self._outage = None
        return True

    def _commit(self, snapshot: _Snapshot) -> None:
        store, index, writer = self._store, self._index, self._lease.folder
        if self._outage:  # it may have come in the middle of a journal
            self._lease.confirm()
            journal.carry_out(store, writer)
        changes: journal.Changes = dict.fromkeys(index.stamps.keys() - snapshot.stamps.keys())
        places = {known: name for name, known in index.stamps.items()} if store.holds_objects else {}
        for name, now in snapshot.stamps.items():
            if now != index.stamps.get(name):
                changes[name] = upload = files.digest([name, now])
                if now in places:  # as when the last checkpoint has become the previous one
                    store.copy(places[now], f"{writer}/{upload}")
                else:
                    store.upload(snapshot.folder / name, f"{writer}/{upload}")
                    self._sent_bytes += (snapshot.folder / name).stat().st_size
        if not changes or self._is_stopped:
            return
        self._note(dict.fromkeys(changes))
        self._lease.confirm()
        journal.write(store, writer, changes)
        self._lease.confirm()  # whoever takes over after this will find the journal
        journal.carry_out(store, writer)
        index.stamps = dict(snapshot.stamps)
        self._note({})

    def _note(self, stamps: dict[str, str | None]) -> None:
        if not self._is_stopped:  # the copy may have a new writer by now
            self._index.stamps = self._index.stamps | stamps
            self._index.save(self._folder)


def _keep(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # On Windows, a file that is open under any of its names cannot be replaced.
        (os.link if source.suffix in _REPLACED_WHOLE and os.name != "nt" else shutil.copyfile)(source, path)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, path)
