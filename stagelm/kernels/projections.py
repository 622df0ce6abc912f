"""Linear layers that share an input, with or without LoRA, as one autograd node.

The input is cast once and saved once, LoRA's output and all input gradients are added within their matmuls, and
a dropout mask takes no memory of its own.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn import functional

from stagelm.hardware import compute_dtype
from stagelm.kernels.replacing import Kernel

_ADAPTER = "default"


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is LoraLinear
        and type(layer.base_layer) is nn.Linear
        and list(layer.lora_A) == [_ADAPTER]
        and not layer.lora_variant
        and not layer.lora_bias[_ADAPTER]
    )


def can_project(layer: Any) -> bool:
    return type(layer) is nn.Linear or (_is_plain_lora(layer) and not layer.merged)


def _lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.device.type != "cpu" or args or kwargs or not torch.is_grad_enabled() or not can_project(layer):
        return type(layer).forward(layer, x, *args, **kwargs)
    [output] = project(x.flatten(0, -2).to(compute_dtype("cpu", layer.base_layer.weight.dtype)), [layer])
    return output.unflatten(0, x.shape[:-1])


def _probe(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(8, layer.in_features, dtype=torch.float32, requires_grad=True)
    return x, layer(x), _lora_forward(layer, x)


KERNEL = Kernel("LoRA layer", _is_plain_lora, _lora_forward, _probe)


def project(x: Tensor, layers: Sequence[Any]) -> tuple[Tensor, ...]:
    """Each layer's output for `x` [nodes, features], in the type of `x`."""
    weights, settings = [], []
    for layer in layers:
        base = getattr(layer, "base_layer", layer)
        if base is layer or layer.disable_adapters:
            weights += [base.weight, base.bias, None, None]
            settings.append((0.0, 0.0))
        else:
            dropout = layer.lora_dropout[_ADAPTER]
            dropout_p = getattr(dropout, "p", 0.0) if dropout.training else 0.0
            weights += [base.weight, base.bias, layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight]
            settings.append((layer.scaling[_ADAPTER] / (1 - dropout_p), dropout_p))
    with torch.autocast("cpu", enabled=False):
        return _Project.apply(x.contiguous(), settings, *weights)


def draw_kept(x: Tensor, dropout_p: float) -> Tensor:
    """1 for each element of `x` that is kept, else 0: a random stretch of one long series of independent draws.

    On a CPU, fresh random numbers for every element of every layer cost as much as all the matmuls.
    """
    length = 1 << max(x.numel().bit_length() + 1, 22)
    start = int(torch.randint(length - x.numel(), ()))
    return _series(length, dropout_p, x.dtype)[start : start + x.numel()].view_as(x)


@lru_cache(maxsize=8)
def _series(length: int, dropout_p: float, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.random.default_rng(length).random(length, np.float32) >= dropout_p).to(dtype)


class _Project(torch.autograd.Function):
    """Takes four tensors for each layer: weight, bias, and LoRA's `down` and `up`. The last three may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: list[tuple[float, float]], *weights: Any) -> tuple[Tensor, ...]:
        outputs, saved = [], [x]
        for i, (scale, dropout_p) in enumerate(settings):
            cast: list[Any] = [w if w is None else w.to(x.dtype) for w in weights[4 * i : 4 * i + 4]]
            weight, bias, down, up = cast
            output = functional.linear(x, weight, bias)
            narrow: Any = None
            kept: Any = draw_kept(x, dropout_p) if dropout_p else None
            if down is not None:
                narrow = functional.linear(x * kept if dropout_p else x, down).mul_(scale)
                output.addmm_(narrow, up.T)
            outputs.append(output)
            saved += [weight, down, up, narrow, kept]
        ctx.settings = settings
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        of_x: Any = None
        of_weights: list[Tensor | None] = []
        for i, (gradient, (scale, dropout_p)) in enumerate(zip(gradients, ctx.settings, strict=True)):
            weight, down, up, narrow, kept = saved[5 * i : 5 * i + 5]
            needs_weight, needs_bias = ctx.needs_input_grad[2 + 4 * i : 4 + 4 * i]
            of_weights += [gradient.T @ x if needs_weight else None, gradient.sum(0) if needs_bias else None]
            if down is None:
                of_weights += [None, None]
            else:
                of_narrow = (gradient @ up).mul_(scale)
                of_weights += [of_narrow.T @ (x * kept if dropout_p else x), (narrow.T @ gradient).T]
            if not ctx.needs_input_grad[0]:
                continue
            of_x = gradient @ weight if of_x is None else of_x.addmm_(gradient, weight)
            if dropout_p:
                of_x.addcmul_(of_narrow @ down, kept)
            elif down is not None:
                of_x.addmm_(of_narrow, down)
        return of_x, None, *of_weights
