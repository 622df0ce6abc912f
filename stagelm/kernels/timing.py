"""Choose among ways to compute something by timing them, since a CPU's name does not tell.

Each way rounds otherwise, so the times are kept, and a run that is resumed makes the same choice.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch

from stagelm import files
from stagelm.errors import StagelmError

_REPEATS, _SECONDS = 30, 0.05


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
