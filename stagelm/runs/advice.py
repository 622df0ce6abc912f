"""The command that does the sensible next thing with a run."""

import json
import math
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from stagelm.buckets.mirror import shown
from stagelm.evaluation.verdict import Verdict
from stagelm.models import folders

if TYPE_CHECKING:
    from stagelm.runs.run import Run

_RUNS_FOR_TUNING = 5
_FLAWLESS = ("accuracy", "exact_match", "field_f1", "final_number", "chrf", "macro_f1")  # at 1


def next_step(run: "Run", verdict: Verdict) -> tuple[str, str]:
    """Its purpose, and the command."""
    config, stagelm, headline = run.config, program("stagelm"), verdict.changes[0] if verdict.changes else None
    if verdict.trend == "stopped":
        limits = [name for name in ("trainer.max_steps", "trainer.max_epochs") if config.get(name) not in (None, -1)]
        return "To go on", " ".join([stagelm, run.resume_command, *(f"--{name}=-1" for name in limits)])
    if headline is None:
        return "To score it on rows that it has not seen", f"{stagelm} evaluate {run.quoted} --input FILE"
    if headline.metric in _FLAWLESS and headline.after.value == 1:
        return "It made no mistake. To use it", usage(run)
    if verdict.trend in ("improving", "one_epoch") and headline.outcome != "worse":
        stages = [{k: v for k, v in s.items() if v not in (None, "last")} for s in config.get("data.stages") or [{}]]
        more = shlex.quote(json.dumps([*stages, stages[-1]]))
        return "To train it for one more stage", f"{stagelm} {run.resume_command} --data.stages {more}"
    if run.trials_file.exists() or (verdict.trend == "level" and headline.outcome != "worse"):
        return "To use it", usage(run)
    minutes = math.ceil(_RUNS_FOR_TUNING * (30 + run.training_seconds) / 60)
    config_file, tuned = shlex.quote(shown(run.config_file)), shlex.quote(f"{shown(run.path.resolve())}-tuned")
    return "To look for better settings", f"{stagelm} tune --config {config_file} --run_dir {tuned} --budget {minutes}m"


def usage(run: "Run") -> str:
    stagelm, record = program("stagelm"), folders.read_record(run.model)
    if "draft" in record:
        return f"{stagelm} chat {shlex.quote(record['base'])} --draft {run.quoted}"
    return f"{stagelm} decide {run.quoted} --input FILE" if "decider" in record else f"{stagelm} chat {run.quoted}"


def program(name: str) -> str:
    """How to call a program of this environment, which need not be on the PATH."""
    beside_python = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(beside_python) or not beside_python.exists():
        return name
    here = Path.cwd()
    return shlex.quote(str(beside_python.relative_to(here) if beside_python.is_relative_to(here) else beside_python))
