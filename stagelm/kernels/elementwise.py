"""RMSNorm, SwiGLU, rotary embedding and sums, each in one pass over memory."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagelm.simd.launch import Absent, Bound, inner, kernel, threads
from stagelm.simd.matrices import clear, exp, share
from stagelm.simd.vectors import LANES, Array, load, splat, store, total

_FEW_VALUES = 1 << 14  # too few to be worth a second thread


def tasks_for(x: Tensor) -> int:
    return 1 if x.numel() < _FEW_VALUES else threads()


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, module: Any) -> "Norm":
        return cls(module.weight, float(module.variance_epsilon))


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Over the last dimension. The result is in `dtype`, ready for the matmuls that follow."""
    out = torch.empty_like(x, dtype=dtype)
    bind_rms_norm(x, norm, out)()
    return out


def bind_rms_norm(x: Tensor, norm: Norm, out: Tensor) -> Bound:
    return _rms_norm.bind(tasks_for(x), _rows(x), norm.weight.contiguous()[None], norm.epsilon, _rows(out))


def rms_norm_backward(
    gradient: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The input's gradient, with `residual` added, and the weight's."""
    tasks, added = tasks_for(x), Absent(x.dtype, 2) if residual is None else _rows(residual)
    grad_x, parts = torch.empty_like(x), x.new_empty(tasks, 1, x.shape[-1], dtype=torch.float32)
    weight = norm.weight.contiguous()[None]
    _rms_norm_backward(tasks, _rows(x), weight, norm.epsilon, _rows(gradient), added, _rows(grad_x), parts)
    return grad_x, summed(parts, torch.float32)[0] if norm.weight.requires_grad else None


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


@inner
def _inverse_rms(x: Array, i: int, epsilon: float) -> Any:
    squares = splat(0)
    for j in range(0, x.shape[1], LANES):
        squares += load(x, i, j) * load(x, i, j)
    return splat(1 / np.sqrt(total(squares) / x.shape[1] + epsilon))


@kernel
def _rms_norm(task: int, tasks: int, x: Array, weight: Array, epsilon: float, out: Array) -> None:
    for i in range(*share(task, tasks, len(x))):
        scale = _inverse_rms(x, i, epsilon)
        for j in range(0, x.shape[1], LANES):
            store(out, i, j, load(x, i, j) * scale * load(weight, 0, j))


@kernel
def _rms_norm_backward(
    task: int,
    tasks: int,
    x: Array,
    weight: Array,
    epsilon: float,
    gradient: Array,
    residual: Array,
    grad_x: Array,
    grad_weights: Array,
) -> None:
    grad_weight = grad_weights[task]
    clear(grad_weight)
    for i in range(*share(task, tasks, len(x))):
        scale, along = _inverse_rms(x, i, epsilon), splat(0)
        for j in range(0, x.shape[1], LANES):
            product = load(gradient, i, j) * load(x, i, j) * scale
            store(grad_weight, 0, j, load(grad_weight, 0, j) + product)
            along += product * load(weight, 0, j)
        lengthening = scale * (total(along) / x.shape[1])  # the part that would only change the length
        for j in range(0, x.shape[1], LANES):
            value = (load(gradient, i, j) * load(weight, 0, j) - load(x, i, j) * lengthening) * scale
            store(grad_x, i, j, value + load(residual, i, j) if len(residual) else value)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    bind_gated(gate, up, out)()
    return out


def bind_gated(gate: Tensor, up: Tensor, out: Tensor) -> Bound:
    return _gated.bind(tasks_for(gate), gate, up, out)


def gated_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """It overwrites `gradient`."""
    grad_up = torch.empty_like(gradient)
    _gated_backward(tasks_for(gate), gate, up, gradient, grad_up)
    return gradient, grad_up


@kernel
def _gated(task: int, tasks: int, gate: Array, up: Array, out: Array) -> None:
    for i in range(*share(task, tasks, len(gate))):
        for j in range(0, gate.shape[1], LANES):
            x = load(gate, i, j)
            store(out, i, j, x * load(up, i, j) / (1 + exp(0 - x)))


@kernel
def _gated_backward(task: int, tasks: int, gate: Array, up: Array, gradient: Array, grad_up: Array) -> None:
    for i in range(*share(task, tasks, len(gate))):
        for j in range(0, gate.shape[1], LANES):
            x = load(gate, i, j)
            sigmoid = 1 / (1 + exp(0 - x))
            passed = load(gradient, i, j) * sigmoid
            store(gradient, i, j, passed * load(up, i, j) * (1 + x - x * sigmoid))
            store(grad_up, i, j, passed * x)


def bind_rotate(x: Tensor, cos: Tensor, sin: Tensor, factor: float, direction: int = 1) -> Bound:
    """Rotary embedding of `x` [nodes, heads, size] in place, times `factor`. Its gradient turns the other way."""
    return _rotate.bind(tasks_for(x), x.view(-1, x.shape[2]), cos, sin, float(factor), direction)


@kernel
def _rotate(task: int, tasks: int, x: Array, cos: Array, sin: Array, factor: float, direction: int) -> None:
    heads, half = len(x) // len(cos), x.shape[1] // 2
    first, second = x[:, :half], x[:, half:]
    for node in range(*share(task, tasks, len(cos))):
        for j in range(0, half, LANES):
            c, s = load(cos, node, j) * factor, load(sin, node, j) * (factor * direction)
            for i in range(node * heads, (node + 1) * heads):
                a, b = load(first, i, j), load(second, i, j)
                store(first, i, j, a * c - b * s)
                store(second, i, j, b * c + a * s)


def add(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    _add(tasks_for(a), _rows(a), _rows(b), _rows(out))
    return out


@kernel
def _add(task: int, tasks: int, a: Array, b: Array, out: Array) -> None:
    for i in range(*share(task, tasks, len(a))):
        for j in range(0, a.shape[1], LANES):
            store(out, i, j, load(a, i, j) + load(b, i, j))


def summed(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """Over the first dimension."""
    if len(parts) == 1 and parts.dtype == dtype:
        return parts[0]
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    _sum(tasks_for(out), parts.flatten(2), out.flatten(1))
    return out


@kernel
def _sum(task: int, tasks: int, parts: Array, out: Array) -> None:
    for i in range(*share(task, tasks, len(out))):
        rows = parts[:, i]
        for j in range(0, out.shape[1], LANES):
            value = splat(0)
            for part in range(len(rows)):
                value += load(rows, part, j)
            store(out, i, j, value)
