"""A Llama-style decoder block on a prefix tree, as one autograd node whose kernel calls are replayed."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralDecoderLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from stagelm.attention import TreeMask, fused, window_of
from stagelm.attention.mask import Tiles
from stagelm.batch import Batch, Example
from stagelm.kernels import linear
from stagelm.kernels.elementwise import (
    Norm,
    add,
    bind_rotate,
    gated,
    gated_backward,
    rms_norm,
    rms_norm_backward,
    summed,
)
from stagelm.kernels.linear import Linear
from stagelm.kernels.projections import can_project, linear_of
from stagelm.kernels.replacing import Kernel
from stagelm.simd.replay import AutogradNode
from stagelm.simd.vectors import ACTIVATION_TYPES

# These compute the same but for biases, a window, and Qwen3's norms on queries and keys.
_BLOCKS = (LlamaDecoderLayer, MistralDecoderLayer, Qwen2DecoderLayer, Qwen3DecoderLayer)


def _fits(block: Any) -> bool:
    is_known = type(block) in _BLOCKS and block.mlp.config.hidden_act == "silu"
    return is_known and all(map(can_project, linear_layers(block)))


def _forward(block: Any, hidden: Tensor, *args: Any, **options: Any) -> Tensor:
    tree: Any = options.get("tree_mask")
    is_ours = tree and hidden.is_cpu and hidden.dtype in ACTIVATION_TYPES and tree.dtype in ACTIVATION_TYPES
    has_dropout = block.training and block.self_attn.attention_dropout
    if has_dropout or not (is_ours and all(map(can_project, linear_layers(block)))):
        return type(block).forward(block, hidden, *args, **options)
    if block.gradient_checkpointing and block.training:  # Transformers does this within the `forward` that we replace
        return checkpoint(_on_tree, block, hidden, tree, options["position_embeddings"], use_reentrant=False)
    return _on_tree(block, hidden, tree, options["position_embeddings"])


def linear_layers(block: Any) -> list[Any]:
    attention, mlp = block.self_attn, block.mlp
    in_attention = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return [*in_attention, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


class _Inputs(NamedTuple):
    """All that a block's passes depend on, but the hidden states."""

    layers: tuple[Linear, ...]
    norms: tuple[Norm, ...]  # before attention and before the MLP; and in Qwen3 of the queries and of the keys
    cos: Tensor  # [1, nodes, head size]
    sin: Tensor
    scaling: float
    tiles: Tiles
    window: int | None
    dtype: torch.dtype  # of the matmuls


def _on_tree(block: Any, hidden: Tensor, tree: TreeMask, angles: tuple[Tensor, Tensor]) -> Tensor:
    attention, tree.is_used = block.self_attn, True
    modules = [block.input_layernorm, block.post_attention_layernorm]
    if hasattr(attention, "q_norm"):
        modules += [attention.q_norm, attention.k_norm]
    layers, norms = tuple(map(linear_of, linear_layers(block))), tuple(map(Norm.of, modules))
    cos, sin = angles
    inputs = _Inputs(layers, norms, cos, sin, attention.scaling, tree.tiles, window_of(attention), tree.dtype)
    parameters = [*(weight for layer in layers for weight in layer.parameters()), *(norm.weight for norm in norms)]
    return _NODE(inputs, hidden.contiguous(), parameters)


def _forward_pass(inputs: _Inputs, hidden: Tensor, saved: list[Any]) -> Tensor:
    """`hidden` is [1, nodes, features]. What one pass over memory gives again is not saved."""
    layers, norms, dtype, x = inputs.layers, inputs.norms, inputs.dtype, hidden.squeeze(0)
    projected = linear.forward(rms_norm(x, norms[0], dtype), layers[:3], saved)
    query, key, value = (part.unflatten(1, (-1, inputs.cos.shape[2])) for part in projected)
    if norms[2:]:
        saved += [query, key]
        query, key = rms_norm(query, norms[2], dtype), rms_norm(key, norms[3], dtype)
    _rotate(query, key, inputs, 1)
    mixed = fused.forward(query, key, value, inputs.tiles, inputs.window, saved)
    [attended] = linear.forward(mixed.flatten(1), layers[3:4], saved)
    middle = add(x, attended, torch.empty_like(x))
    gate, up = linear.forward(rms_norm(middle, norms[1], dtype), layers[4:6], saved)
    [narrowed] = linear.forward(gated(gate, up), layers[6:], saved)
    saved += [hidden, mixed, middle, gate, up]
    return add(middle, narrowed, torch.empty_like(hidden))


