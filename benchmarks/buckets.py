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
_LARGER = ["--model.hidden_size=288", "--model.num_layers=6", "--model.num_heads=9", "--model.intermediate_size=608"]
_PACED = {
    "0.8M, each epoch": ["--data.epochs=2"],
    "5.2M, each 50 steps": [*_LARGER, "--trainer.max_steps=300", "--last_checkpoint.every_n_steps=50"],
}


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
        raise RuntimeError(f"MinIO did not start on {self._address}")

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
    rows = []
    for number, (name, flags) in enumerate(case for case in _PACED.items() if case[0] in (setup.cases or _PACED)):
        flags, pairs = [f"--data.train={setup.data}/scan/train.jsonl", *flags], []
        for turn in range(setup.rounds):
            places, seconds = [None, f"s3://bucket/pace{number}-{turn}"], {}
            for place in reversed(places) if turn % 2 else places:
                times = fit(setup, SCAN_MODEL, *flags, run_dir=place, probe="Training").report["times"]
                seconds[place] = (times[-1] - times[0]) / (len(times) - 1)
            pairs.append([seconds[place] for place in places])
        columns = [spread([1000 * pair[side] for pair in pairs]) for side in (0, 1)]
        rows.append([name, *columns, spread([there / here for here, there in pairs], 2)])
    return table(["Model, and checkpoints", "A local step, ms", "In a bucket", "Ratio"], rows)


def run(setup: Setup) -> str:
    os.environ.update(STAGELM_CACHE=str(setup.scratch / "cache"))
    store = _Minio(setup.scratch / "minio")
    try:
        killed = [_soak(setup, store)] if "kills" in (setup.cases or ["kills"]) else []
        return "\n\n".join([*killed, _pace(setup, store)])
    finally:
        store.kill()
