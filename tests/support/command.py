"""Run the real command: in the test's own process, or in real ones where the process is what is tested.

Those fork from a server that has done the imports, which take seconds.
"""

import logging
import math
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock

from stagelm import progress
from stagelm.cli import main
from stagelm.simd import launch

progress.LINE_SECONDS = math.inf  # or what a command prints would depend on how busy the machine is
os.fsync = lambda descriptor: None  # only a power cut could tell

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["support.warm"])
_TESTS = str(Path(__file__).parents[1])
_LOGGERS = ["stagelm", "lightning", "lightning.pytorch", "lightning.fabric", "transformers"]


@cache
def _compiled_once(function, kinds, compiled=launch._compiled):
    """With a cold cache, one process compiles a kernel while the others leave it the CPU."""
    with FileLock(Path(tempfile.gettempdir(), f"stagelm-tests-{os.getuid()}-{function.__name__}.lock")):
        return compiled(function, kinds)


launch._compiled = _compiled_once


@dataclass
class Outcome:
    codes: list[int]
    outs: list[str]
    errs: list[str]

    @property
    def code(self):
        return self.codes[0]

    @property
    def out(self):
        return self.outs[0]

    @property
    def err(self):
        return self.errs[0]

    def ok(self):
        assert self.codes == [0] * len(self.codes), self.errs
        return self

    def refused(self, *words):
        """A user's mistake: one message that has these words, a non-zero exit, and no traceback."""
        assert all(code > 0 for code in self.codes), (self.codes, self.errs)
        assert "Traceback" not in self.err and self.err.count("Error:") == 1, self.err
        for word in words:
            assert word in self.err, self.err
        return self


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _forked(target, argv, cwd, env, streams):
    os.chdir(cwd)
    os.environ.update(env)
    for descriptor, suffix in enumerate(("in", "out", "err")):
        os.dup2(os.open(f"{streams}.{suffix}", os.O_RDWR | os.O_CREAT), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    target(argv)


def run_script(argv):
    """A target for `Started`."""
    exec(argv[0], {})


class Started:
    def __init__(self, *argv, cwd, ranks=1, stdin="", target=main, env=None):
        """Several ranks are started as a launcher would start them. In `env`, {rank} stands for each one's."""
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [f"{self._folder.name}/{rank}" for rank in range(ranks)]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        self.processes = []
        for rank, streams in enumerate(self._streams):
            Path(f"{streams}.in").write_text(stdin)
            variables = meeting | {"LOCAL_RANK": str(rank)} if ranks > 1 else {}
            variables |= {name: value.replace("{rank}", str(rank)) for name, value in (env or {}).items()}
            process = _CONTEXT.Process(target=_forked, args=(target, list(map(str, argv)), cwd, variables, streams))
            with mock.patch.dict(os.environ, PYTHONPATH=_TESTS):  # for the server, which the first start brings up
                process.start()
            self.processes.append(process)

    def wait(self, seconds=150):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        outs, errs = ([Path(f"{s}.{suffix}").read_text() for s in self._streams] for suffix in ("out", "err"))
        assert not hung, errs
        return Outcome([process.exitcode for process in self.processes], outs, errs)


@contextmanager
def _logging_to(stream):
    """Warnings and logs reach stderr as in a process of their own, and what the command sets up is undone."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.resetwarnings()
        for hidden in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", hidden)
        warnings.showwarning = lambda *warning: stream.write(warnings.formatwarning(*warning[:4]))
        for logger in map(logging.getLogger, _LOGGERS):
            handlers = [logging.StreamHandler(stream)] if logger.handlers else []
            stack.enter_context(mock.patch.multiple(logger, handlers=handlers, propagate=logger.propagate))
            stack.callback(logger.setLevel, logger.level)
        logging.getLogger("transformers").setLevel(logging.ERROR)
        yield


@contextmanager
def _working_in(cwd):
    """The user's own modules are imported from there, and forgotten afterwards."""
    known = set(sys.modules)
    try:
        with chdir(cwd), mock.patch.object(sys, "path", list(sys.path)), mock.patch.dict(os.environ):
            yield
    finally:
        sys.path_importer_cache.pop(os.curdir, None)
        for name in set(sys.modules) - known:
            attributes = getattr(sys.modules[name], "__dict__", {})
            folders = getattr(attributes.get("__path__"), "_path", ())  # a folder is a package too
            places = [attributes.get("__file__") or "/", *folders]
            if any(Path(place).is_relative_to(cwd) for place in places):
                del sys.modules[name]


def in_process(*argv, cwd, stdin="", target=main):
    with ExitStack() as stack:
        given, out, err = (stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(3))
        given.write(stdin)
        given.seek(0)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(mock.patch.multiple(sys, stdin=given, stdout=out, stderr=err, argv=["stagelm"]))
        for lasting in ("gc.freeze", "stagelm.hardware.keep_freed_memory"):
            stack.enter_context(mock.patch(lasting))
        code = 0
        try:
            with _working_in(cwd), _logging_to(err):
                target(list(map(str, argv)))
        except SystemExit as stop:
            code = stop.code or 0
        out.seek(0)
        err.seek(0)
        return Outcome([code], [out.read()], [err.read()])


def stagelm(*argv, ranks=1, **options):
    """Only several ranks, or a run that is sabotaged, need processes of their own."""
    if ranks > 1 or any("support.sabotage" in str(argument) for argument in argv):
        return Started(*argv, ranks=ranks, **options).wait()
    return in_process(*argv, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
