"""LoRA's two narrow matmuls with its dropout, on a few rows at a time, so that each input is read only once."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from stagelm.simd.launch import inner, kernel, threads
from stagelm.simd.matrices import copy, multiply, scratch, share, transpose
from stagelm.simd.vectors import LANES, Array, load, store

_ROWS = 32


def draw_kept(x: Tensor, dropout_p: float) -> Tensor:
    """1 for each element of `x` that is kept, else 0: a random stretch of one long series of independent draws.

    On a CPU, fresh random numbers for every element of every layer cost as much as all the matmuls.
    """
    if not dropout_p:
        return x.new_empty(0, 0, dtype=torch.int8)
    length = 1 << max(x.numel().bit_length() + 1, 22)
    start = int(torch.randint(length - x.numel(), ()))
    return _series(length, dropout_p)[start : start + x.numel()].view(x.shape)


@lru_cache(maxsize=8)
def _series(length: int, dropout_p: float) -> Tensor:
    return torch.from_numpy(np.random.default_rng(length).random(length, np.float32) >= dropout_p).to(torch.int8)


def add(output: Tensor, x: Tensor, kept: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Add the adapter's part to `output`. Returns [rows, rank]: what lies between its two matmuls."""
    narrow = x.new_empty(len(x), len(down), dtype=torch.float32)
    _forward(threads(), x, kept, down.float().contiguous(), up.float().contiguous(), float(scale), narrow, output)
    return narrow


def gradients(
    gradient: Tensor, x: Tensor, kept: Tensor, down: Tensor, up: Tensor, scale: float, narrow: Tensor, grad_x: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `down` and `up`. That of `x` is added to `grad_x`, unless this has no rows."""
    tasks, weights = threads(), (down.float().contiguous(), up.float().contiguous())
    grad_down, grad_up = narrow.new_zeros(tasks, *down.shape), narrow.new_zeros(tasks, *up.T.shape)
    _backward(tasks, gradient, x, kept, *weights, float(scale), narrow, grad_x, grad_down, grad_up)
    return grad_down.sum(0), grad_up.sum(0).T


@inner
def _take(rows: Array, x: Array, kept: Array, start: int) -> None:
    for i in range(len(rows)):
        for j in range(0, x.shape[1], LANES):
            value = load(x, start + i, j)
            store(rows, i, j, value * load(kept, start + i, j) if len(kept) else value)


@inner
def _scaled_transpose(x: Array, scale: float) -> Array:
    turned = scratch(x.shape[1], len(x))
    transpose(turned, x)
    for i in range(len(turned)):
        for j in range(0, len(x), LANES):
            store(turned, i, j, load(turned, i, j) * scale)
    return turned


@kernel
def _forward(
    task: int, tasks: int, x: Array, kept: Array, down: Array, up: Array, scale: float, narrow: Array, output: Array
) -> None:
    first, last = share(task, tasks, len(x))
    inputs, narrowing, widening = scratch(_ROWS, x.shape[1]), _scaled_transpose(down, scale), _scaled_transpose(up, 1.0)
    for start in range(first, last, _ROWS):
        stop = min(start + _ROWS, last)
        _take(inputs[: stop - start], x, kept, start)
        multiply(narrow[start:stop], inputs, narrowing, 0)
        multiply(output[start:stop], narrow[start:stop], widening, 1)


@kernel
def _backward(
    task: int,
    tasks: int,
    gradient: Array,
    x: Array,
    kept: Array,
    down: Array,
    up: Array,
    scale: float,
    narrow: Array,
    grad_x: Array,
    grad_down: Array,
    grad_up: Array,
) -> None:
    first, last = share(task, tasks, len(x))
    wide, grad_output, between = scratch(_ROWS, x.shape[1]), scratch(_ROWS, len(up)), scratch(_ROWS, len(down))
    for start in range(first, last, _ROWS):
        count = min(_ROWS, last - start)
        inputs, grad_narrow = wide[:count], between[:count]
        for i in range(count):
            copy(grad_output, i, gradient, start + i)
        multiply(grad_up[task], narrow[start : start + count].T, grad_output, 1)
        multiply(grad_narrow, grad_output, up, 0)
        for i in range(count):
            for j in range(0, len(down), LANES):
                store(grad_narrow, i, j, load(grad_narrow, i, j) * scale)
        _take(inputs, x, kept, start)
        multiply(grad_down[task], grad_narrow.T, inputs, 1)
        if len(grad_x):
            multiply(inputs, grad_narrow, down, 0)
            for i in range(count):
                for j in range(0, x.shape[1], LANES):
                    part = load(inputs, i, j) * load(kept, start + i, j) if len(kept) else load(inputs, i, j)
                    store(grad_x, start + i, j, load(grad_x, start + i, j) + part)
