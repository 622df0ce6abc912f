"""Linear layers, with or without LoRA, each as one autograd node."""

from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from stagelm.hardware import compute_dtype
from stagelm.kernels import linear
from stagelm.kernels.linear import Linear
from stagelm.kernels.matmul import FEW_ROWS
from stagelm.kernels.packed import Int8Linear, PackedLinear
from stagelm.kernels.replacing import Kernel
from stagelm.simd.replay import AutogradNode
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
    return project(x.reshape(-1, x.shape[-1]).to(dtype), layer).view(*x.shape[:-1], -1)


def _probe(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(FEW_ROWS + 1, layer.in_features, dtype=torch.float32, requires_grad=True)
    return x, layer(x), forward(layer, x)


LORA_KERNEL = Kernel("LoRA layer", _is_plain_lora, forward, _probe)
LINEAR_KERNEL = Kernel("linear layer", lambda layer: type(layer) is nn.Linear, forward, probe=None)


def linear_of(layer: Any) -> Linear:
    base: Any = layer.base_layer if type(layer) is LoraLinear else layer
    if not isinstance(base, PackedLinear):
        found = Linear(base.weight, base.bias)
    elif isinstance(base, Int8Linear):
        found = Linear(
            base.values,
            base.bias,
            unpack=None if base.input_type else base.unpack,
            int8_scales=base.scales,
            input_type=base.input_type,
            is_head=base.is_head,
        )
    else:
        found = Linear(base.values, base.bias, unpack=base.unpack)
    if base is layer or layer.disable_adapters:
        return found
    dropping = layer.lora_dropout[_ADAPTER]
    dropout_p = getattr(dropping, "p", 0.0) if dropping.training else 0.0
    down, up = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    return found._replace(down=down, up=up, scale=layer.scaling[_ADAPTER] / (1 - dropout_p), dropout_p=dropout_p)


def project(x: Tensor, layer: Any) -> Tensor:
    """The layer's output for `x` [nodes, features], in the type of `x`."""
    found = linear_of(layer)
    if x.shape[1] != (layer.in_features if found.unpack else found.weight.shape[1]):
        raise RuntimeError(f"{layer} cannot take an input of {x.shape[1]} features.")
    return _NODE.in_python(found, x.contiguous(), found.parameters())


def _forward_pass(layer: Linear, x: Tensor, saved: list[Any]) -> Tensor:
    [output] = linear.forward(x, [layer], saved)
    saved.append(x)
    return output


def _backward_pass(layer: Linear, gradient: Tensor, saved: list[Any]) -> list[Any]:
    x = saved.pop()
    return linear.backward([gradient], x, [layer], saved, needs_input=x.requires_grad)


_NODE = AutogradNode(_forward_pass, _backward_pass)
