"""A metric's value on some rows, its 95% interval, and whether two models differ by more than noise.

Where each row is right or wrong, the interval is Wilson's and the test is McNemar's exact one. Otherwise rows are
resampled: a percentile bootstrap, and a paired permutation test. SciPy is imported only then, since it is slow to load.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stagelm.evaluation.metrics import Array, Counts, Metric, ratio
from stagelm.generation.answers import Answer

_RESAMPLES = 2000
_AT_ONCE = 1 << 20  # rows, over the resamples of a batch


@dataclass(frozen=True)
class Score:
    value: float
    low: float | None  # None if one row is all there is to resample
    high: float | None
    rows: int


class Counted:
    """What a metric counts in each of some rows, without those that it does not apply to."""

    def __init__(self, metric: Metric, counts: Sequence[Counts]) -> None:
        self.metric, self.counts = metric, counts
        self.rows = [row for row in counts if row]
        self._places: dict[Hashable, int] = {}
        entries = [(i, self._place(key), values) for i, row in enumerate(self.rows) for key, values in row.items()]
        self._row, self._class = (np.array([entry[side] for entry in entries], int) for side in (0, 1))
        self._values = np.array([entry[2] for entry in entries], float)  # [entries, counts]

    @classmethod
    def of(cls, metric: Metric, answers: Sequence[Answer]) -> "Counted":
        return cls(metric, [metric.count(answer) for answer in answers])

    def _place(self, key: Hashable) -> int:
        return self._places.setdefault(key, len(self._places))

    def value(self) -> float:
        return float(self._of_rows(np.arange(len(self.rows))))

    def _of_rows(self, picks: Any, axis: int = -1) -> Array:
        """`picks` is [..., rows], with repeats."""
        draws, rows = picks.reshape(-1, picks.shape[-1]).astype(int), len(self.rows)
        times = np.bincount((draws + rows * np.arange(len(draws))[:, None]).ravel(), minlength=len(draws) * rows)
        sums = (self._by_row @ times.reshape(-1, rows).T).T.reshape(len(draws), len(self._places), -1)
        return self.metric.combine(sums).reshape(picks.shape[:-1])

    @cached_property
    def _by_row(self) -> Any:
        """[classes * counts, rows], and sparse."""
        from scipy.sparse import csr_array

        counts = self._values.shape[1]
        places = (self._class[:, None] * counts + np.arange(counts)).ravel(), self._row.repeat(counts)
        return csr_array((self._values.ravel(), places), shape=(len(self._places) * counts, len(self.rows)))

    def _are_right(self) -> Any:
        """None unless each row is simply right or wrong."""
        is_mean = self.metric.combine is ratio and self.metric.name != "loss"
        is_yes_or_no = is_mean and (self._values[:, 1] == 1).all() and np.isin(self._values[:, 0], (0, 1)).all()
        return self._values[:, 0] == 1 if is_yes_or_no else None

    def score(self) -> Score:
        from scipy import stats

        value, size, are_right = self.value(), len(self.rows), self._are_right()
        if are_right is not None:
            low, high = stats.binomtest(int(are_right.sum()), size).proportion_ci(method="wilson")
        elif size > 1:
            options = {"method": "percentile", "n_resamples": _RESAMPLES, "batch": _AT_ONCE // size + 1, "rng": 0}
            low, high = stats.bootstrap([np.arange(size)], self._of_rows, **options).confidence_interval
        else:
            return Score(value, None, None, size)
        return Score(value, min(float(low), value), max(float(high), value), size)


def p_value(metric: Metric, first: Sequence[Counts], second: Sequence[Counts]) -> float | None:
    """Two-sided, for two models' counts in the same rows. None if those are too few to tell."""
    from scipy import stats

    both, size = Counted(metric, [*first, *second]), len(first)
    if size < 2:
        return None
    are_right = both._are_right()
    if are_right is not None:
        fixed, differing = (are_right[size:] & ~are_right[:size]).sum(), (are_right[size:] != are_right[:size]).sum()
        return float(stats.binomtest(int(fixed), int(differing)).pvalue) if differing else 1.0

    def difference(a: Any, b: Any, axis: int = -1) -> Array:
        return both._of_rows(b) - both._of_rows(a)

    options = {"permutation_type": "samples", "n_resamples": _RESAMPLES, "batch": _AT_ONCE // size + 1, "rng": 0}
    return float(stats.permutation_test(np.split(np.arange(2 * size), 2), difference, **options).pvalue)
