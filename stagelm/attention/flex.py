"""Attention on a GPU by FlexAttention, which skips the blocks that a mask hides and keeps no scores."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from stagelm.attention.visibility import Visibility

_MOST_KERNELS = 256  # one for each bucket, kind of head and mode; past PyTorch's usual 8 it would build the square


@cache
def kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def attend(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, cap: float | None) -> Tensor:
    """All are [nodes, heads, head size]."""

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert cap
        return torch.tanh(score / cap) * cap

    by_head = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    options = {"score_mod": capped if cap else None, "block_mask": visibility.block_mask}
    with torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS):
        return kernel()(*by_head, **options, scale=1.0, enable_gqa=True).squeeze(0).transpose(0, 1)