def _backward_pass(inputs: _Inputs, gradient: Tensor, saved: list[Any]) -> list[Tensor | None]:
    """The gradients of the hidden states, of each layer's parameters, and of the norms."""
    layers, norms, dtype = inputs.layers, inputs.norms, inputs.dtype
    up, gate, middle, mixed, hidden = (saved.pop() for _ in range(5))
    grad_norms: list[Tensor | None] = [None] * len(norms)
    grad_gated, *grad_down = linear.backward([summed(gradient, dtype)], gated(gate, up), layers[6:], saved)
    normed = rms_norm(middle, norms[1], dtype)
    grad_normed, *grad_gate_up = linear.backward(gated_backward(grad_gated, gate, up), normed, layers[4:6], saved)
    gradient, grad_norms[1] = rms_norm_backward(grad_normed, middle, norms[1], gradient)
    grad_mixed, *grad_output = linear.backward([summed(gradient[None], dtype)], mixed.flatten(1), layers[3:4], saved)
    grad_query, *in_parts = fused.backward(grad_mixed.view_as(mixed), inputs.tiles, inputs.window, saved)
    grad_key, grad_value = (summed(parts, dtype) for parts in in_parts)
    _rotate(grad_query, grad_key, inputs, -1)
    if norms[2:]:
        grad_key, grad_norms[3] = rms_norm_backward(grad_key, saved.pop(), norms[3])
        grad_query, grad_norms[2] = rms_norm_backward(grad_query, saved.pop(), norms[2])
    grad_projected = [part.flatten(1) for part in (grad_query, grad_key, grad_value)]
    normed = rms_norm(hidden.squeeze(0), norms[0], dtype)
    goes_on = hidden.requires_grad or norms[0].weight.requires_grad
    grad_normed, *grad_attention = linear.backward(grad_projected, normed, layers[:3], saved, needs_input=goes_on)
    grad_hidden, grad_norms[0] = rms_norm_backward(grad_normed, hidden, norms[0], gradient) if goes_on else (None, None)
    return [grad_hidden, *grad_attention, *grad_output, *grad_gate_up, *grad_down, *grad_norms]


def _rotate(query: Tensor, key: Tensor, inputs: _Inputs, direction: int) -> None:
    cos, sin = inputs.cos[0].contiguous(), inputs.sin[0].contiguous()
    bind_rotate(query, cos, sin, inputs.scaling, direction)()
    bind_rotate(key, cos, sin, 1.0, direction)()


_NODE = AutogradNode(_forward_pass, _backward_pass)


def _probe(block: Any) -> tuple[Tensor, Tensor, Tensor]:
    """One row, which the block itself takes with eager attention. The residual would hide a fault, so it goes."""
    attention, length = block.self_attn, 32
    attention.config._attn_implementation = "eager"
    x = (0.1 * torch.randn(1, length, attention.config.hidden_size, dtype=torch.float32)).requires_grad_()
    turns = torch.randn(1, length, attention.head_dim // 2, dtype=torch.float32).repeat(1, 1, 2)
    angles = turns.cos(), turns.sin()
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window_of(attention) or length))
    mask = torch.where(visible, 0.0, -torch.inf).float()[None, None]
    tree = TreeMask(Batch.from_examples([Example(np.arange(length + 1), np.ones(length + 1, bool))]), torch.float32)
    return x, block(x, attention_mask=mask, position_embeddings=angles) - x, _on_tree(block, x, tree, angles) - x


KERNEL = Kernel("decoder block", _fits, _forward, _probe)
