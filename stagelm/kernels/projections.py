"""Linear layers that share an input, with or without LoRA, as one autograd node.

The input is cast or rounded once and saved once, and all parts of its gradient are added in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from stagelm.hardware import compute_dtype
from stagelm.kernels import dropout, int8
from stagelm.kernels.gemm import Factors
from stagelm.kernels.matmul import FEW_ROWS, bind_few_rows, matmul
from stagelm.kernels.packed import Float16Linear, Int8Linear, PackedLinear
from stagelm.kernels.replacing import Kernel
from stagelm.simd.vectors import ACTIVATION_TYPES

_ADAPTER = "default"


def _is_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear or isinstance(layer, PackedLinear)


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is LoraLinear
        and _is_linear(layer.base_layer)
        and list(layer.lora_A) == [_ADAPTER]
        and not layer.lora_variant
        and not layer.lora_bias[_ADAPTER]
    )


def can_project(layer: Any) -> bool:
    return _is_linear(layer) or (_is_plain_lora(layer) and not layer.merged)


def forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype = compute_dtype("cpu", x.dtype)
    if not (x.is_cpu and x.numel() and dtype in ACTIVATION_TYPES and can_project(layer)) or args or kwargs:
        return type(layer).forward(layer, x, *args, **kwargs)
    [output] = project(x.reshape(-1, x.shape[-1]).to(dtype), [layer])
    return output.view(*x.shape[:-1], -1)


def _probe(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(FEW_ROWS + 1, layer.in_features, dtype=torch.float32, requires_grad=True)
    return x, layer(x), forward(layer, x)


LORA_KERNEL = Kernel("LoRA layer", _is_plain_lora, forward, _probe)
LINEAR_KERNEL = Kernel("linear layer", lambda layer: type(layer) is nn.Linear, forward, probe=None)


@dataclass(frozen=True)
class _Settings:
    packed: PackedLinear | None
    scale: float = 0.0  # LoRA's
    dropout_p: float = 0.0

    @property
    def int8(self) -> Int8Linear | None:
        return self.packed if isinstance(self.packed, Int8Linear) else None

    def unpacked(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight if self.packed is None else self.packed.unpack(weight, dtype)


def project(x: Tensor, layers: Sequence[Any]) -> tuple[Tensor, ...]:
    """Each layer's output for `x` [nodes, features], in the type of `x`."""
    weights, settings = [], []
    for layer in layers:
        base: Any = layer.base_layer if type(layer) is LoraLinear else layer
        packed = base if isinstance(base, PackedLinear) else None
        weights += [base.weight if packed is None else packed.values, base.bias]
        if x.shape[1] != (base.weight.shape[1] if packed is None else packed.in_features):
            raise RuntimeError(f"{base} cannot take an input of {x.shape[1]} features.")
        if base is layer or layer.disable_adapters:
            weights += [None, None]
            settings.append(_Settings(packed))
        else:
            dropping = layer.lora_dropout[_ADAPTER]
            dropout_p = getattr(dropping, "p", 0.0) if dropping.training else 0.0
            weights += [layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight]
            settings.append(_Settings(packed, layer.scaling[_ADAPTER] / (1 - dropout_p), dropout_p))
    with torch.autocast("cpu", enabled=False):
        return _Project.apply(x.contiguous(), settings, *weights)


class _Project(torch.autograd.Function):
    """Takes four tensors for each layer: weight, bias, and LoRA's `down` and `up`. The last three may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: list[_Settings], *weights: Any) -> tuple[Tensor, ...]:
        outputs, saved = [], [x]
        input_type = next((setting.int8.input_type for setting in settings if setting.int8), None)
        rounded = int8.rounded(x, input_type, rotates=True) if input_type and x.shape[0] > FEW_ROWS else None
        for i, setting in enumerate(settings):
            weight, bias, down, up = weights[4 * i : 4 * i + 4]
            kept: Any = dropout.draw_kept(x, setting.dropout_p) if setting.dropout_p else None
            narrow: Any = None if down is None else matmul(_dropped(x, kept), down.T, factor=setting.scale)
            output = _times_weight(x, rounded, weight, setting, None if down is None else (narrow, up.T))
            outputs.append(output if bias is None else output.add_(bias))
            saved += [weight, down, up, narrow, kept]
        ctx.settings = settings
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        grad_x: Tensor | None = None
        grad_weights: list[Tensor | None] = []
        for i, (given, setting) in enumerate(zip(gradients, ctx.settings, strict=True)):
            gradient, (weight, down, up, narrow, kept) = given.contiguous(), saved[5 * i : 5 * i + 5]
            needs_weight, needs_bias = ctx.needs_input_grad[2 + 4 * i : 4 + 4 * i]
            grad_weight = matmul(gradient.T, x, dtype=torch.float32) if needs_weight else None
            grad_down = grad_up = low_rank = None
            if down is not None:
                low_rank = matmul(gradient, up, factor=setting.scale), down
                grad_up = matmul(gradient.T, narrow, dtype=torch.float32)
                grad_down = matmul(low_rank[0].T, _dropped(x, kept), dtype=torch.float32)
            grad_weights += [grad_weight, gradient.sum(0) if needs_bias else None, grad_down, grad_up]
            if ctx.needs_input_grad[0]:
                grad_x = _back_through_weight(gradient, weight, setting, grad_x, low_rank if kept is None else None)
                if low_rank and kept is not None:
                    grad_x.addcmul_(matmul(*low_rank), kept)
        return grad_x, None, *grad_weights


def _dropped(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else x * kept


def _times_weight(
    x: Tensor, rounded: int8.Rounded | None, weight: Tensor, setting: _Settings, plus: Factors | None
) -> Tensor:
    layer = setting.int8
    if layer and rounded:
        output = x.new_empty(x.shape[0], weight.shape[0])
        return int8.multiply(output, rounded, weight.T, rotates=False, factors=layer.scales, plus=plus)
    if x.shape[0] > FEW_ROWS:
        return matmul(x, setting.unpacked(weight, x.dtype).T, plus=plus)
    if not isinstance(setting.packed, Int8Linear | Float16Linear):  # which the kernel reads as they are
        weight = setting.unpacked(weight, x.dtype).to(x.dtype).contiguous()
    output = x.new_empty(x.shape[0], weight.shape[0])
    bind_few_rows(x, weight, layer.scales if layer else None, output)()
    return matmul(*plus, output) if plus else output


def _back_through_weight(
    gradient: Tensor, weight: Tensor, setting: _Settings, added: Tensor | None, plus: Factors | None
) -> Tensor:
    layer = setting.int8
    if not (layer and layer.input_type):
        return matmul(gradient, setting.unpacked(weight, gradient.dtype), added, plus=plus)
    grad_x = gradient.new_empty(gradient.shape[0], layer.in_features) if added is None else added
    if layer.is_head:
        int8.back_through_head(gradient, weight, layer.scales, grad_x, adds=added is not None)
        return matmul(*plus, grad_x) if plus else grad_x
    rounded = int8.rounded(gradient, layer.input_type, rotates=False, factors=layer.scales)
    return int8.multiply(grad_x, rounded, weight, rotates=True, adds=added is not None, plus=plus)
