"""Which query sees which key, in a form that grows with their number and not with its square."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from stagelm.batch import Ids, block_width
from stagelm.hardware import placed

ANY_DEPTH = 1 << 30
FLEX_BLOCK = 128

_KEY_STEP = 32  # a CPU plans each new matmul shape afresh


class Visibility:
    """Each key is seen by one range of the queries, and among those by one range of depths. Every query sees some key.

    All is worked out on the host.

    Args:
        depths: [queries].
        ranges: [4, keys]: the first query, the query past the last, the least depth, and the depth past the greatest.
        device: That of the queries.
    """

    def __init__(self, depths: Ids, ranges: Ids, device: torch.device) -> None:
        self._depths, self._ranges, self._device = depths, ranges, device
        self.width = math.gcd(block_width(int(depths.max()) + 1), len(depths))  # of a block of queries, for SDPA

    @cached_property
    def sees(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Takes the places of queries and of keys."""
        depths, first, stop, least, too_deep = (
            placed(array.astype(np.int32), self._device) for array in (self._depths, *self._ranges)
        )

        def sees(query: Tensor, key: Tensor) -> Tensor:
            depth = depths[query]
            return (first[key] <= query) & (query < stop[key]) & (least[key] <= depth) & (depth < too_deep[key])

        return sees

    @cached_property
    def block_keys(self) -> Tensor:
        """[blocks, keys]: those that each block of queries may see, and then others, which it does not."""
        first, stop = self._ranges[:2]
        starts = np.arange(0, len(self._depths), self.width)[:, None]
        is_needed = (first < starts + self.width) & (starts < stop)
        most = is_needed.sum(1).max()
        keys = np.argsort(~is_needed, axis=1, kind="stable")[:, : most + -most % _KEY_STEP]
        return placed(np.ascontiguousarray(keys), self._device)

    @cached_property
    def block_mask(self) -> BlockMask:
        """For FlexAttention: the blocks of keys that each block of queries sees in part, and those it sees whole."""
        depths, starts = self._depths.reshape(-1, FLEX_BLOCK), np.arange(0, len(self._depths), FLEX_BLOCK)[:, None]
        shallowest, deepest = depths.min(1)[:, None], depths.max(1)[:, None]
        first, stop, least, too_deep = self._ranges.reshape(4, -1, FLEX_BLOCK)
        any_seen = (first.min(1) < starts + FLEX_BLOCK) & (starts < stop.max(1))
        any_seen &= (least.min(1) <= deepest) & (shallowest < too_deep.max(1))
        all_seen = (first.max(1) <= starts) & (starts + FLEX_BLOCK <= stop.min(1))
        all_seen &= (least.max(1) <= shallowest) & (deepest < too_deep.min(1))
        counts, blocks, whole_counts, whole_blocks = (
            placed(table.astype(np.int32)[None, None], self._device)
            for chosen in (any_seen & ~all_seen, all_seen)
            for table in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
        )
        sees = self.sees
        return BlockMask.from_kv_blocks(
            counts, blocks, whole_counts, whole_blocks, FLEX_BLOCK, lambda batch, head, query, key: sees(query, key)
        )
