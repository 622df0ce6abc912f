"""Run each contender in a process of its own, in turns, so that none inherits another's memory or settings."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Setup:
    data: Path  # holds the public data sets, each in a folder of its name
    scratch: Path
    rounds: int


@dataclass(frozen=True)
class Measured:
    seconds: float  # of the whole process
    peak_gb: float
    report: dict[str, Any] = field(default_factory=dict)  # what it passed to `report`


def report(**figures: Any) -> None:
    """Hand figures from a measured process to the benchmark."""
    Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps(figures))


def measure(setup: Setup, *arguments: object) -> Measured:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        answer = Path(folder, "report.json")
        env = os.environ | {"BENCHMARK_REPORT": str(answer), "STAGELM_CACHE": str(setup.scratch / "cache")}
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(map(str, arguments))} failed:\n{log.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Measured(seconds, peak, json.loads(answer.read_text()) if answer.exists() else {})


def call(setup: Setup, function: Callable[..., None], **arguments: Any) -> Measured:
    """Measure a module-level function, whose arguments must be JSON values."""
    script = f"import json, sys, {function.__module__} as m; m.{function.__name__}(**json.loads(sys.argv[1]))"
    return measure(setup, "-c", script, json.dumps(arguments, default=str))


def fit(setup: Setup, recipe: str, *flags: object, probe: str | None = None, **probe_arguments: Any) -> Measured:
    """Measure the real `stagelm fit`, in a new run folder, with one callback of `benchmarks.probes`."""
    callback = {"class_path": f"benchmarks.probes.{probe}", "init_args": probe_arguments}
    probing = ["--trainer.callbacks+=" + json.dumps(callback, default=str)] if probe else []
    run_dir = tempfile.mkdtemp(dir=setup.scratch)
    return measure(setup, "-m", "stagelm", "fit", "--config", recipe, "--run_dir", run_dir, *flags, *probing)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range over the rounds."""
    middle = f"{statistics.median(values):.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
