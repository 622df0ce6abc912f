"""If one rank fails, all exit with its message, whatever collective operation they are waiting in."""

import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import Popen, TimeoutExpired
from typing import Any, NoReturn

import torch.distributed as dist
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from stagelm.cli.terminal import explain, local_rank
from stagelm.errors import StagelmError
from stagelm.jobs.meeting import Link, Meeting
from stagelm.jobs.session import Session
from stagelm.patching import replaced

_PATIENCE_SECONDS = 4  # for word of a failure to have reached every rank
_LOST_CONNECTION = re.compile("gloo|NCCL|Connection (closed|reset)|Broken pipe")
_DONE = "done"


@contextmanager
def shared_failure() -> Iterator[None]:
    """From the moment at which a job's ranks meet."""
    watch = _Watch()
    try:
        with replaced(Session, "supervise", watch.start):
            yield
    except BaseException as error:
        if not watch.links:
            raise
        stop = error.__context__ if isinstance(error, KeyboardInterrupt) else error  # a job turns one into the other
        if not isinstance(stop, SystemExit):
            watch.report(StagelmError("The run was interrupted.") if isinstance(error, KeyboardInterrupt) else error)
        code = stop.code if isinstance(stop.code, int) else int(bool(stop.code))
        if code == 0 or code > 128:  # all ranks have agreed to stop, unlike at a second Ctrl-C
            watch.finish()
        _exit(code)
    if watch.links:
        watch.finish()
    if watch.links and dist.is_initialized():
        dist.destroy_process_group()


def _take_children(launcher: object) -> list[Popen[Any]]:
    """If one of those that it started dies, Lightning kills this process without a word. The watch does better."""
    if not isinstance(launcher, _SubprocessScriptLauncher):
        return []
    observed, launcher.procs = launcher.procs, list(launcher.procs)
    observed.clear()
    return launcher.procs


class _Watch:
    """Each link carries one line each way: that a rank is done, or a failure. Rank 0 passes on the first of those."""

    def __init__(self) -> None:
        self.links: dict[int, Link] = {}
        self._listeners: list[threading.Thread] = []
        self._exiting = threading.Lock()

    def start(self, meeting: Meeting, launcher: object) -> None:
        self._rank, self.links = meeting.rank, meeting.links
        self._children = dict(enumerate(_take_children(launcher), self._rank + 1))
        self._listeners = [threading.Thread(target=self._listen, args=[rank], daemon=True) for rank in self.links]
        for listener in self._listeners:
            listener.start()

    def _listen(self, rank: int) -> None:
        line = self.links[rank].receive()
        if line != _DONE:
            self._fail(*json.loads(line) if line else (self._gone(rank), rank))

    def _gone(self, rank: int) -> str:
        fate = "was killed, or its node no longer answers"
        with suppress(KeyError, TimeoutExpired, ValueError):
            fate = f"was killed by {signal.Signals(-self._children[rank].wait(1)).name}"
        return (
            f"Error: rank {rank} {fate}. Where nobody meant that, the usual cause is a lack of memory; then set "
            "model.activation_checkpointing. Run the same command to resume from the last checkpoint."
        )

    def report(self, error: BaseException) -> NoReturn:
        if isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error)):
            time.sleep(_PATIENCE_SECONDS)  # a listener will know the cause
        message = explain(error)
        message = message if message.startswith("Error:") else f"Rank {self._rank} failed:\n{message}"
        if self._rank:
            self.links[0].send(json.dumps([message, None]))
            time.sleep(_PATIENCE_SECONDS)
        self._fail(message, None)

    def finish(self) -> None:
        """Rank 0 is the last to say so, since it may still fail once the others are done."""
        if self._rank:
            self.links[0].send(_DONE)
        for listener in self._listeners:
            listener.join()
        for link in () if self._rank else self.links.values():
            link.send(_DONE)

    def _fail(self, message: str, gone: int | None) -> NoReturn:
        """A node's first rank speaks for it, or its second if the first is the one that has gone."""
        with self._exiting:
            for link in () if self._rank else self.links.values():
                link.send(json.dumps([message, gone]))
            if local_rank() == (gone == self._rank - local_rank()):
                print(message, file=sys.stderr, flush=True)
            time.sleep(_PATIENCE_SECONDS / 20)  # a launcher kills the others as soon as one has exited
            _exit(1)


def _exit(code: int) -> NoReturn:
    """At once: an orderly shutdown would wait for collective operations that will never complete."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
