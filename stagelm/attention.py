"""Attention over a prefix tree, for stock Transformers models.

The function is registered with `AttentionInterface`. It takes effect when a forward pass is given a `TreeMask`, and
is ordinary SDPA otherwise, so the same model also generates.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from stagelm.batch import Batch

TREE_ATTENTION = "stagelm_tree"

_NOT_SUPPORTED = ("s_aux", "sinks", "position_bias", "alibi", "indices")
_NARROW_BLOCK = 64  # up to this width a block is too little work for a call of its own
_EXPLICIT_KEYS = 1024  # past this, keeping all scores for the backward pass costs too much memory


class NoTreeError(Exception):
    """The model's attention needs something that this function does not give."""


class TreeMask:
    """What every layer needs to know of a batch. Blocks are taken in groups, one call for each."""

    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        self.dtype, self.is_used, self._batch = dtype, False, batch
        device = batch.tokens.device
        queries = torch.arange(len(batch.tokens), device=device).view(len(batch.key_counts), 1, -1, 1)
        if device.type != "cpu" or queries.shape[2] <= _NARROW_BLOCK:
            self._groups = [(queries, batch.block_keys)]
        else:
            self._groups = [(queries[[i]], batch.block_keys[[i], :count]) for i, count in enumerate(batch.key_counts)]
        self.keys = torch.cat([keys.flatten() for _, keys in self._groups]).clamp(min=0)  # of all groups, flat
        self._biases: dict[int | None, list[Tensor]] = {}

    def biases(self, window: int | None) -> list[Tensor]:
        """For each group [blocks, 1, width, keys]: 0 for an ancestor within the window, else -inf."""
        if window not in self._biases:
            self._biases[window] = [self._bias(query, keys[:, None, None, :], window) for query, keys in self._groups]
        return self._biases[window]

    def _bias(self, query: Tensor, key: Tensor, window: int | None) -> Tensor:
        visible = (key >= 0) & (key <= query) & (query < self._batch.ends[key])
        if window:
            visible &= self._batch.positions[query] - self._batch.positions[key] < window
        return torch.zeros_like(visible, dtype=self.dtype).masked_fill_(~visible, -torch.inf)


def hidden_states(decoder: Any, batch: Batch) -> Tensor:
    """[nodes, hidden]: as a tree if the decoder uses `TREE_ATTENTION`, and else by way of padded rows."""
    if decoder.config._attn_implementation != TREE_ATTENTION:
        rows, places = batch.as_rows()  # padding is on the right, where no real token sees it
        return decoder(input_ids=rows, use_cache=False).last_hidden_state.flatten(0, 1).index_select(0, places)
    device = batch.tokens.device
    autocast = torch.is_autocast_enabled(device.type)
    mask = TreeMask(batch, torch.get_autocast_dtype(device.type) if autocast else decoder.dtype)
    output = decoder(
        input_ids=batch.tokens[None],
        position_ids=batch.positions[None],
        attention_mask=torch.zeros(1, 1, 1, 1, device=device),  # any 4-D mask stops Transformers building its own
        use_cache=False,
        tree_mask=mask,
    )
    if not mask.is_used:
        raise NoTreeError("its attention cannot be replaced")
    return output.last_hidden_state[0]


def _tree_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_mask: TreeMask | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_mask is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if extra := [name for name in _NOT_SUPPORTED if options.get(name) is not None]:
        raise NoTreeError(f"its attention uses {extra[0]}")
    tree_mask.is_used = True
    biases = tree_mask.biases(options.get("sliding_window") or _window_in_config(module))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (x[0].transpose(0, 1).to(tree_mask.dtype) for x in (query, key, value))  # [nodes, heads, size]
    key_counts = [bias.shape[0] * bias.shape[3] for bias in biases]
    queries = query.split([bias.shape[0] * bias.shape[2] for bias in biases])
    keys, values = (_select(x, tree_mask.keys).split(key_counts) for x in (key, value))
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for bias, *inputs in zip(biases, queries, keys, values, strict=True):
            q, k, v = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in inputs)
            outputs.append(_attend(q, k, v, bias, scale, options.get("dropout", 0.0), options.get("softcap")))
    return torch.cat([output.transpose(1, 2) for output in outputs]).flatten(0, 1)[None], None


def _window_in_config(module: Any) -> int | None:
    """Some models leave their window to the mask, and do not tell the attention function."""
    kinds = getattr(module.config, "layer_types", None)
    is_sliding = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if is_sliding else None


def _select(x: Tensor, nodes: Tensor) -> Tensor:
    """`index_select` is far faster on contiguous rows."""
    return x.flatten(1).index_select(0, nodes).unflatten(1, x.shape[1:])


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, dropout: float, cap: float | None
) -> Tensor:
    """Attention within one group; the inputs are [blocks, heads, nodes, head size]."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    # On a CPU the backward pass of bf16 SDPA is several times slower than two matmuls, or than SDPA in fp32.
    slow_sdpa = query.device.type == "cpu" and query.dtype == torch.bfloat16
    if cap or (slow_sdpa and key.shape[2] <= _EXPLICIT_KEYS):
        scores = query @ key.transpose(2, 3)
        scores, scale = (torch.tanh(scores * (scale / cap)), cap) if cap else (scores, scale)
        return functional.dropout(torch.add(bias, scores, alpha=scale).softmax(-1), dropout) @ value
    q, k, v, bias = (x.float() if slow_sdpa else x for x in (query, key, value, bias))
    return functional.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale).to(query.dtype)


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
