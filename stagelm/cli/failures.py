"""If one rank fails, all exit with its message, whatever collective operation they are waiting in."""

import json
import os
import re
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from subprocess import Popen
from typing import Any, NoReturn

import torch.distributed as dist
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from stagelm import ranks
from stagelm.cli.terminal import explain, local_rank

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 4  # for the other ranks to have seen a failure
_SILENT_SECONDS = 2  # after which a rank, to which the connection was lost, counts as gone
_LOST_CONNECTION = re.compile("gloo|NCCL|Connection (closed|reset)|Broken pipe")


@contextmanager
def shared_failure(launcher: object) -> Iterator[None]:
    if not ranks.is_distributed():
        yield
        return
    watch = _Watch(ranks.on_first(secrets.token_hex), _take_children(launcher))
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


def _take_children(launcher: object) -> list[Popen[Any]]:
    """If one of those that it started dies, Lightning kills this process without a word. The watch does better."""
    if not isinstance(launcher, _SubprocessScriptLauncher):
        return []
    observed, launcher.procs = launcher.procs, list(launcher.procs)
    observed.clear()
    return launcher.procs


class _Watch(threading.Thread):
    """Polls the store through which the ranks met. The first failure written there is the one that counts."""

    def __init__(self, key: str, children: list[Popen[Any]]) -> None:
        super().__init__(daemon=True)
        self._key, self._rank, self._world_size = key, dist.get_rank(), dist.get_world_size()
        self._children = dict(enumerate(children, self._rank + 1))
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=60))
        self._done = threading.Event()
        self._exiting = threading.Lock()

    def run(self) -> None:
        try:
            while not self._done.wait(_POLL_SECONDS):
                self._store.add(f"{self._key}/beats/{self._rank}", 1)
                if self._store.check([self._key]):
                    self._fail(*json.loads(self._store.get(self._key)))
                for rank, child in self._children.items():
                    if (child.poll() or 0) < 0:
                        self._announce(_gone(rank, f"was killed by {signal.Signals(-child.returncode).name}"), rank)
        except RuntimeError:  # rank 0 held the store
            self._fail(_gone(0), 0)

    def report(self, error: BaseException) -> NoReturn:
        if isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error)):
            for rank in self._silent_ranks():
                self._announce(_gone(rank), rank)
        message = explain(error)
        self._announce(message if message.startswith("Error:") else f"Rank {self._rank} failed:\n{message}")

    def _silent_ranks(self) -> list[int]:
        def beats() -> list[int]:
            return [self._store.add(f"{self._key}/beats/{rank}", 0) for rank in range(self._world_size)]

        try:
            before = beats()
            time.sleep(_SILENT_SECONDS)
            return [rank for rank, count in enumerate(beats()) if count == before[rank] and rank != self._rank]
        except RuntimeError:
            return [0]

    def _announce(self, message: str, gone: int | None = None) -> NoReturn:
        with suppress(RuntimeError):
            message, gone = json.loads(self._store.compare_set(self._key, "", json.dumps([message, gone])))
        self._fail(message, gone)

    def finish(self, together: bool) -> None:
        if together:
            ranks.largest(0)
            self._done.set()
            self.join()
            ranks.largest(0)  # rank 0 holds the store, and must outlast every watch

    def _fail(self, message: str, gone: int | None) -> NoReturn:
        """A node's first rank speaks for it, or its second if the first is the one that has gone."""
        with self._exiting:
            if local_rank() == (gone == self._rank - local_rank()):
                print(message, file=sys.stderr, flush=True)
            with suppress(RuntimeError):
                self._store.add(f"{self._key}/seen", 1)
                deadline, alive = time.monotonic() + _PATIENCE_SECONDS, self._world_size - (gone is not None)
                while self._store.add(f"{self._key}/seen", 0) < alive and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS / 4)
            if self._rank == 0:
                time.sleep(_POLL_SECONDS)
            _exit(1)


def _gone(rank: int, fate: str = "was killed, or has lost its connection") -> str:
    return (
        f"Error: rank {rank} {fate}. Where nobody meant that, the usual cause is a lack of memory; then set "
        "model.activation_checkpointing. Run the same command to resume from the last checkpoint."
    )


def _exit(code: int) -> NoReturn:
    """At once: an orderly shutdown would wait for collective operations that will never complete."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
