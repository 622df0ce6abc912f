"""`stagelm fit`, `tune`, `estimate`, `validate` and `test`, whose flags are the keys of a config."""

import json
from typing import Any

import stagelm
from stagelm import hardware
from stagelm.cli.arguments import JSON, TRUST
from stagelm.cli.failures import shared_failure
from stagelm.cli.terminal import is_global_rank_zero
from stagelm.errors import StagelmError
from stagelm.jobs import measure
from stagelm.jobs.estimate import estimate
from stagelm.jobs.fit import fit
from stagelm.jobs.parts import Flag
from stagelm.runs.run import Run


def run(command: str, parts: list[Any], argv: list[str], startup_seconds: float) -> None:
    hardware.keep_freed_memory()
    with shared_failure():
        _run(command, parts, argv, startup_seconds)


def _run(command: str, parts: list[Any], argv: list[str], startup_seconds: float) -> None:
    trust = TRUST in argv
    result: Any
    if command == "fit":
        result = _outcome(fit(parts, trust_remote_code=trust))
    elif command == "tune":
        budgets = [part for part in parts if isinstance(part, Flag) and part.name == "budget"]
        parts = [part for part in parts if part not in budgets]
        result = _outcome(
            stagelm.tune(parts, budget=budgets[-1].text or "" if budgets else "10m", trust_remote_code=trust)
        )
    elif command == "estimate":
        result = estimate(parts, trust_remote_code=trust)
        result.parts["starting"] += startup_seconds
        if JSON in argv:
            sizes = {name: getattr(result, name) for name in ("peak_bytes", "disk_bytes", "steps")}
            result = json.dumps({"seconds": round(result.seconds, 1)} | sizes)
    else:
        result = getattr(measure, command)(_run_to_measure(command, parts), config=parts, trust_remote_code=trust)
    if result and is_global_rank_zero():
        print(result)


def _outcome(run: Run) -> str:
    return "\n\n".join(str(part) for part in (run.test_scores, is_global_rank_zero() and run.verdict) if part)


def _run_to_measure(command: str, parts: list[Any]) -> str | None:
    """A run knows its config, unless another is given."""
    if not all(isinstance(part, Flag) and not part.name.endswith("help") for part in parts):
        return None
    named = [flag.text for flag in parts if flag.name == "run_dir" and flag.text]
    if not named:
        raise StagelmError(f"Name the run first, as in: stagelm {command} RUN [flags]. Or give its --config.")
    return named[-1]
