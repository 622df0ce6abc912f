"""Copying rows to where attention needs them, and adding up their gradients."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional


class Picks:
    """Which of `count` rows to pick, and the reverse: for each row, where it was put. A negative pick is padding."""

    def __init__(self, picks: Tensor, count: int) -> None:
        self._picks = picks.clamp(min=0)
        ordered, self.uses = picks.sort(stable=True)
        self._first_uses = torch.searchsorted(ordered, torch.arange(-1, count, device=picks.device).clamp(min=0))
        self._first_uses[:1].zero_()  # a first bag collects the padding

    @classmethod
    def by_head(cls, keys: Tensor, heads: int, nodes: int) -> Self:
        """Picks from [nodes * heads] the rows of [blocks, heads, keys], given the nodes [blocks, keys]."""
        head = torch.arange(heads, device=keys.device)[:, None]
        return cls((keys[:, None] * heads + head).flatten(), nodes * heads)

    def spread(self, x: Tensor) -> Tensor:
        return _Spread.apply(x, self)

    def collect(self, x: Tensor) -> Tensor:
        """For each row, the sum over the places where it was put."""
        return functional.embedding_bag(self.uses, x, self._first_uses, mode="sum")[1:]


class _Spread(torch.autograd.Function):
    """`index_select`, whose own backward pass sorts the picks anew in each layer, or on a GPU adds in no set order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, picks: Picks) -> Tensor:
        ctx.picks = picks
        return x.index_select(0, picks._picks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.picks.collect(gradient), None
