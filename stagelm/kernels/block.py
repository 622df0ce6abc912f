"""A Llama-style decoder block, on a prefix tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralDecoderLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from stagelm.attention import TreeMask, attend, window_of
from stagelm.batch import Batch, Example
from stagelm.kernels.elementwise import gated, rms_norm, rotate
from stagelm.kernels.projections import can_project, project
from stagelm.kernels.replacing import Kernel
from stagelm.simd.vectors import ACTIVATION_TYPES

# These compute the same but for biases, a window, and Qwen3's norms on queries and keys.
_BLOCKS = (LlamaDecoderLayer, MistralDecoderLayer, Qwen2DecoderLayer, Qwen3DecoderLayer)


def _fits(block: Any) -> bool:
    is_known = type(block) in _BLOCKS and block.mlp.config.hidden_act == "silu"
    return is_known and all(map(can_project, linear_layers(block)))


def _forward(block: Any, hidden: Tensor, *args: Any, **options: Any) -> Tensor:
    tree: Any = options.get("tree_mask")
    is_ours = tree and hidden.is_cpu and hidden.dtype in ACTIVATION_TYPES and tree.dtype in ACTIVATION_TYPES
    if not (is_ours and all(map(can_project, linear_layers(block)))):
        return type(block).forward(block, hidden, *args, **options)
    if block.gradient_checkpointing and block.training:  # Transformers does this within the `forward` that we replace
        return checkpoint(_on_tree, block, hidden, tree, options["position_embeddings"], use_reentrant=False)
    return _on_tree(block, hidden, tree, options["position_embeddings"])


def linear_layers(block: Any) -> list[Any]:
    attention, mlp = block.self_attn, block.mlp
    in_attention = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return [*in_attention, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _on_tree(block: Any, hidden: Tensor, tree: TreeMask, angles: tuple[Tensor, Tensor]) -> Tensor:
    attention, layers = block.self_attn, linear_layers(block)
    x = hidden.squeeze(0)  # [nodes, features]
    cos, sin = (part[0].float().contiguous() for part in angles)
    with torch.autocast("cpu", enabled=False):
        projected = project(rms_norm(x, block.input_layernorm, tree.dtype), layers[:3])
        query, key, value = (part.unflatten(1, (-1, attention.head_dim)) for part in projected)
        if hasattr(attention, "q_norm"):
            query = rms_norm(query.flatten(0, 1), attention.q_norm, tree.dtype).view_as(query)
            key = rms_norm(key.flatten(0, 1), attention.k_norm, tree.dtype).view_as(key)
        query, key = rotate(query, cos, sin, attention.scaling), rotate(key, cos, sin, 1.0)
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed = attend(query, key, value, tree, window_of(attention), dropout)
        x = x + project(mixed.flatten(1), layers[3:4])[0]
        gate, up = project(rms_norm(x, block.post_attention_layernorm, tree.dtype), layers[4:6])
        # The sum comes last, since FSDP's hook on a view would be lost if anything changed that in place.
        return x.unsqueeze(0) + project(gated(gate, up), layers[6:])[0].unsqueeze(0)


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
