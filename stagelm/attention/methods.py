"""The ways to attend over a tree, and the choice among them."""

import logging
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stagelm import hardware, ranks
from stagelm.attention import flex, fused
from stagelm.attention.mask import TreeMask
from stagelm.attention.visibility import FLEX_BLOCK, Visibility
from stagelm.batch import Batch, Example
from stagelm.errors import is_out_of_memory, printable
from stagelm.simd.vectors import ACTIVATION_TYPES

log = logging.getLogger(__name__)

_MANY_KEYS = 1024  # past this, a CPU's SDPA is faster than two matmuls
_SCORES_AT_ONCE = 1 << 25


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
    if query.is_cpu and query.dtype in ACTIVATION_TYPES and not dropout and not cap:
        return fused.attend(query, key, value, tree.tiles, window)
    return attend_visible(query, key, value, tree.visibility(window), dropout, cap)


def attend_visible(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, dropout: float = 0.0, cap: float | None = None
) -> Tensor:
    """As `attend`, for any queries and keys."""
    if hardware.is_gpu(query.device) and not dropout and hardware.fast_paths_are_on():
        shapes = tuple(x.shape[1:] for x in (query, key, value))
        if _flex_works(query.device, query.dtype, shapes, cap, query.requires_grad or value.requires_grad):
            return flex.attend(query, key, value, visibility, cap)
    return _in_blocks(query, key, value, visibility, dropout, cap)


@cache
def _flex_works(
    device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], cap: float | None, learning: bool
) -> bool:
    """It needs Triton, and a card with enough shared memory for the heads. So it is tried once, on two blocks."""
    if device.type == "cuda" and not hardware.has_native_bf16("cuda"):  # before Ampere, Triton has no tensor cores
        return False
    rows = [np.r_[np.zeros(100, np.int64), np.full(79, token)] for token in (1, 2)]
    batch = Batch.from_examples([Example(row, np.ones(len(row), bool)) for row in rows])
    # The hooks hide this from activation checkpointing, which would expect it again in the backward pass.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.set_grad_enabled(learning), unseen:
        visibility, draw = TreeMask(batch.to(device), dtype).visibility(None), torch.Generator().manual_seed(0)
        drawn = [torch.randn(2 * FLEX_BLOCK, *shape, generator=draw) * shape[-1] ** -0.25 for shape in shapes]
        query, key, value = inputs = [hardware.placed(x.to(dtype), device).requires_grad_(learning) for x in drawn]

        def results(mixed: Tensor) -> Tensor:
            gradients = torch.autograd.grad(mixed.float().square().sum(), inputs) if learning else ()
            return torch.cat([x.flatten().float() for x in (mixed.detach(), *gradients)])

        try:
            actual = results(flex.attend(query, key, value, visibility, cap))
            expected = results(_in_blocks(query, key, value, visibility, 0.0, cap))
            fault = "" if (actual - expected).norm() <= 0.05 * expected.norm() else "its results differ from SDPA's"
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            fault = f"it fails with {printable(repr(error), 200)}"
    if fault and ranks.is_first():
        log.warning(f"FlexAttention is not used, and attention is slower: {fault}")
    return not fault


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, dropout: float, cap: float | None
) -> Tensor:
    """Each block of queries against a copy of its keys. Of many blocks, nothing is kept for the backward pass."""
    places = torch.arange(len(query), device=query.device).view(-1, visibility.width)
    keys, sees = visibility.block_keys, visibility.sees

    def attend_blocks(query: Tensor, key: Tensor, value: Tensor, places: Tensor, keys: Tensor) -> Tensor:
        is_seen = sees(places[:, None, :, None], keys[:, None, None, :])
        bias = torch.zeros_like(is_seen, dtype=query.dtype).masked_fill_(~is_seen, -torch.inf)
        key, value = (x.index_select(0, keys.flatten()).unflatten(0, keys.shape).transpose(1, 2) for x in (key, value))
        return attend_group(query.transpose(1, 2), key, value, bias, dropout, cap).transpose(1, 2).flatten(0, 1)

    size = max(_SCORES_AT_ONCE // (visibility.width * keys.shape[1] * query.shape[1]), 1)
    groups = list(zip(query.unflatten(0, places.shape).split(size), places.split(size), keys.split(size), strict=True))
    run = attend_blocks if len(groups) == 1 else partial(checkpoint, attend_blocks, use_reentrant=False)
    return torch.cat([run(queries, key, value, *where) for queries, *where in groups])


def attend_group(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, cap: float | None) -> Tensor:
    """The inputs are [blocks, heads, nodes, head size]; several query heads may share a key head."""
    on_cpu, sharing = query.is_cpu, query.shape[1] // key.shape[1]
    # On a CPU, SDPA on a block is slower than two matmuls, and several times so in bf16.
    if cap or (on_cpu and key.shape[2] <= _MANY_KEYS):
        return (functional.dropout(_probabilities(query, key, bias, cap), dropout) @ value).view(*query.shape[:3], -1)
    if sharing > 1 and not on_cpu:  # CUDA's fused kernels take a mask or shared heads, but not both
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    q, k, v, bias = (x.float() if on_cpu else x for x in (query, key, value, bias))
    with hardware.attention_for_any_shape(query.device):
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
