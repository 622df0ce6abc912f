"""Attention over a prefix tree, for stock Transformers models.

The function is registered with `AttentionInterface`. It takes effect when a forward pass is given a `TreeMask`, and
is ordinary SDPA otherwise, so the same model also generates.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from stagelm.batch import Batch

TREE_ATTENTION = "stagelm_tree"

_NARROW_BLOCK = 64  # up to this width a block is too little work for a call of its own
_EXPLICIT_KEYS = 1024  # past this, keeping all scores for the backward pass costs too much memory


@dataclass(frozen=True)
class TreeMask:
    """What every layer needs to know of a batch. Blocks are taken in groups, one call for each."""

    keys: Tensor  # the key nodes of all groups, flat
    biases: list[Tensor]  # for each group [blocks, 1, width, keys]: 0 for an ancestor, else -inf

    @classmethod
    def of(cls, batch: Batch, dtype: torch.dtype) -> Self:
        device = batch.tokens.device
        queries = torch.arange(len(batch.tokens), device=device).view(len(batch.key_counts), 1, -1, 1)
        if device.type != "cpu" or queries.shape[2] <= _NARROW_BLOCK:
            groups = [(queries, batch.block_keys)]
        else:
            groups = [(queries[[i]], batch.block_keys[[i], :count]) for i, count in enumerate(batch.key_counts)]
        biases = []
        for query, keys in groups:
            key = keys[:, None, None, :]
            visible = (key >= 0) & (key <= query) & (query < batch.ends[key])
            biases.append(torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf))
        return cls(torch.cat([keys.flatten() for _, keys in groups]).clamp(min=0), biases)


def hidden_states(decoder: nn.Module, batch: Batch) -> Tensor:
    """Run a decoder that uses `TREE_ATTENTION` over the batch. Returns [nodes, hidden]."""
    device = batch.tokens.device
    autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if autocast else next(decoder.parameters()).dtype
    output = decoder(
        input_ids=batch.tokens[None],
        position_ids=batch.positions[None],
        attention_mask=torch.zeros(1, 1, 1, 1, device=device),  # any 4-D mask stops Transformers building its own
        use_cache=False,
        tree_mask=TreeMask.of(batch, dtype),
    )
    return output.last_hidden_state[0]


def _tree_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_mask: TreeMask | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if tree_mask is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    biases = tree_mask.biases
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (x[0].transpose(0, 1).to(biases[0].dtype) for x in (query, key, value))  # [nodes, heads, size]
    key_counts = [bias.shape[0] * bias.shape[3] for bias in biases]
    queries = query.split([bias.shape[0] * bias.shape[2] for bias in biases])
    keys, values = (_select(x, tree_mask.keys).split(key_counts) for x in (key, value))
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for bias, *inputs in zip(biases, queries, keys, values, strict=True):
            q, k, v = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in inputs)
            outputs.append(_attend(q, k, v, bias, scale, kwargs.get("dropout", 0.0)))
    return torch.cat([output.transpose(1, 2) for output in outputs]).flatten(0, 1)[None], None


def _select(x: Tensor, nodes: Tensor) -> Tensor:
    """`index_select` is far faster on contiguous rows."""
    return x.flatten(1).index_select(0, nodes).unflatten(1, x.shape[1:])


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, dropout: float) -> Tensor:
    """Attention within one group; the inputs are [blocks, heads, nodes, head size]."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    if query.device.type != "cpu" or query.dtype != torch.bfloat16:
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    # On a CPU the backward pass of bf16 SDPA is several times slower than either of these.
    if key.shape[2] <= _EXPLICIT_KEYS:
        weights = torch.add(bias, query @ key.transpose(2, 3), alpha=scale).softmax(-1)
        return functional.dropout(weights, dropout) @ value
    wide = functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), bias.float(), dropout, scale=scale
    )
    return wide.to(query.dtype)


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
