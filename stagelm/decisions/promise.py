"""The confidence from which at most some share of the answers is wrong ("Learn then Test"; Angelopoulos et al., 2021).

Thresholds are tested from the highest down, each by the exact binomial test, until one fails. One early mistake would
end that at once, so the sequence from the top gets half of the risk. The rest is shared by sequences that begin after a
half of the rows, after an eighth, and so on.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from stagelm.decisions.calibration import accuracy_by_threshold
from stagelm.errors import StagelmError, counted

RISK = 0.1  # that the held-out rows are so lucky that the promise does not hold

_MORE_ROWS = "Give more labelled rows that it was not trained on as --calibration FILE, or raise max_error."


@dataclass(frozen=True)
class Promise:
    """What a Decider does to keep to `max_error`.

    Attributes:
        max_error: The highest share of its answers that may be wrong.
        min_confidence: Below this it abstains, as it does on what is out of scope.
        coverage: The share of the held-out rows that it would have answered.
        rows: How many of those there are.
    """

    max_error: float
    min_confidence: float
    coverage: float
    rows: int

    def __str__(self) -> str:
        return (
            f"To keep its error within {100 * self.max_error:g}%, it abstains below a confidence of "
            f"{self.min_confidence:.4f}, and on texts that are out of scope. It expects to answer {self.coverage:.0%}. "
            f"That is {1 - RISK:.0%} sure, for texts like its {self.rows:,} held-out rows."
        )


def fewest_rows(max_error: float) -> int:
    """That can show so low an error, if all are right."""
    return math.ceil(math.log(RISK / 2) / math.log1p(-max_error))


def promise(max_error: float, confidence: NDArray[np.float64], is_right: NDArray[np.bool_], rows: int) -> Promise:
    """From the answers that it is free to give, of that many held-out rows."""
    if not 0 < max_error < 1:
        raise StagelmError(f"max_error is a share between 0 and 1, such as 0.05, but is {max_error}.")
    fewest, wanted = fewest_rows(max_error), f"an error of at most {100 * max_error:g}%"
    if len(confidence) < fewest:
        raise StagelmError(
            f"The model has {counted(rows, 'held-out row')}, which is too few to promise {wanted}. That takes "
            f"{fewest:,} right answers at the least, and it would answer {len(confidence):,}. {_MORE_ROWS}"
        )
    thresholds, answered, wrong = accuracy_by_threshold(confidence, is_right)
    chances = np.append(bdtr(wrong, answered, max_error), 1)
    later = [count for shift in range(1, 64, 2) if (count := len(confidence) >> shift) > fewest]
    starts, risks = np.searchsorted(answered, [fewest, *later]), [RISK / 2, *(RISK / 2 / len(later) for _ in later)]
    passed = (int(np.argmax(chances[start:] > risk)) for start, risk in zip(starts, risks, strict=True))
    ends = [start + count - 1 for start, count in zip(starts, passed, strict=True) if count]
    if not ends:
        tried = " and ".join(f"{wrong[i]:,} of the surest {answered[i]:,}" for i in np.unique(starts))
        raise StagelmError(
            f"The model cannot promise {wanted}: of its {rows:,} held-out rows, {tried} are wrong. {_MORE_ROWS}"
        )
    return Promise(max_error, float(thresholds[max(ends)]), float(answered[max(ends)] / rows), rows)
