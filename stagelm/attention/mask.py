"""What every layer's attention needs to know of a batch, worked out once."""

from functools import cached_property

import numpy as np
import torch

from stagelm.attention.visibility import ANY_DEPTH, Visibility
from stagelm.batch import Batch

TILE = 32  # queries; a batch's nodes are a multiple of it


class TreeMask:
    def __init__(self, batch: Batch, dtype: torch.dtype) -> None:
        self._batch, self._device, self.dtype, self.is_used = batch.on_host, batch.tokens.device, dtype, False
        self._by_window: dict[int | None, Visibility] = {}

    @cached_property
    def tiles(self) -> "Tiles":
        return Tiles(self._batch)

    def visibility(self, window: int | None) -> Visibility:
        """A node is seen by its subtree, as far down as the window reaches."""
        if window not in self._by_window:
            depths, ends = self._batch.positions.numpy(), self._batch.ends.numpy()
            ranges = np.stack([np.arange(len(ends)), ends, depths, depths + (window or ANY_DEPTH)])
            self._by_window[window] = Visibility(depths, ranges, self._device)
        return self._by_window[window]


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
