"""What every layer's attention needs to know of a batch, worked out once."""

from collections.abc import Sequence
from functools import cache
from statistics import median_high

import torch
from torch import Tensor

from stagelm.attention.picks import Picks
from stagelm.batch import Batch

MANY_KEYS = 1024  # past this, keeping a block's scores for the backward pass costs too much memory
_NARROW_BLOCK = 64  # up to this width a block is too little work for a call of its own


class TreeMask:
    """Blocks are taken in groups, one call for each."""

    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        self.dtype, self.is_used = dtype, False
        device, counts = batch.tokens.device, batch.key_counts
        nodes = torch.arange(len(batch.tokens), device=device).view(len(counts), -1)
        queries, keys = [nodes], [batch.block_keys]  # for each group, [blocks, width] and [blocks, keys]
        self.causal_rows: CausalRows | None = None
        if device.type == "cpu":
            if nodes.shape[1] <= _NARROW_BLOCK:
                groups = _few_and_many_keys(counts)
            else:
                groups = [[i] for i in range(len(counts))]
            queries = [nodes[group] for group in groups]
            keys = [batch.block_keys[group, : max(counts[i] for i in group)] for group in groups]
            self.causal_rows = CausalRows(batch) if dtype == torch.float32 and _suits_rows(batch) else None
        self.queries, self.keys = Grouping(queries, len(batch.tokens)), Grouping(keys, len(batch.tokens))
        # For a window, each group's [blocks, 1, width, keys]. As a method, its cache would keep this mask alive.
        self.biases = cache(
            lambda window: [_bias(batch, *pair, window, dtype) for pair in zip(queries, keys, strict=True)]
        )


class Grouping:
    """The nodes that are each group's queries, or its keys."""

    def __init__(self, groups: list[Tensor], nodes: int) -> None:
        self._groups = groups  # each [blocks, width or keys]
        self.picks = cache(lambda heads: Picks.by_head(groups, heads, nodes))

    def spread(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From [nodes, heads, head size]: the rows of one group after another, and each group's view of them."""
        rows = self.picks(x.shape[1]).spread(x.flatten(0, 1))
        return rows, self.split(rows, x.shape[1])

    def split(self, rows: Tensor, heads: int) -> list[Tensor]:
        """[blocks, heads, width or keys, head size] for each group."""
        sizes = [group.numel() * heads for group in self._groups]
        parts = rows.split(sizes) if len(sizes) > 1 else [rows]  # even one part is copied in the backward pass
        return [
            part.view(len(group), heads, -1, rows.shape[1]) for part, group in zip(parts, self._groups, strict=True)
        ]

    def collect(self, rows: Tensor, heads: int) -> Tensor:
        """Back to [nodes, heads, head size], adding up the rows of one node."""
        return self.picks(heads).collect(rows).unflatten(0, (-1, heads))


def _bias(batch: Batch, queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """0 for an ancestor within the window, else -inf."""
    query, key = queries[:, None, :, None], keys[:, None, None, :]
    visible = (key >= 0) & (key <= query) & (query < batch.ends[key])
    if window:
        visible &= batch.positions[query] - batch.positions[key] < window
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _few_and_many_keys(counts: Sequence[int]) -> list[list[int]]:
    """Up to two groups of blocks, so that the usual block is not padded to the keys of the deepest."""
    usual = median_high(counts)
    groups = ([i for i, count in enumerate(counts) if (count > usual) == many] for many in (False, True))
    return [group for group in groups if group]


def _suits_rows(batch: Batch) -> bool:
    """Whether the examples are long and have little in common. Causal SDPA needs no mask, and skips more."""
    width = int(batch.positions.max()) + 1
    leaves = int((batch.ends[: batch.size] == torch.arange(1, batch.size + 1)).sum())
    scores_in_blocks = sum(batch.key_counts) * len(batch.tokens) / len(batch.key_counts)
    return width > MANY_KEYS and leaves * width**2 / 2 <= scores_in_blocks


class CausalRows:
    """A padded row for each leaf of the tree."""

    def __init__(self, batch: Batch) -> None:
        paths, places = batch.paths()
        self.width, self._to_nodes = paths.shape[1], Picks(places, paths.numel())
        self._to_rows = cache(lambda heads: Picks.by_head([paths], heads, len(batch.tokens)))

    def from_nodes(self, x: Tensor) -> Tensor:
        """[nodes, heads, head size] to [rows, heads, width, head size]."""
        _, heads, size = x.shape
        return self._to_rows(heads).spread(x.flatten(0, 1)).view(-1, heads, self.width, size)

    def to_nodes(self, x: Tensor) -> Tensor:
        return self._to_nodes.spread(x.transpose(1, 2).flatten(0, 1).flatten(1)).unflatten(1, (x.shape[1], -1))
