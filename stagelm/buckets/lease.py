"""One writer at a time, where there are no locks and no common clock.

Each writer has a folder, numbered after the last one's, and keeps changing a file in it. A newcomer watches that file,
and takes over only if it stands still. The highest number holds, so a writer that was only cut off learns of it.
"""

import logging
import random
import re
import secrets
import threading
import time
from contextlib import suppress

from stagelm.buckets.store import Store, StoreError
from stagelm.errors import StagelmError

log = logging.getLogger(__name__)

FOLDER = ".writers"
BEAT_SECONDS, SILENT_BEATS = 4.0, 4

_NAME = re.compile(r"\d{9}-\w+")
_RELEASED = b"released"


def writers(store: Store) -> list[str]:
    """Their folders, the newest last."""
    return [f"{FOLDER}/{name}" for name in sorted(store.names(FOLDER)) if _NAME.fullmatch(name)]


def _number(folder: str) -> int:
    return int(folder.removeprefix(f"{FOLDER}/").partition("-")[0])


def was_last(writer: str | None, found: list[str]) -> bool:
    """Whether nobody has come after it, but for the same disk again."""
    return bool(writer and found and _token(found[-1]) == _token(writer))


def _token(folder: str) -> str:
    return folder.partition("-")[2]


def refusal(run: str) -> StagelmError:
    return StagelmError(f"Another process is training in {run}. Stop it, or set another run_dir.")


class Lease:
    def __init__(self, store: Store, own: str | None) -> None:
        """`own` is this disk's earlier lease. If that was the last, its process is known to be dead."""
        self._store, self._ended, self._is_lost = store, threading.Event(), False
        while True:
            self.earlier = writers(store)
            self.follows_own = was_last(own, self.earlier)
            if self.earlier and not self.follows_own:
                self._wait_for_silence(self.earlier[-1])
            number = _number(self.earlier[-1]) + 1 if self.earlier else 1
            token = _token(self.earlier[-1]) if self.follows_own else secrets.token_hex(8)
            self.folder = f"{FOLDER}/{number:09}-{token}"
            self._beat()
            if all(_number(other) < number for other in writers(store) if other != self.folder):
                break
            store.remove_folder(self.folder)  # two have come at once
            time.sleep(random.SystemRandom().uniform(0, BEAT_SECONDS))
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._heart.start()

    def _wait_for_silence(self, writer: str) -> None:
        first, seconds = self._store.read(f"{writer}/beat"), BEAT_SECONDS * SILENT_BEATS
        if first in (None, _RELEASED):
            return
        log.info(f"Watching {self._store.url} for {seconds:.0f} seconds, in case its last writer is still at work")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 8)
            beat = self._store.read(f"{writer}/beat")
            if beat == _RELEASED:
                return
            if beat != first:
                raise refusal(self._store.url)

    def _beat(self) -> None:
        self._store.write(f"{self.folder}/beat", secrets.token_hex(8).encode())

    def _keep_beating(self) -> None:
        while not (self._ended.wait(BEAT_SECONDS) or self._is_lost):
            with suppress(StagelmError):
                self.renew()

    def renew(self) -> None:
        self.confirm()
        self._beat()

    def confirm(self) -> None:
        """Raises unless the store says that this is still the writer."""
        found = writers(self._store)
        self._is_lost |= self.folder not in found or _number(found[-1]) > _number(self.folder)
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self._is_lost:
            raise StagelmError(
                f"Another process has taken over {self._store.url}, or it was removed. This one uploads nothing more."
            )

    def abandon(self) -> None:
        self._ended.set()

    def release(self) -> None:
        """The folder stays, so that the numbers go on rising."""
        self.abandon()
        self._heart.join()
        with suppress(StoreError):  # then the next writer has to watch
            self._store.write(f"{self.folder}/beat", _RELEASED)
