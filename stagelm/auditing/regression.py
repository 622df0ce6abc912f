"""For each text, what all the other texts predict of it: kernel ridge regression, with each row left out in turn.

The kernel adds how alike two texts are in meaning to how alike they are in wording. Nyström's method keeps the time in
proportion to the rows, and leaving a row out has a closed form.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from torch import Tensor

_LANDMARKS = 2500
_WORDING = 0.4  # its share of the kernel
_RIDGE = 0.4
_ROWS_AT_ONCE = 2000
_MOST_TOGETHER = 25_000  # rows


def blocks(rows: int) -> list[Tensor]:
    """A large file is dealt out at random, and each part is judged by itself."""
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return list(order.tensor_split(math.ceil(rows / _MOST_TOGETHER) or 1))


def wording(texts: Sequence[str]) -> Any:
    """Sparse rows of length 1: TF-IDF of words and their pairs, and of runs of three and four letters."""
    kinds: list[dict[str, Any]] = [{"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (3, 4)}]
    counts = (HashingVectorizer(**kind, alternate_sign=False, norm=None, dtype=np.float32) for kind in kinds)
    parts = [TfidfTransformer(sublinear_tf=True).fit_transform(kind.transform(texts)) for kind in counts]
    return sparse.hstack(parts, format="csr", dtype=np.float32) / np.float32(math.sqrt(2))


class LeaveOneOut:
    """The texts come in a random order, since the first are the landmarks."""

    def __init__(self, texts: Sequence[str], vectors: Tensor) -> None:
        words = wording(texts)
        landmarks, parts = words[:_LANDMARKS].T.tocsr(), []
        for start in range(0, len(texts), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            meaning = (2 * (vectors[rows] @ vectors[:_LANDMARKS].T - 1)).exp()
            parts.append(meaning.lerp(torch.from_numpy((words[rows] @ landmarks).toarray()).float(), _WORDING))
        kernel = torch.cat(parts)
        square = kernel[:_LANDMARKS].double()
        root = torch.linalg.cholesky(square + 1e-3 * torch.eye(len(square))).float()
        self._features = torch.linalg.solve_triangular(root.T, kernel, upper=True, left=False)

    def predict(self, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """[rows, outputs]. A row of less weight has less say about the others."""
        features, weights = self._features, torch.ones(len(targets), 1) if weights is None else weights[:, None]
        gram = ((features * weights).T @ features).double() + _RIDGE * torch.eye(features.shape[1])
        white = torch.linalg.solve_triangular(torch.linalg.cholesky(gram).float().T, features, upper=True, left=False)
        leverage = white.square().sum(1, keepdim=True) * weights
        return (white @ (white.T @ (targets * weights)) - leverage * targets) / (1 - leverage)
