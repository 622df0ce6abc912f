"""Our own large matmul, for x86. It converts its factors as it packs them, and finishes each result in the cache."""

import torch
from torch import Tensor
from torch.nn import functional

from stagelm.simd.launch import inner, kernel, threads
from stagelm.simd.matrices import fetch, scratch, share
from stagelm.simd.panels import WIDTH, find_offsets, multiply_panel, new_panel, pack
from stagelm.simd.vectors import FEATURES, LANES, Array, hadamard, load, splat, store

Factors = tuple[Tensor, Tensor]

_DEPTH = 384  # rows of a panel
_ROWS = 48  # of a block of the result
_FEW_PRODUCTS = 1 << 18  # too few to be worth a second thread
_NO_SCALES = torch.empty(0, dtype=torch.float32, device="cpu")
_NO_FACTORS = (_NO_SCALES.view(0, 0),) * 2
_IN_AMX = {torch.bfloat16: "amx-bf16", torch.int8: "amx-int8"}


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
    """Write or add to `out`: `a @ b`, rotated and scaled, and the product of `plus`. Each is in its left factor's type."""
    low_rank = _laid_out(*plus) if plus else _NO_FACTORS
    scales = (_NO_SCALES if scales is None else scales.float() for scales in (row_scales, column_scales))
    tasks = threads() if a.numel() * b.shape[1] > _FEW_PRODUCTS else 1
    _gemm(tasks, out, *_laid_out(a, b), *low_rank, *scales, float(factor), rotates, adds)
    return out


def _laid_out(a: Tensor, b: Tensor) -> Factors:
    """Each with its rows or its columns side by side, and the rows of `a` in whole words."""
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    missing = -a.shape[1] % (4 // a.itemsize)
    return functional.pad(a, (0, missing)).contiguous() if missing and a.stride(1) == 1 else a, b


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
    panel, turned, spare = new_panel(_DEPTH), new_panel(_DEPTH), scratch(LANES, max(_DEPTH, len(low_b) + LANES))
    low_panel, low_sums, offsets = new_panel(len(low_b) + LANES), new_panel(_ROWS), new_panel(1)
    is_deep = len(b) > depth
    all_sums = new_panel(min(last - first, blocks) * _ROWS if is_deep else _ROWS)
    for number in range(first // blocks, -(-last // blocks)):
        top, bottom = max(first - number * blocks, 0) * _ROWS, min((last - number * blocks) * _ROWS, len(out))
        left, right = number * WIDTH, min((number + 1) * WIDTH, out.shape[1])
        width = -(-(right - left) // LANES) * LANES
        pack(low_panel, low_b[:, left:right], low_a, spare)
        for k in range(0, len(b), depth):
            words, is_last = pack(panel, b[k : k + depth, left:right], a, spare), k + depth >= len(b)
            find_offsets(offsets, panel[:words], a)
            coming = b[:depth, right : right + WIDTH] if is_last else b[k + depth : k + 2 * depth, left:right]
            for start in range(top, bottom, _ROWS):
                stop = min(start + _ROWS, bottom)
                sums, result = all_sums[start - top if is_deep else 0 :][: stop - start, :width], out[start:stop, left:right]
                fetch(coming, (start - top) // _ROWS, -(-(bottom - top) // _ROWS))
                fetch(result, 0, 1)
                if a.strides[1] == a.itemsize:
                    multiply_panel(sums, a[start:stop, k : k + depth], panel, offsets, k, a)
                else:
                    pack(turned, a[start:stop, k : k + depth].T, a, spare)
                    multiply_panel(sums, turned[:words].T, panel, offsets, k, a)
                if is_last:
                    low = low_sums[: stop - start if len(low_b) else 0, :width]
                    multiply_panel(low, low_a[start:stop], low_panel, offsets, 0, low_a)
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
