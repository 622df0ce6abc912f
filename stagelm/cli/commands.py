"""For each command, what calls its function and prints the result."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import stagelm
from stagelm.cli.arguments import TRAINER_COMMANDS


def load(command: str) -> Callable[..., None]:
    """It imports what the command needs, and no more."""
    if command in (*TRAINER_COMMANDS, "generate", "chat", "decide"):
        return import_module(f"stagelm.cli.{'training' if command in TRAINER_COMMANDS else command}").run
    function = getattr(stagelm, command.replace("-", "_"))
    special: dict[str, Callable[..., None]] = {"inspect": _inspect, "export": _export, "shrink": _shrink}
    return special.get(command, lambda **arguments: print(function(**arguments)))


def _inspect(as_json: bool = False, **arguments: Any) -> None:
    inspection = stagelm.inspect(**arguments)
    if not as_json:
        print(inspection.text(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
        return
    for row in inspection.rows():
        print(json.dumps(row, default=str))
    print(inspection.report, file=sys.stderr)


def _shrink(**arguments: Any) -> None:
    print(stagelm.shrink(**arguments).summary)


def _export(**arguments: Any) -> None:
    output = stagelm.export(**arguments)
    if arguments.get("format") == "ollama":
        name = import_module("stagelm.exporting.ollama").model_name(output.resolve().name)
        print(shlex.join(["ollama", "create", name, "-f", str(Path(output, "Modelfile"))]))
    else:
        print(output)
