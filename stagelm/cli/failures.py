"""If one rank fails, all exit with its message, whatever collective operation they are waiting in."""

import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from stagelm import ranks
from stagelm.cli.terminal import explain, is_local_rank_zero
from stagelm.errors import StagelmError

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 4  # Lightning's launcher kills everything up to five seconds after a process has failed


@contextmanager
def shared_failure() -> Iterator[None]:
    if not ranks.is_distributed():
        yield
        return
    watch = _Watch(ranks.on_first(secrets.token_hex))
    watch.start()
    try:
        try:
            yield
        except SystemExit as stop:  # a signal, on which all ranks have agreed; or a second Ctrl-C
            watch.finish(together=isinstance(stop.code, int) and stop.code > 128)
            _exit(stop.code if isinstance(stop.code, int) else 1)
        watch.finish(together=True)
    except BaseException as error:
        watch.report(error)
    dist.destroy_process_group()


class _Watch(threading.Thread):
    """Polls the store through which the ranks met. The first failure written there is the one that counts."""

    def __init__(self, key: str) -> None:
        super().__init__(daemon=True)
        self._key, self._rank, self._world_size = key, dist.get_rank(), dist.get_world_size()
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=60))
        self._done = threading.Event()
        self._exiting = threading.Lock()

    def run(self) -> None:
        try:
            while not self._done.wait(_POLL_SECONDS):
                if self._store.check([self._key]):
                    self._fail(self._store.get(self._key).decode())
        except RuntimeError:
            self._fail("Error: rank 0 has gone. Run the same command to resume.")

    def report(self, error: BaseException) -> NoReturn:
        message = explain(error)
        if not isinstance(error, StagelmError):
            message = f"Rank {self._rank} failed:\n{message}"
        with suppress(RuntimeError):
            message = self._store.compare_set(self._key, "", message).decode()
        self._fail(message)

    def finish(self, together: bool) -> None:
        if together:
            ranks.largest(0)
            self._done.set()
            self.join()
            ranks.largest(0)  # rank 0 holds the store, and must outlast every watch

    def _fail(self, message: str) -> NoReturn:
        with self._exiting:
            if is_local_rank_zero():
                print(message, file=sys.stderr, flush=True)
            with suppress(RuntimeError):
                self._store.add(f"{self._key}/seen", 1)
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while self._store.add(f"{self._key}/seen", 0) < self._world_size and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS / 4)
            if self._rank == 0:
                time.sleep(_POLL_SECONDS)
            _exit(1)


def _exit(code: int) -> NoReturn:
    """At once: an orderly shutdown would wait for collective operations that will never complete."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
