"""Whether a text is unlike all that a Decider was trained on.

That goes by how far its vector is from the nearest cluster of training rows, and by how unsure the model is of it.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from stagelm.decisions.labels import canonical

FLAGGED = 0.05  # of ordinary texts
FEWEST_ROWS = 10  # that are held out, to set the limit by

_NAMES = {"out of scope", "outofscope", "oos", "out of domain", "ood", "off topic", "offtopic"}
_MOST_CLUSTERS, _ROWS_OF_A_CLUSTER = 1024, 4
_ROUNDS = 8
_WEIGHTS = (1.0, 0.75)  # of the distance and of the doubt, each in its standard deviations


def is_out_of_scope(label: str) -> bool:
    return canonical(label) in _NAMES


def centroids(vectors: Tensor, count: int) -> Tensor:
    """Of k-means by cosine. It may find fewer."""
    centres = vectors[torch.linspace(0, len(vectors) - 1, count).long()]
    for _ in range(_ROUNDS):
        nearest = torch.cat([(part @ centres.T).argmax(1) for part in vectors.split(_MOST_CLUSTERS)])
        sums = torch.zeros_like(centres).index_add_(0, nearest, vectors)
        centres = functional.normalize(sums[sums.norm(dim=1) > 0])
    return centres


def clusters_of(vectors: Tensor) -> Tensor:
    """As they are stored, in 16 bits."""
    return centroids(vectors, min(math.ceil(len(vectors) / _ROWS_OF_A_CLUSTER), _MOST_CLUSTERS)).half()


def distances(vectors: Tensor, clusters: Tensor) -> Tensor:
    return 1 - (vectors @ clusters.float().T).amax(1) if len(clusters) else vectors.new_zeros(len(vectors))


def signs(distance: Tensor, confidence: Tensor) -> Tensor:
    """[rows, 2]. A row with several questions has a confidence of NaN, and goes by its distance alone."""
    return torch.stack([distance.double(), -confidence.double().logit(1e-6)], 1)


@dataclass(frozen=True)
class Limit:
    """Beyond it lie one in twenty of the held-out rows that are in scope."""

    means: Tensor
    weights: Tensor
    highest: float = math.inf

    @classmethod
    def of(cls, signs: Tensor) -> Self | None:
        if len(signs) < FEWEST_ROWS:
            return None
        means = signs.nanmean(0).nan_to_num()
        spreads = (signs - means).square().nanmean(0).sqrt()
        weights = torch.where(spreads > 1e-9, torch.tensor(_WEIGHTS) / spreads, 0)
        scores = cls(means, weights).scores(signs).sort().values
        rank = min(math.ceil((1 - FLAGGED) * (len(scores) + 1)), len(scores))
        return cls(means, weights, float(scores[rank - 1]))

    def scores(self, signs: Tensor) -> Tensor:
        return (signs - self.means).nan_to_num() @ self.weights

    def flags(self, signs: Tensor) -> Tensor:
        return self.scores(signs) > self.highest
