"""The ways to attend over a tree, and the choice among them."""

import torch
from torch import Tensor
from torch.nn import functional

from stagelm import simd
from stagelm.attention import fused
from stagelm.attention.mask import TreeMask

_MANY_KEYS = 1024  # past this, keeping a block's scores for the backward pass costs too much memory


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: TreeMask,
    window: int | None,
    dropout: float,
    cap: float | None = None,
) -> Tensor:
    """All are [nodes, heads, head size], as is the result. The queries are scaled already."""
    tree.is_used = True
    if query.is_cpu and query.dtype in simd.TYPES and not dropout and not cap:
        return fused.attend(query, key, value, tree.tiles, window)
    blocks = tree.blocks
    mixed = attend_group(blocks.queries(query), blocks.keys(key), blocks.keys(value), blocks.bias(window), dropout, cap)
    return mixed.transpose(1, 2).flatten(0, 1)


def attend_group(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, cap: float | None) -> Tensor:
    """The inputs are [blocks, heads, nodes, head size]; several query heads may share a key head."""
    on_cpu, sharing = query.device.type == "cpu", query.shape[1] // key.shape[1]
    # On a CPU, SDPA on a block is slower than two matmuls, and several times so in bf16.
    if cap or (on_cpu and key.shape[2] <= _MANY_KEYS):
        return (functional.dropout(_probabilities(query, key, bias, cap), dropout) @ value).view(*query.shape[:3], -1)
    if sharing > 1 and not on_cpu:  # CUDA's fused kernels take a mask or shared heads, but not both
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    q, k, v, bias = (x.float() if on_cpu else x for x in (query, key, value, bias))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, bias, dropout, scale=1.0, enable_gqa=on_cpu and sharing > 1
    )
    return mixed.to(query.dtype)


def _probabilities(query: Tensor, key: Tensor, bias: Tensor, cap: float | None) -> Tensor:
    """The heads that share keys stand one below the other."""
    scores = query.reshape(*key.shape[:2], -1, query.shape[3]) @ key.mT
    scores = torch.tanh(scores / cap) * cap if cap else scores
    with torch.no_grad():  # adding a constant does not change the gradient
        scores.unflatten(2, (-1, bias.shape[2])).add_(bias.unsqueeze(2))
    return scores.softmax(-1)
