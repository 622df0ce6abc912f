"""The nearest vectors, by cosine, in time that grows little faster than their number."""

import math

import torch
from torch import Tensor

from stagelm.decisions.scope import centroids

_ALL_PAIRS = 30_000  # vectors; more are searched by cluster
_PROBED = 3
_AT_ONCE = 1 << 24  # pairs


def nearest(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[queries, count]: cosines from the highest, and places among the keys. None is its own, if both are one tensor.

    Where there are too few, the cosines are -1.
    """
    cosines, places = torch.full((len(queries), count), -1.0), torch.zeros(len(queries), count, dtype=torch.long)
    for asking, members in _clusters(queries, keys):
        candidates = keys[members].T
        for part in asking.split(max(_AT_ONCE // len(members), 1)):
            found = queries[part] @ candidates
            if queries is keys:
                found[torch.arange(len(part)), torch.searchsorted(members, part)] = -1
            best = found.topk(min(count, len(members)))
            cosines[part, : len(members)], places[part, : len(members)] = best.values, members[best.indices]
    return cosines, places


def _clusters(queries: Tensor, keys: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Some queries, and the keys that they are compared with."""
    if len(keys) <= _ALL_PAIRS:
        return [(torch.arange(len(queries)), torch.arange(len(keys)))]
    count = math.isqrt(len(keys)) // 4
    centres = centroids(keys[:: max(len(keys) // (100 * count), 1)], count)
    near = (keys @ centres.T).topk(min(_PROBED, len(centres))).indices
    own = near[:, 0] if queries is keys else (queries @ centres.T).argmax(1)
    return [((own == i).nonzero()[:, 0], (near == i).any(1).nonzero()[:, 0]) for i in own.unique()]
