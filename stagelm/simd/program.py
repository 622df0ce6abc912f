"""Many bound kernels in a row, without a return to Python between them."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from stagelm.simd.launch import Bound, kernel, openmp, threads
from stagelm.simd.vectors import Array, Code, operation

Step = Bound | Callable[[int], object]


class Program:
    """Calls that were bound to `buffers` of equal length, or to views of those, and that run on their first rows.

    A function that takes the number of those rows may stand among them.
    """

    def __init__(self, calls: Sequence[Step], buffers: Iterable[Tensor]) -> None:
        lengths = {buffer.untyped_storage().data_ptr(): len(buffer) for buffer in buffers}
        self._calls, self._steps = calls, list[Step]()
        bound = [call for call in calls if isinstance(call, Bound)]
        self._words = np.frombuffer(bytearray().join(call.words for call in bound), np.int64)
        starts = np.cumsum([0, *(len(call.words) // 8 for call in bound)]).tolist()
        sizes = [
            (start + place, len(tensor) // rows)
            for call, start in zip(bound, starts, strict=False)
            for place, tensor in call.tensors
            if (rows := lengths.get(tensor.untyped_storage().data_ptr()))
        ]
        self._places, self._for_each_row = np.array(sizes).T
        table = torch.tensor([(c.entry.address, i, c.in_parallel) for c, i in zip(bound, starts, strict=False)])
        words, start_region = torch.from_numpy(self._words), ctypes.cast(openmp(), ctypes.c_void_p).value or 0
        for is_bound, group in groupby(calls, lambda call: isinstance(call, Bound)):
            members = list(group)
            if is_bound:
                part, table = table.tensor_split([len(members)])
                members = [_run_all.bind(1, part, words, self._words.ctypes.data, start_region, threads())]
            self._steps += members

    def run(self, rows: int) -> None:
        self._words[self._places] = rows * self._for_each_row
        for step in self._steps:
            step() if isinstance(step, Bound) else step(rows)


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
