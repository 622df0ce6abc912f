"""Transformers copies its whole cache for each new token. For many long rows that costs more than the matmuls."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from stagelm.hardware import fast_paths_are_on

_SPARE = 64  # positions


def make_roomy(cache: Any) -> None:
    """Let the plain layers of a filled cache grow in place. Other kinds of layer stay as they are."""
    if not fast_paths_are_on():
        return
    for i, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[i] = _RoomyLayer(layer)


class _RoomyLayer(DynamicLayer):
    """Its keys and values are the first positions of larger tensors."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        vars(self).update(vars(filled))
        self._stores = [self.keys, self.values]  # each [rows, heads, positions, size]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if end > self._stores[0].shape[2]:
            self._stores = [_with_room(held, end + _SPARE) for held in (self.keys, self.values)]
        self._show(end)
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the rows that change their place are copied."""
        sources = beam_idx.to(self.keys.device)
        if len(sources) > len(self.keys):
            self._stores = [store[sources] for store in self._stores]
        else:
            [moved] = (sources != torch.arange(len(sources), device=sources.device)).nonzero(as_tuple=True)
            for held in (self.keys, self.values):
                held.index_copy_(0, moved, held[sources[moved]])
            self._stores = [store[: len(sources)] for store in self._stores]
        self._show(self.get_seq_length())

    def _show(self, length: int) -> None:
        self.keys, self.values = (store[:, :, :length] for store in self._stores)


def _with_room(held: Tensor, positions: int) -> Tensor:
    """The spare positions stay unwritten: many rows end before them, and a page costs time only once it is touched."""
    rows, heads, length, size = held.shape
    store = held.new_empty(rows, heads, positions, size)
    store[:, :, :length] = held
    return store
