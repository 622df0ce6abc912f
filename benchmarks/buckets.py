"""A run in a bucket of a real MinIO: killed and resumed on empty disks, and its pace beside that of a local run."""

import os
import random
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchmarks import soak
from benchmarks.harness import SCAN_MODEL, Setup, fit, spread, table
from stagelm import Run
from stagelm.buckets import lease
from stagelm.cli import main

KILLS = 50
_MOMENTS = ("at random", "in mid-upload", "while a journal is carried out", "with the store down")


class _Minio:
    def __init__(self, folder: Path) -> None:
        self.bucket = folder / "bucket"  # it keeps a folder for each object
        self.bucket.mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        os.environ.update(MINIO_ROOT_USER="benchmark", MINIO_ROOT_PASSWORD="benchmark", MINIO_BROWSER="off")
        os.environ.update(AWS_ACCESS_KEY_ID="benchmark", AWS_SECRET_ACCESS_KEY="benchmark", MINIO_UPDATE="off")
        os.environ.update(AWS_ENDPOINT_URL=f"http://{self._address}", AWS_EC2_METADATA_DISABLED="true")
        self.start()

    def start(self) -> None:
        folder = self.bucket.parent
        command = ["minio", "server", "--quiet", "--address", self._address, "--config-dir", folder / ".config", folder]
        self._server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while self._server.poll() is None:
            with suppress(OSError):
                urllib.request.urlopen(f"http://{self._address}/minio/health/cluster")
                return
            time.sleep(0.05)

    def kill(self) -> None:
        self._server.kill()
        self._server.wait()


def _fit(argv: list[str], env: dict[str, str], log: Path) -> None:
    os.environ.update(env)
    lease.BEAT_SECONDS = 0.25  # or most of the time would go to watching a dead writer
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), descriptor)
    main(argv)


def _attempt(setup: Setup, store: _Minio, name: str, moment: str | None, delay: float) -> bool:
    """On an empty disk. Tells whether it was killed."""
    log, writers = setup.scratch / "log", store.bucket / name / lease.FOLDER
    log.write_text("")
    argv = ["fit", f"--config={setup.scratch / 'config.yaml'}", f"--run_dir=s3://bucket/{name}"]
    with tempfile.TemporaryDirectory() as disk:
        own = {key: value for key, value in os.environ.items() if key.startswith("AWS_")} | {"STAGELM_CACHE": disk}
        process = soak.CONTEXT.Process(target=_fit, args=(argv, own, log))
        process.start()

        def wait_for(condition: Callable[[], bool]) -> None:
            while process.is_alive() and not condition():
                time.sleep(0.002)

        def is_waiting(pattern: str) -> bool:
            with suppress(OSError):
                return any(writers.glob(pattern))
            return False

        if moment:
            wait_for(lambda: " parameters in " in log.read_text())
            process.join(delay)
        if moment == "in mid-upload":
            wait_for(lambda: is_waiting("*/" + "?" * 32) and not is_waiting("*/journal.json"))
        elif moment == "while a journal is carried out":
            wait_for(lambda: is_waiting("*/journal.json"))
        elif moment == "with the store down":
            store.kill()
            process.join(0.5)
        is_killed = bool(moment) and process.is_alive()
        if is_killed:
            os.kill(process.pid, signal.SIGKILL)
        process.join()
        if moment == "with the store down":
            store.start()
    if process.exitcode and not is_killed:
        raise RuntimeError(f"A resume failed:\n{log.read_text()[-3000:]}")
    return is_killed


def _soak(setup: Setup, store: _Minio) -> str:
    soak.write_project(setup.scratch)
    for name in ("warm", "local"):
        soak.fit(setup.scratch / name, "one process")
    expected, seconds = soak.outcome(setup.scratch / "local"), Run(setup.scratch / "local").training_seconds
    draw, kills, resumes, runs, equal = random.Random(0), Counter[str](), 0, 0, 0
    while kills.total() < KILLS:
        name, is_killed = f"run{runs}", True
        while is_killed:
            moment = _MOMENTS[kills.total() % len(_MOMENTS)] if kills.total() < KILLS else None
            is_killed = _attempt(setup, store, name, moment, draw.uniform(0, seconds))
            kills.update([moment] if moment and is_killed else [])
            resumes += "Resuming from" in (setup.scratch / "log").read_text()
        runs, equal = runs + 1, equal + (soak.outcome(Run(f"s3://bucket/{name}").path) == expected)
    header = [*(f"Kills {moment}" for moment in _MOMENTS), "Resumes", "Runs", "Equal to the local run"]
    return table(header, [[*(kills[moment] for moment in _MOMENTS), resumes, runs, equal]])


def _pace(setup: Setup, store: _Minio) -> str:
    """All that lies between two steps counts: saving, validating, and MinIO's own work on the same cores."""
    flags = [f"--data.train={setup.data}/scan/train.jsonl", "--data.epochs=3"]
    pairs = []
    for url in (f"s3://bucket/pace{number}" for number in range(setup.rounds)):
        sides = [fit(setup, SCAN_MODEL, *flags, run_dir=place, probe="Training").report for place in (None, url)]
        pairs.append([(side["times"][-1] - side["times"][0]) / (len(side["times"]) - 1) for side in sides])
    columns = [spread([1000 * pair[side] for pair in pairs]) for side in (0, 1)]
    return table(["A local step, ms", "In a bucket", "Ratio"], [[*columns, spread([b / a for a, b in pairs], 3)]])


def run(setup: Setup) -> str:
    os.environ.update(STAGELM_CACHE=str(setup.scratch / "cache"))
    store, parts = _Minio(setup.scratch / "minio"), {"kills": _soak, "pace": _pace}
    try:
        return "\n\n".join(part(setup, store) for name, part in parts.items() if name in (setup.cases or parts))
    finally:
        store.kill()
