"""Choose among ways to compute something by timing them, since a CPU's name does not tell.

Each way rounds otherwise, so a checkpoint holds the choices, and a run that is resumed on such a CPU keeps to them.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from stagelm import files
from stagelm.errors import StagelmError

_REPEATS, _SECONDS = 30, 0.05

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


def seconds_of(ways: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    machine = [torch.__version__, sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()]
    path = files.default_cache_dir() / "timings" / files.digest([*machine, sorted(ways)])
    with suppress(OSError, StagelmError):
        files.cached(path, lambda folder: files.write_json(folder / "seconds.json", _measure(ways)))
        return files.read_json(path / "seconds.json")
    return _measure(ways)


def _measure(ways: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The best of several turns, on one thread, which other processes disturb least."""
    taken: dict[str, list[float]] = {name: [] for name in ways}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(_REPEATS):
            for name in (name for name in ways if sum(taken[name][1:]) < _SECONDS):
                began = time.perf_counter()
                ways[name]()
                taken[name].append(time.perf_counter() - began)
    finally:
        torch.set_num_threads(threads)
    return {name: min(times) for name, times in taken.items()}
