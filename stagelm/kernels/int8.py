"""Matmuls in int8 on a CPU, with a scale for each row of either factor.

A few features of a model's activations are far larger than the rest, which would be rounded away. So blocks of
features are first rotated by a Hadamard matrix, as are the weights' (QuaRot, Ashkboos et al., 2024). A gradient is
rounded as it is, so that one copy of the weights serves both passes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stagelm.kernels.matmul import matmul
from stagelm.kernels.timing import chosen, seconds_of
from stagelm.simd.launch import kernel, threads
from stagelm.simd.matrices import copy, nearest, scratch, share
from stagelm.simd.vectors import LANES, Array, hadamard, largest, load, maximum, splat, store, total

_CLEARLY = 1.15
_packed = WeakIdKeyDictionary()  # for a matrix of weights, oneDNN's copies of it and of its transpose


class Rounded(NamedTuple):
    values: Tensor  # [rows, features], in int8
    scales: Tensor  # [rows]


def rounded(
    x: Tensor, *, rotates: bool, factors: Tensor | None = None, levels: int = 127, carries: bool = False
) -> Rounded:
    """Rotated, or multiplied by a factor for each column; then to integers from `-levels` to `levels`.

    With `carries`, what is rounded away goes on to a later column. The gradient of logits needs that: it has
    thousands of values that are each too small for int8, and that together weigh as much as the large ones.
    """
    values, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    _round(threads(), x, _as_row(factors), rotates, carries, float(levels), values, scales)
    return Rounded(values, scales)


def restore(
    values: Tensor, scales: Tensor, out: Tensor, *, rotates: bool, factors: Tensor | None, adds: bool
) -> Tensor:
    """The way back: each row times its scale, and rotated or multiplied by a factor for each column."""
    _restore(threads(), values, scales.float(), _as_row(factors), rotates, adds, out)
    return out


def _as_row(factors: Tensor | None) -> Tensor:
    return torch.empty(0, 0, dtype=torch.float32) if factors is None else factors.float()[None]


@kernel
def _round(
    task: int,
    tasks: int,
    x: Array,
    factors: Array,
    rotates: int,
    carries: int,
    levels: float,
    values: Array,
    scales: Array,
) -> None:
    row = scratch(1, x.shape[1])
    for i in range(*share(task, tasks, len(x))):
        for j in range(0, x.shape[1], LANES):
            store(row, 0, j, load(x, i, j) * load(factors, 0, j) if len(factors) else load(x, i, j))
        if rotates:
            hadamard(row, 0)
        sizes, nothing = splat(1e-30), splat(0)
        for j in range(0, x.shape[1], LANES):
            value = load(row, 0, j)
            sizes = maximum(sizes, maximum(value, 0 - value))
            nothing += value * 0  # unless a value is not finite, which the scale must then pass on
        scales[i] = (largest(sizes) + total(nothing)) / (levels - 0.5 if carries else levels)
        inverse, carried = splat(1 / scales[i]), splat(0)
        for j in range(0, x.shape[1], LANES):
            value = load(row, 0, j) * inverse + carried
            store(values, i, j, value)
            if carries:
                carried = value - nearest(value)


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


# The matmul itself: `x @ weight.T`, or in the backward pass `x @ weight`

Product = Callable[[Tensor, Tensor, bool], Tensor]


def _signed(x: Tensor, weight: Tensor, is_backward: bool) -> Tensor:
    return torch._int_mm(x, weight if is_backward else weight.T)


def _unsigned(x: Tensor, weight: Tensor, is_backward: bool) -> Tensor:
    """Without VNNI only this is fast. It adds pairs of products in 16 bits, so the weights must keep to 7."""
    copies = _packed.setdefault(weight, {})
    if is_backward not in copies:
        matrix = (weight.T if is_backward else weight).contiguous()
        ones, zeros = torch.ones(len(matrix), dtype=torch.float32), torch.zeros(len(matrix), dtype=torch.long)
        copies[is_backward] = torch.ops.onednn.qlinear_prepack(matrix, list(x.shape)), ones, zeros
    shifted = x.view(torch.uint8) ^ 128
    return torch.ops.onednn.qlinear_pointwise(
        shifted, 1.0, 128, *copies[is_backward], None, 1.0, 0, torch.float32, "none", [], ""
    )


def weight_levels(product: Product | None) -> int:
    return 63 if product is _unsigned else 127


def fastest_product(dtype: torch.dtype) -> Product | None:
    """None if no way is both exact and clearly faster than a matmul in `dtype`."""
    return _exact_products().get(chosen(f"int8 in place of {dtype}", lambda: _time_products(dtype)))


def _factors() -> tuple[Tensor, Tensor]:
    """Inputs at their largest, and the signs of weights."""
    draws = torch.Generator().manual_seed(0)
    x, signs = (torch.randint(2, (256, 512), generator=draws, dtype=torch.int8) * 2 - 1 for _ in range(2))
    return x * 127, signs


@cache
def _exact_products() -> dict[str, Product]:
    x, signs = _factors()
    return {way.__name__: way for way in (_signed, _unsigned) if _is_exact(way, x[:32], signs * weight_levels(way))}


def _time_products(dtype: torch.dtype) -> str | None:
    (x, signs), exact = _factors(), _exact_products()
    ways = {name: partial(product, x, signs * weight_levels(product), False) for name, product in exact.items()}
    seconds = seconds_of(ways | {str(dtype): partial(matmul, x.to(dtype), signs.to(dtype).T)})
    return next((name for name in exact if _CLEARLY * seconds[name] < seconds[str(dtype)]), None)


def _is_exact(product: Product, x: Tensor, weight: Tensor) -> bool:
    try:
        return torch.equal(product(x, weight, False).double(), x.double() @ weight.double().T)
    except (RuntimeError, AttributeError):  # this build of PyTorch lacks it
        return False
