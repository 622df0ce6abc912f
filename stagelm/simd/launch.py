"""Compile a kernel for the types that it is given, keep that on disk, and run it on PyTorch's threads.

Numba's own threads would be a second pool, which competes for the cores with the first while that waits for work.
"""

import ctypes
import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from itertools import accumulate
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from filelock import FileLock
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from torch import Tensor

from stagelm import files
from stagelm.simd.openmp import openmp

Kind = tuple[torch.dtype, int] | type  # of a tensor its type and dimensions; or int, bool or float

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True}

inner: Callable[[Callable[..., Any]], Any] = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)  # for what kernels call


def threads() -> int:
    return torch.get_num_threads() if openmp() else 1


class kernel:
    """Decorates `function(task, tasks, *arguments)`. Called as `function(tasks, *arguments)`, it runs each task once.

    Threads take the tasks in any order, so a task writes only to what is its own.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = inner(function)

    def __call__(self, tasks: int, *arguments: Any) -> None:
        if recorded.get() is None:
            _start(*self._encode(tasks, arguments), tasks > 1)
        else:
            self.bind(tasks, *arguments)()

    def bind(self, tasks: int, *arguments: Any) -> "Bound":
        sizes = (1 if type(value) in _SCALARS else 1 + 2 * value.ndim for value in arguments)
        places = zip(accumulate(sizes, initial=2), arguments, strict=False)
        tensors = [(place, value) for place, value in places if isinstance(value, Tensor)]
        return Bound(*self._encode(tasks, arguments), min(tasks, threads()) > 1, tensors)

    def _encode(self, tasks: int, arguments: tuple[Any, ...]) -> tuple[Any, bytes]:
        kinds: list[Kind] = []
        words = [0, tasks]  # the first counts the tasks that have been taken
        for value in arguments:
            kind = type(value)
            if kind in _SCALARS:
                kinds.append(kind)
                words.append(value)
            elif kind is Absent:
                kinds.append((value.dtype, value.ndim))
                words += (0,) * (1 + 2 * value.ndim)
            else:
                strides = value.stride()
                kinds.append((value.dtype, len(strides)))
                words += (value.data_ptr(), *value.shape, *strides)
        entry, layout = _compiled(self._function, tuple(kinds))
        return entry, layout.pack(*words)


class Absent(NamedTuple):
    """A kernel gets an empty array for it."""

    dtype: torch.dtype
    ndim: int


class Bound(NamedTuple):
    """A call that can be repeated at little cost, on whatever the same tensors then hold."""

    entry: Any
    words: bytes
    in_parallel: bool
    tensors: list[tuple[int, Tensor]]  # each with the place of its address among the words

    def __call__(self) -> None:
        if (calls := recorded.get()) is None:
            _start(self.entry, self.words, self.in_parallel)
        else:
            calls.append(self)


recorded = ContextVar[list[Bound] | None]("recorded", default=None)  # while it is set, calls go here and are not run


def _start(entry: Any, words: bytes, in_parallel: bool) -> None:
    block = (ctypes.c_char * len(words)).from_buffer_copy(words)
    if in_parallel and (start := openmp()):
        start(entry.address, block, torch.get_num_threads(), 0)
    else:
        entry.ctypes(block)


@cache
def _compiled(function: Any, kinds: tuple[Kind, ...]) -> tuple[Any, struct.Struct]:
    # Numba caches no closure, so each kernel gets a copy of `_entry` with globals of its own.
    entry = FunctionType(_entry.__code__, {"__name__": __name__, "_run_next_task": _task_runner(function, kinds)})
    key = files.digest([_sources(), function.__module__, str(kinds)])
    entry.__name__ = entry.__qualname__ = f"{function.__name__}_{key[:16]}"
    scalars = {int: "q", bool: "q", float: "d"}
    layout = "".join("q" * (1 + 2 * kind[1]) if isinstance(kind, tuple) else scalars[kind] for kind in kinds)
    try:
        with FileLock(Path(FunctionCache(entry).cache_path, f"{entry.__name__}.lock")):  # one rank compiles for all
            compiled = numba.cfunc("void(voidptr)", cache=True)(entry)
    except (OSError, RuntimeError):  # there is nowhere to keep it
        compiled = numba.cfunc("void(voidptr)")(entry)
    return compiled, struct.Struct(f"qq{layout}")


@cache
def _sources() -> str:
    """Numba would notice a change to this file alone."""
    root = Path(__file__).parents[1]
    paths = sorted(path for folder in ("simd", "attention", "kernels") for path in (root / folder).glob("*.py"))
    return files.digest([files.sha256(path) for path in paths])


_run_next_task: Any = None


def _entry(words: Any) -> None:
    while _run_next_task(words):
        pass


def _task_runner(function: Any, kinds: tuple[Kind, ...]) -> Any:
    """Emits the code that takes a task, reads the arguments that `_encode` wrote, and calls the function."""
    numba_types = [
        types.Array(_ELEMENTS[kind[0]], kind[1], "A") if isinstance(kind, tuple) else _SCALARS[kind] for kind in kinds
    ]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        integer = context.get_value_type(types.int64)
        block = builder.bitcast(values[0], integer.as_pointer())
        words = (builder.load(builder.gep(block, [integer(place)])) for place in range(1, 1 << 16))
        task, tasks = builder.atomic_rmw("add", block, integer(1), "monotonic"), next(words)
        is_left = builder.icmp_signed("<", task, tasks)
        with builder.if_then(is_left):
            arguments = [task, tasks, *(_read(context, builder, kind, words) for kind in numba_types)]
            signature = types.void(types.int64, types.int64, *numba_types)
            function.compile(signature)
            compiled = function.overloads[signature.args]
            context.add_linking_libs([compiled.library])
            context.call_internal(builder, compiled.fndesc, signature, arguments)
        return is_left

    return intrinsic(lambda _, words: (types.boolean(words), generate))


def _read(context: Any, builder: Any, kind: Any, words: Any) -> Any:
    if not isinstance(kind, types.Array):
        return builder.bitcast(next(words), context.get_value_type(kind))
    array, address = context.make_array(kind)(context, builder), next(words)
    size = address.type(kind.dtype.bitwidth // 8)
    shape = [next(words) for _ in range(kind.ndim)]
    strides = [builder.mul(next(words), size) for _ in range(kind.ndim)]
    populate_array(array, builder.inttoptr(address, array.data.type), shape, strides, size, meminfo=None)
    return array._getvalue()
