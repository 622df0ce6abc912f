"""Run each contender in a process of its own, in turns, so that none inherits another's memory or settings."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagelm.hardware import has_native_bf16

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
SCAN_MODEL = str(ROOT / "benchmarks/scan.yaml")
UNPACKED = "bfloat16" if has_native_bf16("cpu") else "float32"


@dataclass(frozen=True)
class Setup:
    data: Path  # holds the public data sets, each in a folder of its name
    scratch: Path
    rounds: int
    cases: Sequence[str] = ()

    def runs(self, cases: dict[str, Any]) -> list[tuple[str, Any, bool]]:
        """Name, case and whether in bf16: each case in fp32, and in bf16 too on a CPU that has it natively."""
        precisions = {"bf16": True, "fp32": False} if has_native_bf16("cpu") else {"fp32": False}
        every = [(f"{name}, {kind}", case, bf16) for kind, bf16 in precisions.items() for name, case in cases.items()]
        return [run for run in every if not self.cases or run[0] in self.cases]


@dataclass(frozen=True)
class Measured:
    seconds: float  # of the whole process
    peak_gb: float
    output: str
    report: dict[str, Any] = field(default_factory=dict)  # what it passed to `report`


def report(**metrics: Any) -> None:
    """Hand metrics from a measured process to the benchmark."""
    Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps(metrics))


def measure(setup: Setup, *arguments: object, env: dict[str, str] | None = None) -> Measured:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        answer = Path(folder, "report.json")
        own = {"BENCHMARK_REPORT": str(answer), "STAGELM_CACHE": str(setup.scratch / "cache")}
        env = os.environ | own | (env or {})
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        log.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(map(str, arguments))} failed:\n{log.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Measured(seconds, peak, log.read(), json.loads(answer.read_text()) if answer.exists() else {})


def call(setup: Setup, function: Callable[..., None], **arguments: Any) -> Measured:
    """Measure a module-level function, whose arguments must be JSON values."""
    script = f"import json, sys, {function.__module__} as m; m.{function.__name__}(**json.loads(sys.argv[1]))"
    return measure(setup, "-c", script, json.dumps(arguments, default=str))


def fit(
    setup: Setup,
    recipe: str,
    *flags: object,
    run_dir: Path | str | None = None,
    probe: str | None = None,
    **probe_arguments: Any,
) -> Measured:
    """Measure the real `stagelm fit`, in a new run folder, with one callback of `benchmarks.probes`."""
    callback = {"class_path": f"benchmarks.probes.{probe}", "init_args": probe_arguments}
    probing = ["--trainer.callbacks+=" + json.dumps(callback, default=str)] if probe else []
    probing += ["--verdict.rows=0"] if probe else []
    run_dir = run_dir or Path(tempfile.mkdtemp(dir=setup.scratch))
    return measure(setup, "-m", "stagelm", "fit", "--config", recipe, "--run_dir", run_dir, *flags, *probing)


def metrics_of(measured: Measured) -> dict[str, str]:
    """What a test printed."""
    return dict(re.findall(r"^test/(\w+): (\S+)", measured.output, re.MULTILINE))


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range over the rounds."""
    middle = f"{statistics.median(values):.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def step_seconds(measured: Measured) -> float:
    """The mean, once the first quarter of the steps has warmed up caches and memory."""
    times = measured.report["times"]
    first = _warming_up(times)
    return (times[-1] - times[first - 1]) / (len(times) - first)


def _warming_up(steps: Sequence[float]) -> int:
    return max(len(steps) // 4, 1)


def speed_table(baseline: str, results: dict[str, list[Any]], seconds: Callable[[Measured], float]) -> str:
    """`results` has, for each kind of work, a pair for each round: ours, and the baseline's."""
    rows = []
    for work, pairs in results.items():
        sides = list(zip(*pairs, strict=True))
        shares = [
            100 * statistics.mean(ideal[_warming_up(ideal) :]) / seconds(ours)
            for ours in sides[0]
            if (ideal := ours.report.get("matmul_seconds"))
        ]
        rows.append(
            [
                work,
                *(f"{statistics.median(map(seconds, side)):.3g}" for side in sides),
                spread([seconds(theirs) / seconds(ours) for ours, theirs in pairs]),
                " / ".join(f"{max(measured.peak_gb for measured in side):.2f}" for side in sides),
                f"{statistics.median(shares):.0f}%" if shares else "",
            ]
        )
    return table(["Work", "stagelm, s", f"{baseline}, s", "Ratio", "Peak GB, ours / theirs", "Of matmul peak"], rows)
