"""What every layer's attention needs to know of a batch, worked out once."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagelm.attention.visibility import ANY_DEPTH, Visibility
from stagelm.batch import Batch

TILE = 32  # queries; a batch's nodes are a multiple of it


class TreeMask:
    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        self._batch, self._device, self.dtype, self.is_used = batch.on_host, batch.tokens.device, dtype, False
        self._by_window: dict[int | None, Visibility] = {}

    @cached_property
    def tiles(self) -> "Tiles":
        ends, keys = self._batch.ends.numpy(), [np.zeros(0, np.int64)]
        for start in range(0, len(ends), TILE):
            keys.append(np.concatenate([keys[-1][ends[keys[-1]] > start], np.arange(start, start + TILE)]))
        counts = list(map(len, keys))
        places = torch.stack([torch.arange(len(ends)), self._batch.ends, self._batch.positions]).float()  # exact to 16M
        most_keys = 1 << max(counts).bit_length()
        all_keys = np.resize(np.concatenate(keys), 1 << sum(counts).bit_length())
        return Tiles(torch.from_numpy(all_keys), torch.tensor(counts).cumsum(0), places, most_keys)

    def visibility(self, window: int | None) -> Visibility:
        """A node is seen by its subtree, as far down as the window reaches."""
        if window not in self._by_window:
            depths, ends = self._batch.positions.numpy(), self._batch.ends.numpy()
            ranges = np.stack([np.arange(len(ends)), ends, depths, depths + (window or ANY_DEPTH)])
            self._by_window[window] = Visibility(depths, ranges, self._device)
        return self._by_window[window]


class Tiles(NamedTuple):
    """For the CPU's kernel. A tile's keys are the ancestors of its first node, and its own nodes.

    Sizes are rounded up, so that the kernel calls of one batch can be replayed for others.
    """

    keys: Tensor  # of one tile after the other
    bounds: Tensor  # of each tile's among them
    places: Tensor  # [3, nodes]: each node's number, the end of its subtree, and its depth
    most_keys: int
