"""Run the real command in real processes. They fork from a server that has done the imports, which take seconds."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["stagelm.cli.trainer", "transformers.models.auto.tokenization_auto", "torch.utils.tensorboard", "torch._dynamo"]
)
_TESTS = str(Path(__file__).parents[1])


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


def _main(target, argv, cwd, env, streams):
    os.chdir(cwd)
    os.environ.update(env)
    sys.path.insert(0, _TESTS)
    for descriptor, suffix in enumerate(("in", "out", "err")):
        os.dup2(os.open(f"{streams}.{suffix}", os.O_RDWR | os.O_CREAT), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    if target is None:
        from stagelm.cli import main as target
    target(argv)


class Started:
    def __init__(self, *argv, cwd, ranks=1, stdin="", env=None, target=None):
        """Several ranks are started as torchrun or SLURM would start them."""
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [f"{self._folder.name}/{rank}" for rank in range(ranks)]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        self.processes = []
        for rank, streams in enumerate(self._streams):
            Path(f"{streams}.in").write_text(stdin)
            own = (meeting | {"LOCAL_RANK": str(rank)} if ranks > 1 else {}) | (env or {})
            process = _CONTEXT.Process(target=_main, args=(target, list(map(str, argv)), cwd, own, streams))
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


def stagelm(*argv, **options):
    return Started(*argv, **options).wait()
