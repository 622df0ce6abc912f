"""Matmuls of floats on a CPU, of many rows or of a few."""

import torch
from torch import Tensor

from stagelm.kernels import gemm
from stagelm.simd.launch import Bound, kernel, threads
from stagelm.simd.matrices import copy, dots, scratch, share
from stagelm.simd.vectors import LANES, Array, hadamard, load, store

FEW_ROWS = 8  # up to here, a matmul takes as long as its weights take to come from memory
_BLOCK, _OUTPUTS = 32, 384  # rows and columns of a result, at a time


def matmul(
    a: Tensor,
    b: Tensor,
    added: Tensor | None = None,
    *,
    factor: float = 1.0,
    plus: gemm.Factors | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`factor * a @ b`, and the product of `plus`, computed in the type of `a`. It goes into `added`, if given."""
    if gemm.is_fastest(a.dtype) and b.itemsize <= 4:
        out = a.new_empty(a.shape[0], b.shape[1], dtype=dtype) if added is None else added
        return gemm.gemm(out, a, b, adds=added is not None, factor=factor, plus=plus)
    out = a.new_empty(len(a), b.shape[1]) if added is None else added
    out.addmm_(a, b.to(a.dtype), beta=added is not None, alpha=factor)
    return (matmul(*plus, out) if plus else out).to(dtype or a.dtype)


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
