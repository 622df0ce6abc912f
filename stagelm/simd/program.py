"""Many bound kernels in a row, without a return to Python between them."""

import ctypes
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from stagelm.simd.launch import Bound, kernel, threads
from stagelm.simd.openmp import openmp
from stagelm.simd.vectors import Array, Code, operation

Step = Bound | Callable[[int], object]


class Calls:
    """`run` makes all of them, with the arguments that `words` then holds. It keeps none of their tensors alive."""

    def __init__(self, calls: Sequence[Bound]) -> None:
        self.words = np.frombuffer(bytearray().join(call.words for call in calls), np.int64)
        self._starts = [start for start, _ in _with_starts(calls)]
        table = np.array([(call.entry.address, start, call.in_parallel) for start, call in _with_starts(calls)])
        arrays, start_region = map(torch.from_numpy, (table, self.words)), ctypes.cast(openmp(), ctypes.c_void_p).value
        self.run = _run_all.bind(1, *arrays, self.words.ctypes.data, start_region or 0, threads())

    def call_at(self, place: int) -> int:
        return bisect(self._starts, place) - 1


def tensors_of(calls: Sequence[Bound]) -> list[tuple[int, Tensor]]:
    """Each tensor, with the place of its address among the words of `Calls`. Its length is the next word."""
    return [(start + place, tensor) for start, call in _with_starts(calls) for place, tensor in call.tensors]


def _with_starts(calls: Sequence[Bound]) -> Iterable[tuple[int, Bound]]:
    return zip(accumulate((len(call.words) // 8 for call in calls), initial=0), calls, strict=False)


class Program:
    """Calls that were bound to `buffers` of equal length, or to views of those, and that run on their first rows.

    A function that takes the number of those rows may stand among them.
    """

    def __init__(self, calls: Sequence[Step], buffers: Iterable[Tensor]) -> None:
        lengths = {buffer.untyped_storage().data_ptr(): len(buffer) for buffer in buffers}
        self._calls, self._steps = calls, list[Callable[[int], object]]()
        for is_bound, group in groupby(calls, lambda call: isinstance(call, Bound)):
            members: list[Any] = list(group)
            self._steps += [_on_first_rows(members, lengths)] if is_bound else members

    def run(self, rows: int) -> None:
        for step in self._steps:
            step(rows)


def _on_first_rows(calls: list[Bound], lengths: dict[int, int]) -> Callable[[int], None]:
    joined = Calls(calls)
    found = [(place + 1, len(x), lengths.get(x.untyped_storage().data_ptr())) for place, x in tensors_of(calls)]
    places, for_each_row = np.array([(place, length // rows) for place, length, rows in found if rows]).T

    def run(rows: int) -> None:
        joined.words[places] = rows * for_each_row
        joined.run()

    return run


@kernel
def _run_all(task: int, tasks: int, table: Array, words: Array, address: int, start_region: int, team: int) -> None:
    for i in range(len(table)):
        entry, start = table[i, 0], table[i, 1]
        words[start] = 0  # no task has been taken
        if table[i, 2]:
            _call_in_parallel(start_region, entry, address + 8 * start, team)
        else:
            _call(entry, address + 8 * start)


def _emit_call(code: Code, address: Any, *values: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    code.builder.call(code.builder.inttoptr(address, kind.as_pointer()), values)


_call = operation(types.void, "index", "index")(_emit_call)


@operation(types.void, "index", "index", "index", "index")
def _call_in_parallel(code: Code, start_region: Any, entry: Any, words: Any, team: Any) -> None:
    unsigned = ir.IntType(32)
    _emit_call(code, start_region, entry, words, code.builder.trunc(team, unsigned), unsigned(0))
