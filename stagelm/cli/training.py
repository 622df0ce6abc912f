"""`stagelm fit`, `tune`, `estimate`, `validate` and `test`, whose flags are the keys of a config."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

import stagelm
from stagelm import hardware
from stagelm.cli.arguments import TRUST
from stagelm.cli.failures import shared_failure
from stagelm.cli.terminal import is_global_rank_zero
from stagelm.errors import StagelmError
from stagelm.jobs import measure
from stagelm.jobs.estimate import estimate
from stagelm.jobs.fit import fit
from stagelm.jobs.request import Flag
from stagelm.jobs.session import Session
from stagelm.runs.run import Run

_USUAL_CLASSES = {"model.help": "TinyLM", "data.help": "SupervisedData"}  # alone, these would describe the base classes


def run(command: str, argv: list[str], startup_seconds: float) -> None:
    hardware.keep_freed_memory()
    Session.supervise = shared_failure
    switches = {TRUST, "--json"} if command == "estimate" else {TRUST}
    parts, trust = list(parts_of([word for word in argv if word not in switches], command)), TRUST in argv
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
        if "--json" in argv:
            sizes = {name: getattr(result, name) for name in ("peak_bytes", "disk_bytes", "steps")}
            result = json.dumps({"seconds": round(result.seconds, 1)} | sizes)
    else:
        result = getattr(measure, command)(_run_to_measure(command, parts), config=parts, trust_remote_code=trust)
    if result and is_global_rank_zero():
        print(result)


def _outcome(run: Run) -> str:
    return "\n\n".join(str(part) for part in (run.test_scores, is_global_rank_zero() and run.verdict) if part)


def parts_of(argv: list[str], command: str) -> Iterator[Any]:
    """Configs and flags, in the order in which they were given."""
    words = ["--run_dir", *argv] if command in ("test", "validate") and argv and argv[0][:1] != "-" else list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise StagelmError(
                f"{word} belongs to no flag. Write each setting as --NAME VALUE, and a list as '[a, b]'."
            )
        name, has_text, text = {"-c": "--config", "-h": "--help"}.get(word, word).lstrip("-").partition("=")
        if not has_text:
            is_alone = name in ("help", "print_config") or not words or words[0].startswith("--")
            text = _USUAL_CLASSES.get(name) if is_alone else words.pop(0)  # type: ignore[assignment]
        if name == "config" and text:
            yield _mapping(text) if text.lstrip().startswith("{") else text
        else:
            yield Flag(name, text)


def _mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise StagelmError(f"--config is not valid YAML: {error}") from error


def _run_to_measure(command: str, parts: list[Any]) -> str | None:
    """A run knows its config, unless another is given."""
    if not all(isinstance(part, Flag) and not part.name.endswith("help") for part in parts):
        return None
    named = [flag.text for flag in parts if flag.name == "run_dir" and flag.text]
    if not named:
        raise StagelmError(f"Name the run first, as in: stagelm {command} RUN [flags]. Or give its --config.")
    return named[-1]
