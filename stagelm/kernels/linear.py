"""The forward and backward pass of linear layers that share an input, with or without LoRA.

The input is rounded once, and all parts of its gradient are added in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagelm.kernels import dropout, int8
from stagelm.kernels.elementwise import add
from stagelm.kernels.gemm import Factors, is_fastest
from stagelm.kernels.matmul import FEW_ROWS, bind_few_rows, matmul


class Linear(NamedTuple):
    weight: Tensor  # as it is held
    bias: Tensor | None
    down: Any = None  # LoRA's two weights
    up: Any = None
    unpack: Callable[[Tensor, torch.dtype], Tensor] | None = None  # if a matmul cannot take the weight as it is
    int8_scales: Tensor | None = None
    input_type: torch.dtype | None = None  # what inputs are rounded to, for a matmul in int8
    is_head: bool = False
    scale: float = 0.0  # LoRA's
    dropout_p: float = 0.0

    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.down, self.up

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.unpack(self.weight, dtype) if self.unpack else self.weight


def forward(x: Tensor, layers: Sequence[Linear], saved: list[Any]) -> list[Tensor]:
    """Each layer's output for `x` [nodes, features], in its type. It pushes onto `saved` what `backward` pops."""
    input_type = next((layer.input_type for layer in layers if layer.input_type), None)
    rounded = int8.rounded(x, input_type, rotates=True) if input_type and x.shape[0] > FEW_ROWS else None
    outputs, adapters = [], list[Any]()
    for layer in layers:
        kept = dropout.draw_kept(x, layer.dropout_p) if layer.dropout_p else None
        narrow = None if layer.down is None else matmul(_dropped(x, kept), layer.down.T, factor=layer.scale)
        output = _times_weight(x, rounded, layer, None if narrow is None else (narrow, layer.up.T))
        outputs.append(output if layer.bias is None else add(output, layer.bias.contiguous().expand_as(output), output))
        adapters += [narrow, kept]
    saved += reversed(adapters)
    return outputs


def backward(
    gradients: Sequence[Tensor], x: Tensor, layers: Sequence[Linear], saved: list[Any], needs_input: bool = True
) -> list[Any]:
    """The gradient of the input, and then those of each layer's `parameters`."""
    grad_x, grad_parameters = None, list[Any]()
    for gradient, layer in zip(gradients, layers, strict=True):
        narrow, kept = saved.pop(), saved.pop()
        grad_weight = matmul(gradient.T, x, dtype=torch.float32) if layer.weight.requires_grad else None
        grad_bias = gradient.sum(0) if layer.bias is not None and layer.bias.requires_grad else None
        grad_down = grad_up = low_rank = None
        if narrow is not None:
            low_rank = matmul(gradient, layer.up, factor=layer.scale), layer.down
            grad_up = matmul(gradient.T, narrow, dtype=torch.float32)
            grad_down = matmul(low_rank[0].T, _dropped(x, kept), dtype=torch.float32)
        grad_parameters += [grad_weight, grad_bias, grad_down, grad_up]
        if needs_input:
            grad_x = _back_through_weight(gradient, layer, grad_x, low_rank if kept is None else None)
            if low_rank and kept is not None:
                grad_x.addcmul_(matmul(*low_rank), kept)
    return [grad_x, *grad_parameters]


def _dropped(x: Tensor, kept: Tensor | None) -> Tensor:
    return x if kept is None else x * kept


def _times_weight(x: Tensor, rounded: int8.Rounded | None, layer: Linear, plus: Factors | None) -> Tensor:
    weight = layer.weight
    if layer.input_type and rounded:
        output = x.new_empty(x.shape[0], weight.shape[0])
        return int8.multiply(output, rounded, weight.T, rotates=False, factors=layer.int8_scales, plus=plus)
    if x.shape[0] > FEW_ROWS and layer.int8_scales is not None and is_fastest(x.dtype):
        return int8.multiply_unrounded(x, weight.T, layer.int8_scales, plus)
    if x.shape[0] > FEW_ROWS:
        return matmul(x, layer.unpacked(x.dtype).T, plus=plus)
    if weight.dtype not in (torch.int8, torch.float16):  # which the kernel reads as they are
        weight = layer.unpacked(x.dtype).to(x.dtype)
    output = x.new_empty(x.shape[0], weight.shape[0])
    bind_few_rows(x, weight.contiguous(), layer.int8_scales, output)()
    return matmul(*plus, output) if plus else output


def _back_through_weight(gradient: Tensor, layer: Linear, added: Tensor | None, plus: Factors | None) -> Tensor:
    weight, scales = layer.weight, layer.int8_scales
    if scales is None or not layer.input_type:
        return matmul(gradient, layer.unpacked(gradient.dtype), added, plus=plus)
    grad_x = gradient.new_empty(gradient.shape[0], weight.shape[1]) if added is None else added
    if layer.is_head:
        int8.back_through_head(gradient, weight, scales, grad_x, adds=added is not None)
        return matmul(*plus, grad_x) if plus else grad_x
    rounded = int8.rounded(gradient, layer.input_type, rotates=False, factors=scales)
    return int8.multiply(grad_x, rounded, weight, rotates=True, adds=added is not None, plus=plus)
