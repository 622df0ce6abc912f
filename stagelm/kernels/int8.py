"""Matmuls in int8 on a CPU, with a scale for each row of either factor.

A few features of a model's activations are far larger than the rest, which would be rounded away. So blocks of
features are first rotated by a Hadamard matrix, as are the weights' (QuaRot, Ashkboos et al., 2024). A gradient is
rounded as it is, so that one copy of the weights serves both passes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stagelm.kernels.choices import chosen
from stagelm.kernels.gemm import Factors, gemm, is_fastest
from stagelm.kernels.matmul import matmul
from stagelm.simd.launch import Absent, inner, kernel, threads
from stagelm.simd.matrices import clear, copy, nearest, scratch, share
from stagelm.simd.panels import HAS_VNNI
from stagelm.simd.vectors import (
    FEATURES,
    LANES,
    Array,
    hadamard,
    is_zero,
    larger_size,
    largest,
    load,
    splat,
    store,
    total,
)


class Rounded(NamedTuple):
    values: Tensor  # [rows, features], in int8, or in uint8 with 128 added
    scales: Tensor  # [rows]


def rounded(
    x: Tensor, dtype: torch.dtype = torch.int8, *, rotates: bool, factors: Tensor | None = None, levels: int = 127
) -> Rounded:
    """Rotated, or multiplied by a factor for each column; then to integers from `-levels` to `levels`."""
    values, scales = torch.empty_like(x, dtype=dtype), x.new_empty(x.shape[0], dtype=torch.float32)
    _round(threads(), x, _as_row(factors), rotates, float(levels), values, scales)
    return Rounded(values, scales)


def restore(
    values: Tensor, scales: Tensor, out: Tensor, *, rotates: bool, factors: Tensor | None, adds: bool
) -> Tensor:
    """The way back: each row times its scale, and rotated or multiplied by a factor for each column."""
    _restore(threads(), values, scales.float(), _as_row(factors), rotates, adds, out)
    return out


def _as_row(factors: Tensor | None) -> Tensor | Absent:
    return Absent(torch.float32, 2) if factors is None else factors.float()[None]


@kernel
def _round(
    task: int, tasks: int, x: Array, factors: Array, rotates: int, levels: float, values: Array, scales: Array
) -> None:
    row = scratch(1, x.shape[1])
    for i in range(*share(task, tasks, len(x))):
        scales[i] = _take(row, x, i, factors, rotates) / levels
        inverse = splat(1 / scales[i])
        for j in range(0, x.shape[1], LANES):
            store(values, i, j, load(row, 0, j) * inverse)


@inner
def _take(row: Array, x: Array, i: int, factors: Array, rotates: int) -> float:
    """Returns the largest size in the row, or NaN if a value is not finite."""
    if rotates:
        copy(row, 0, x, i)
        hadamard(row, 0)
    sizes = splat(1e-30)
    for j in range(0, x.shape[1], LANES):
        value = load(row, 0, j) if rotates else load(x, i, j)
        if len(factors):
            value *= load(factors, 0, j)
        store(row, 0, j, value)
        sizes = larger_size(sizes, value)
    return largest(sizes) + total(sizes * 0)


@kernel
def _restore(
    task: int, tasks: int, values: Array, scales: Array, factors: Array, rotates: int, adds: int, out: Array
) -> None:
    row = scratch(1, values.shape[1])
    for i in range(*share(task, tasks, len(values))):
        copy(row, 0, values, i)
        if rotates:
            hadamard(row, 0)
        scale = splat(scales[i])
        for j in range(0, values.shape[1], LANES):
            value = load(row, 0, j) * (scale * load(factors, 0, j) if len(factors) else scale)
            store(out, i, j, value + load(out, i, j) if adds else value)


def multiply(
    out: Tensor,
    x: Rounded,
    weight: Tensor,
    *,
    rotates: bool,
    factors: Tensor | None = None,
    adds: bool = False,
    plus: Factors | None = None,
) -> Tensor:
    """`x @ weight`, restored, and the product of `plus`."""
    if x.values.dtype == torch.uint8:
        factors = None if factors is None else factors.float()
        return gemm(
            out, x.values, weight, adds=adds, row_scales=x.scales, column_scales=factors, rotates=rotates, plus=plus
        )
    restore(torch._int_mm(x.values, weight), x.scales, out, rotates=rotates, factors=factors, adds=adds)
    return matmul(*plus, out) if plus else out


def multiply_unrounded(x: Tensor, weight: Tensor, scales: Tensor, plus: Factors | None) -> Tensor:
    """`x @ weight` in the type of `x`. To rotate that takes less than to restore the weight."""
    turned = restore(x, scales.new_ones(len(x)), torch.empty_like(x), rotates=True, factors=None, adds=False)
    return gemm(x.new_empty(len(x), weight.shape[1]), turned, weight, column_scales=scales.float(), plus=plus)


def back_through_head(gradient: Tensor, weight: Tensor, factors: Tensor, out: Tensor, *, adds: bool) -> Tensor:
    """A gradient of logits has thousands of values that are too small for int8, and together weigh as much as the rest.

    So what is rounded away goes on to a later column. That leaves a few hundred, and only their weights are read.
    """
    sums, scales = (out.new_empty(shape, dtype=torch.float32) for shape in (out.shape, len(out)))
    _sparse_product(4 * threads(), gradient, _as_row(factors), weight, sums, scales)
    return restore(sums, scales, out, rotates=True, factors=None, adds=adds)


@kernel
def _sparse_product(task: int, tasks: int, x: Array, factors: Array, weight: Array, sums: Array, scales: Array) -> None:
    row = scratch(1, x.shape[1])
    for i in range(*share(task, tasks, len(x))):
        scales[i] = _take(row, x, i, factors, False) / 126.5
        inverse, carried = splat(1 / scales[i]), splat(0)
        clear(sums[i : i + 1])
        for j in range(0, x.shape[1], LANES):
            value = load(row, 0, j) * inverse + carried
            whole = nearest(value)
            carried = value - whole
            if is_zero(whole):
                continue
            store(row, 0, j, whole)
            for column in range(j, min(j + LANES, x.shape[1])):
                for k in range(0, sums.shape[1] if row[0, column] else 0, LANES):
                    store(sums, i, k, load(sums, i, k) + load(weight, column, k) * row[0, column])


def input_type(dtype: torch.dtype) -> torch.dtype | None:
    """What inputs are rounded to, or None if a matmul in `dtype` is as fast."""
    ways = input_types()
    return ways.get(chosen(f"int8 in place of {dtype}", lambda: next(iter(ways), None)))


def input_types() -> dict[str, torch.dtype]:
    """By their names in a checkpoint, the fastest first: uint8 for our kernel, and int8 for PyTorch's."""
    ours = {"_unsigned": torch.uint8} if is_fastest(torch.int8) else {}
    return ours | ({"_signed": torch.int8} if "avx512vnni" in FEATURES else {})


def weight_levels(inputs: torch.dtype | None) -> int:
    return 63 if inputs == torch.uint8 and not HAS_VNNI else 127
