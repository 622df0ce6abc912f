"""Matmuls of floats on a CPU. In fp32, PyTorch calls MKL, which on some CPUs is half as fast as oneDNN."""

import torch
from torch import Tensor

from stagelm.kernels.timing import chosen, seconds_of
from stagelm.simd.launch import Bound, kernel, threads
from stagelm.simd.matrices import copy, dots, multiply, scratch, share
from stagelm.simd.vectors import LANES, Array, hadamard, load, store

FEW_ROWS = 8  # up to here, a matmul takes as long as its weights take to come from memory
_SMALL = 1 << 22  # multiplications; for fewer, oneDNN takes longer to start than to work
_CLEARLY = 1.4
_DEPTH = 128
_BLOCK, _OUTPUTS = 32, 384  # rows and columns of a result, at a time


def matmul(a: Tensor, b: Tensor, added: Tensor | None = None) -> Tensor:
    """`a @ b + added`, for matrices of one type. `added` may be overwritten."""
    if a.dtype != torch.float32 or a.numel() * b.shape[1] < _SMALL or not _mkl_is_slow():
        return a @ b if added is None else added.addmm_(a, b)
    if a.stride(1) != 1 and b.stride(1) == 1 and added is None:  # oneDNN would first copy `a`
        out = a.new_empty(len(a), b.shape[1])
        _over_rows(threads(), a, b, out)
        return out
    if added is None:
        return _by_onednn(a, b)
    return torch.ops.mkldnn._linear_pointwise.binary(a, added, b.T, None, "add")


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def _mkl_is_slow() -> bool:
    has_both = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    return has_both and chosen("MKL is slow", _time_mkl)


def _time_mkl() -> bool:
    a, b = torch.ones(256, 512, dtype=torch.float32), torch.ones(512, 512, dtype=torch.float32).T
    seconds = seconds_of({"MKL": lambda: a @ b, "oneDNN": lambda: _by_onednn(a, b)})
    return seconds["MKL"] > _CLEARLY * seconds["oneDNN"]


@kernel
def _over_rows(task: int, tasks: int, a: Array, b: Array, out: Array) -> None:
    """For a weight's gradient, where `a` is transposed. A few rows of `b` at a time stay in the cache."""
    start, stop = share(task, tasks, len(out))
    a_rows, b_rows = scratch(_DEPTH, stop - start), scratch(_DEPTH, b.shape[1])
    a_part = a[start:stop].T
    for first in range(0, len(b), _DEPTH):
        count = min(_DEPTH, len(b) - first)
        for i in range(count):
            copy(a_rows, i, a_part, first + i)
            copy(b_rows, i, b, first + i)
        multiply(out[start:stop], a_rows[:count].T, b_rows, first)


def bind_few_rows(x: Tensor, weight: Tensor, scales: Tensor | None, out: Tensor, adds: bool = False) -> Bound:
    """`x @ weight.T`, in one pass over the weights. With `scales`, those are in int8, and rotated."""
    factors = x.new_empty(0, dtype=torch.float32) if scales is None else scales.float()
    return _few_rows.bind(threads(), x, weight, factors, out, adds)


@kernel
def _few_rows(task: int, tasks: int, x: Array, weight: Array, scales: Array, out: Array, adds: int) -> None:
    start, stop = share(task, tasks, len(weight))
    rows = min(len(x), _BLOCK)
    inputs, sums = scratch(rows, x.shape[1]), scratch(rows, min(stop - start, _OUTPUTS))
    factors = scales[None]
    for first in range(0, len(x), _BLOCK):
        rows = min(len(x) - first, _BLOCK)
        for i in range(rows):
            copy(inputs, i, x, first + i)
            if len(scales):
                hadamard(inputs, i)
        for n in range(start, stop, _OUTPUTS):
            part = out[first:, n : min(n + _OUTPUTS, stop)]
            dots(sums, inputs[:rows], weight[n : n + part.shape[1]])
            for i in range(rows):
                for j in range(0, part.shape[1], LANES):
                    value = load(sums, i, j) * load(factors, 0, n + j) if len(scales) else load(sums, i, j)
                    store(part, i, j, value + load(part, i, j) if adds else value)
