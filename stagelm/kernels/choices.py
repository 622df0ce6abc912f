"""Which way to compute something, where a CPU has several.

Each way rounds otherwise, so a checkpoint holds the choices, and a run that is resumed on such a CPU keeps to them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stagelm import files

_choices: dict[str, Any] = {}


def chosen(question: str, choose: Callable[[], Any]) -> Any:
    """The plain value that was chosen before, in this process or by the run that it resumes."""
    if question not in _choices:
        _choices[question] = choose()
    return _choices[question]


def state() -> dict[str, Any]:
    return {"cpu": _cpu(), "choices": dict(_choices)}


def restore(stored: dict[str, Any] | None) -> set[str]:
    """Returns the questions whose answer has changed. On another kind of CPU a way may be absent, or far too slow."""
    choices = stored["choices"] if stored and stored["cpu"] == _cpu() else {}
    changed = {question for question in choices if _choices.get(question, choices[question]) != choices[question]}
    _choices.update(choices)
    return changed


@contextmanager
def choosing_anew() -> Iterator[None]:
    """So that one run's choices do not reach the next."""
    before = dict(_choices)
    _choices.clear()
    try:
        yield
    finally:
        _choices.clear()
        _choices.update(before)


def _cpu() -> str:
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    return files.digest([features, torch.backends.cpu.get_cpu_capability()])
