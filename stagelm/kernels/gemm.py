"""Our own large matmul, for x86. It converts its factors as it packs them, and finishes each result in the cache."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stagelm.simd.launch import Absent, inner, kernel, threads
from stagelm.simd.matrices import fetch, scratch, share, whole_vectors
from stagelm.simd.panels import WIDTH, append_offsets, multiply_panel, pack
from stagelm.simd.vectors import ACTIVATION_TYPES, FEATURES, LANES, Array, hadamard, load, splat, store

Factors = tuple[Tensor, Tensor]

_DEPTH = 384  # rows of a panel
_ROWS = 48  # of a block of the result
_FEW_PRODUCTS = 1 << 18  # too few to be worth a second thread
_NO_SCALES = Absent(torch.float32, 1)
# Of the types that LoRA's would have, so that one compiled kernel serves with and without them
_NO_FACTORS = {dtype: (Absent(dtype, 2), Absent(torch.float32, 2)) for dtype in ACTIVATION_TYPES}
_IN_AMX = {torch.bfloat16: "amx-bf16", torch.int8: "amx-int8"}


@cache
def is_fastest(dtype: torch.dtype) -> bool:
    """It is as fast as oneDNN on the same instructions. Only PyTorch has AMX and Apple's matrix unit."""
    return {"avx2", "fma"} <= FEATURES and _IN_AMX.get(dtype) not in FEATURES


def gemm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    adds: bool = False,
    factor: float = 1.0,
    row_scales: Tensor | None = None,
    column_scales: Tensor | None = None,
    rotates: bool = False,
    plus: Factors | None = None,
) -> Tensor:
    """Write or add to `out`: `a @ b`, rotated and scaled, and the product of `plus`. A left factor sets the type."""
    _gemm(
        1 if a.numel() * b.shape[1] < _FEW_PRODUCTS else threads(),
        out,
        *_laid_out(a, b),
        *(_laid_out(*plus) if plus else _NO_FACTORS[out.dtype]),
        _NO_SCALES if row_scales is None else row_scales,
        _NO_SCALES if column_scales is None else column_scales,
        float(factor),
        rotates,
        adds,
    )
    return out


def _laid_out(a: Tensor, b: Tensor) -> Factors:
    """Each with its rows or its columns side by side, and the rows of `a` in whole words."""
    down, along = a.stride()
    missing = -a.shape[1] * a.itemsize % 4 // a.itemsize
    if missing if along == 1 else down != 1:
        a = functional.pad(a, (0, missing)).contiguous()
    return a, b if 1 in b.stride() else b.contiguous()


@kernel
def _gemm(
    task: int,
    tasks: int,
    out: Array,
    a: Array,
    b: Array,
    low_a: Array,
    low_b: Array,
    row_scales: Array,
    column_scales: Array,
    factor: float,
    rotates: int,
    adds: int,
) -> None:
    """A task has a stretch of the blocks, which are counted down each panel in turn."""
    blocks, depth = -(-len(out) // _ROWS), _DEPTH * 4 // a.itemsize
    first, last = share(task, tasks, blocks * -(-out.shape[1] // WIDTH))
    is_deep, size = len(b) > depth, _DEPTH + LANES
    room = _panel_rows(2 * size + len(low_b) + LANES + _ROWS + _ROWS * (min(last - first, blocks) if is_deep else 1))
    panel, turned, low_sums, low_panel = room, room[size:], room[2 * size :], room[2 * size + _ROWS :]
    all_sums = low_panel[len(low_b) + LANES :]
    for number in range(first // blocks, -(-last // blocks)):
        top, bottom = max(first - number * blocks, 0) * _ROWS, min((last - number * blocks) * _ROWS, len(out))
        left, right = number * WIDTH, min((number + 1) * WIDTH, out.shape[1])
        width = whole_vectors(right - left)
        pack(low_panel, low_b[:, left:right], low_a)
        for k in range(0, len(b), depth):
            words, is_last = pack(panel, b[k : k + depth, left:right], a), k + depth >= len(b)
            append_offsets(panel, words, a)
            coming = b[:depth, right : right + WIDTH] if is_last else b[k + depth : k + 2 * depth, left:right]
            for start in range(top, bottom, _ROWS):
                stop = min(start + _ROWS, bottom)
                sums = all_sums[start - top if is_deep else 0 :][: stop - start, :width]
                result = out[start:stop, left:right]
                fetch(coming, (start - top) // _ROWS, -(-(bottom - top) // _ROWS))
                fetch(result, 0, 1)
                if a.strides[1] == a.itemsize:
                    multiply_panel(sums, a[start:stop, k : k + depth], panel, k, a)
                else:
                    pack(turned, a[start:stop, k : k + depth].T, a)
                    multiply_panel(sums, turned[:words].T, panel, k, a)
                if is_last:
                    low = low_sums[: stop - start if len(low_b) else 0, :width]
                    multiply_panel(low, low_a[start:stop], low_panel, 0, low_a)
                    _finish(result, sums, low, row_scales[start:], column_scales[left:right], factor, rotates, adds)


@inner
def _finish(
    out: Array, sums: Array, low: Array, row_scales: Array, column_scales: Array, factor: float, rotates: int, adds: int
) -> None:
    width = out.shape[1]
    sums, factors = sums[:, :width], column_scales[None]
    for i in range(len(out) if rotates else 0):
        hadamard(sums, i)
    for j in range(0, width, LANES):
        scale = load(factors, 0, j) * factor if len(column_scales) else splat(factor)
        for i in range(len(out)):
            value = load(sums, i, j) * (scale * row_scales[i] if len(row_scales) else scale)
            if adds:
                value += load(out, i, j)
            store(out, i, j, value + load(low, i, j) if len(low) else value)


@inner
def _panel_rows(count: int) -> Array:
    """With no gap between them."""
    return np.lib.stride_tricks.as_strided(scratch(1, count * WIDTH), (count, WIDTH), (4 * WIDTH, 4))
