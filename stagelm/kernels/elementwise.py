"""RMSNorm, SwiGLU and rotary embedding, each in one pass over memory, and with only its inputs saved."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm.simd.launch import Bound, inner, kernel, threads
from stagelm.simd.matrices import exp, share
from stagelm.simd.vectors import LANES, Array, load, splat, store, total

_FEW_VALUES = 1 << 14  # too few to be worth a second thread


def tasks_for(x: Tensor) -> int:
    return 1 if x.numel() < _FEW_VALUES else threads()


def rms_norm(x: Tensor, norm: Any, dtype: torch.dtype) -> Tensor:
    """`x` is [rows, features]. The result is in `dtype`, ready for the matmuls that follow."""
    return _RmsNorm.apply(x.contiguous(), norm.weight, norm.variance_epsilon, dtype)


def bind_rms_norm(x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> Bound:
    return _rms_norm.bind(tasks_for(x), x, weight.float()[None], float(epsilon), out)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        out, ctx.epsilon = torch.empty_like(x, dtype=dtype), float(epsilon)
        bind_rms_norm(x, weight, epsilon, out)()
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        tasks = tasks_for(x)
        grad_x, grad_weight = torch.empty_like(x), x.new_zeros(tasks, len(weight), dtype=torch.float32)
        _rms_norm_backward(tasks, x, weight.float()[None], ctx.epsilon, gradient.contiguous(), grad_x, grad_weight)
        return grad_x, grad_weight.sum(0) if ctx.needs_input_grad[1] else None, None, None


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
    task: int, tasks: int, x: Array, weight: Array, epsilon: float, gradient: Array, grad_x: Array, grad_weight: Array
) -> None:
    for i in range(*share(task, tasks, len(x))):
        scale, along = _inverse_rms(x, i, epsilon), splat(0)
        for j in range(0, x.shape[1], LANES):
            product = load(gradient, i, j) * load(x, i, j) * scale
            store(grad_weight, task, j, load(grad_weight, task, j) + product)
            along += product * load(weight, 0, j)
        lengthening = scale * (total(along) / x.shape[1])  # the part that would only change the length
        for j in range(0, x.shape[1], LANES):
            store(grad_x, i, j, (load(gradient, i, j) * load(weight, 0, j) - load(x, i, j) * lengthening) * scale)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return _Gated.apply(gate, up)


def bind_gated(gate: Tensor, up: Tensor, out: Tensor) -> Bound:
    return _gated.bind(tasks_for(gate), gate, up, out)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        out = torch.empty_like(gate)
        bind_gated(gate, up, out)()
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        _gated_backward(tasks_for(gate), gate, up, gradient.contiguous(), grad_gate, grad_up)
        return grad_gate, grad_up


@kernel
def _gated(task: int, tasks: int, gate: Array, up: Array, out: Array) -> None:
    for i in range(*share(task, tasks, len(gate))):
        for j in range(0, gate.shape[1], LANES):
            x = load(gate, i, j)
            store(out, i, j, x * load(up, i, j) / (1 + exp(0 - x)))


@kernel
def _gated_backward(
    task: int, tasks: int, gate: Array, up: Array, gradient: Array, grad_gate: Array, grad_up: Array
) -> None:
    for i in range(*share(task, tasks, len(gate))):
        for j in range(0, gate.shape[1], LANES):
            x = load(gate, i, j)
            sigmoid = 1 / (1 + exp(0 - x))
            passed = load(gradient, i, j) * sigmoid
            store(grad_gate, i, j, passed * load(up, i, j) * (1 + x - x * sigmoid))
            store(grad_up, i, j, passed * x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, factor: float) -> Tensor:
    """Rotary embedding of `x` [nodes, heads, size], times `factor`. `cos` and `sin` are [nodes, size]."""
    return _Rotate.apply(x, cos, sin, factor)


def bind_rotate(x: Tensor, cos: Tensor, sin: Tensor, factor: float, out: Tensor, direction: int = 1) -> Bound:
    """`out` may be `x`."""
    return _rotate.bind(tasks_for(x), x.flatten(0, 1), cos, sin, float(factor), direction, out.flatten(0, 1))


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, factor: float) -> Tensor:
        out, ctx.factor = x.new_empty(x.shape), factor
        bind_rotate(x, cos, sin, factor, out)()
        ctx.save_for_backward(cos, sin)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, (cos, sin) = gradient.new_empty(gradient.shape), ctx.saved_tensors
        bind_rotate(gradient.contiguous(), cos, sin, ctx.factor, grad_x, direction=-1)()
        return grad_x, None, None, None


@kernel
def _rotate(task: int, tasks: int, x: Array, cos: Array, sin: Array, factor: float, direction: int, out: Array) -> None:
    heads, half = len(x) // len(cos), x.shape[1] // 2
    first, second, out_first, out_second = x[:, :half], x[:, half:], out[:, :half], out[:, half:]
    for node in range(*share(task, tasks, len(cos))):
        for j in range(0, half, LANES):
            c, s = load(cos, node, j) * factor, load(sin, node, j) * (factor * direction)
            for i in range(node * heads, (node + 1) * heads):
                a, b = load(first, i, j), load(second, i, j)
                store(out_first, i, j, a * c - b * s)
                store(out_second, i, j, b * c + a * s)
