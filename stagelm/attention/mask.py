"""What every layer's attention needs to know of a batch, worked out once."""

from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from stagelm.attention.picks import Picks
from stagelm.batch import Batch

TILE = 32  # queries; a batch's nodes are a multiple of it


class TreeMask:
    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        self._batch, self.dtype, self.is_used = batch, dtype, False

    @cached_property
    def tiles(self) -> "Tiles":
        return Tiles(self._batch)

    @cached_property
    def blocks(self) -> "Blocks":
        return Blocks(self._batch, self.dtype)


class Tiles:
    """For the CPU's kernel. A tile's keys are the ancestors of its first node, and its own nodes."""

    def __init__(self, batch: Batch) -> None:
        ends, keys = batch.ends.numpy(), [np.zeros(0, np.int64)]
        for start in range(0, len(ends), TILE):
            keys.append(np.concatenate([keys[-1][ends[keys[-1]] > start], np.arange(start, start + TILE)]))
        counts = list(map(len, keys))
        self.keys, self.bounds = torch.from_numpy(np.concatenate(keys)), torch.tensor(counts).cumsum(0)
        self.most_keys = max(counts)
        self.places = torch.stack([torch.arange(len(ends)), batch.ends, batch.positions]).float()  # exact to 16M


class Blocks:
    """For PyTorch's kernels: the batch's blocks, with equally many keys."""

    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        count, keys = len(batch.tokens), batch.block_keys
        self._keys = keys  # [blocks, keys]
        # As methods, their caches would keep this object alive.
        self._picks = cache(lambda heads: Picks.by_head(keys, heads, count))
        self.bias = cache(lambda window: _bias(batch, window, dtype))

    def queries(self, x: Tensor) -> Tensor:
        """[nodes, heads, head size] to [blocks, heads, width, head size]."""
        return x.unflatten(0, (len(self._keys), -1)).transpose(1, 2)

    def keys(self, x: Tensor) -> Tensor:
        """[nodes, heads, head size] to [blocks, heads, keys, head size]."""
        _, heads, size = x.shape
        return self._picks(heads).spread(x.flatten(0, 1)).view(len(self._keys), heads, -1, size)


def _bias(batch: Batch, window: int | None, dtype: torch.dtype) -> Tensor:
    """[blocks, 1, width, keys]: 0 for an ancestor within the window, else -inf."""
    query = torch.arange(len(batch.tokens), device=batch.tokens.device).view(len(batch.block_keys), 1, -1, 1)
    key = batch.block_keys[:, None, None, :]
    visible = (key >= 0) & (key <= query) & (query < batch.ends[key])
    if window:
        visible &= batch.positions[query] - batch.positions[key] < window
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
