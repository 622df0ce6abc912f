"""Running a stock Transformers model on a prefix tree.

The function is registered with `AttentionInterface`. It takes effect when a forward pass is given a `TreeMask`, and
is ordinary SDPA otherwise, so the same model also generates.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from stagelm.attention.mask import TreeMask
from stagelm.attention.methods import attend, attend_group
from stagelm.batch import Batch
from stagelm.hardware import compute_dtype

TREE_ATTENTION = "stagelm_tree"

_NOT_SUPPORTED = ("s_aux", "sinks", "position_bias", "alibi", "indices")


class NoTreeError(Exception):
    """The model's attention needs something that this function does not give."""


def hidden_states(decoder: Any, batch: Batch) -> Tensor:
    """[nodes, hidden]: as a tree if the decoder uses `TREE_ATTENTION`, and else by way of padded rows."""
    if decoder.config._attn_implementation != TREE_ATTENTION:
        paths, places = batch.paths()
        rows = batch.tokens[paths.clamp(min=0)]  # padding is on the right, where no real token sees it
        states = decoder(input_ids=rows, use_cache=False).last_hidden_state
        return states.to(rows.device).flatten(0, 1).index_select(0, places)
    device = batch.tokens.device
    mask = TreeMask(batch, compute_dtype(device.type, decoder.dtype))
    output = decoder(
        input_ids=batch.tokens[None],
        position_ids=batch.positions[None],
        attention_mask=torch.zeros(1, 1, 1, 1, device=device),  # any 4-D mask stops Transformers building its own
        use_cache=False,
        tree_mask=mask,
    )
    if not mask.is_used:
        raise NoTreeError("its attention cannot be replaced")
    return output.last_hidden_state.squeeze(0)


@torch.compiler.disable  # its loops depend on the batch, and its work is in a few large kernels anyway
def _tree_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_mask: TreeMask | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_mask is None and options.get("softcap"):
        return _soft_capped(query, key, value, attention_mask, options), None
    if tree_mask is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    extra = [name for name in _NOT_SUPPORTED if options.get(name) is not None]
    if extra:
        raise NoTreeError(f"its attention uses {extra[0]}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (x.squeeze(0).transpose(0, 1).to(tree_mask.dtype) for x in (query, key, value))
    window = options.get("sliding_window") or window_of(module)
    with torch.autocast(query.device.type, enabled=False):
        mixed = attend(
            query * scale, key, value, tree_mask, window, options.get("dropout", 0.0), options.get("softcap")
        )
    return mixed.unsqueeze(0), None


def _soft_capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Ordinary rows, for Gemma 2, whose cap on the scores SDPA cannot apply. No mask stands for a causal one."""
    queries, keys = query.shape[2], key.shape[2]
    if mask is None:
        mask = query.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    dtype = compute_dtype(query.device.type, query.dtype)
    bias = torch.where(mask, 0, torch.finfo(dtype).min / 2).to(dtype) if mask.dtype == torch.bool else mask
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    return attend_group(scaled, key, value, bias, options.get("dropout", 0.0), options["softcap"]).transpose(1, 2)


def window_of(module: nn.Module) -> int | None:
    """From the config, since some models leave their window to the mask and do not tell the attention function."""
    kinds = getattr(module.config, "layer_types", None)
    is_sliding = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if is_sliding else None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
