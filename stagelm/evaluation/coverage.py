"""What a decision model gains by abstaining where it is unsure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stagelm.decisions.calibration import accuracy_by_threshold
from stagelm.evaluation.comparison import Entry


class Covered(NamedTuple):
    coverage: float  # the share of the questions that are answered
    accuracy: float  # among those
    min_confidence: float


def at_coverages(entry: Entry, percents: Sequence[float]) -> list[Covered]:
    """With the highest threshold that answers at least so many."""
    answers = entry.answers.values()
    if not (entry.is_a_decider and answers):
        return []
    confidence = np.array([answer.confidence or 0 for answer in answers], float)
    thresholds, answered, wrong = accuracy_by_threshold(confidence, np.array([answer.exact for answer in answers]))
    places = dict.fromkeys(np.searchsorted(100 * answered, np.array(percents) * len(answers)).tolist())
    return [Covered(answered[i] / len(answers), 1 - wrong[i] / answered[i], thresholds[i]) for i in places]
