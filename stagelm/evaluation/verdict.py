"""How a run did, in a few lines: its scores before and after, and what its validation loss says of more training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, Self

import numpy as np

from stagelm.errors import printable
from stagelm.evaluation import defaults, metrics
from stagelm.evaluation.collected import as_scored
from stagelm.evaluation.comparison import LEVEL
from stagelm.evaluation.metrics import Metric
from stagelm.evaluation.results import formatted, is_higher_better
from stagelm.evaluation.scores import Counted, Score, p_value
from stagelm.generation.answers import Answer

# For each metric, the task's own first, what it counts in each row. They are plain values, and hold no text.
Grades = dict[str, list[dict[str, list[float]]]]
Trend = Literal["improving", "level", "overfitted", "one_epoch", "stopped", "unknown"]
Rows = Literal["held_out", "test", "folds"]

_FALLING, _RISING = 0.05, 0.02  # shares of the loss
_ROWS = {"held_out": "held-out rows", "test": "test rows", "folds": "rows that were held out by cross-validation"}


def grades_of(answers: Sequence[Answer]) -> Grades:
    """The questions of one record count as one row."""
    answers = sorted(map(as_scored, answers), key=lambda answer: (answer.file, answer.line))
    places = groupby(enumerate(answers), lambda pair: (pair[1].file, pair[1].line) if pair[1].question else pair[0])
    rows = [[answer for _, answer in row] for _, row in places]
    own = dict.fromkeys(name for answer in answers for name in answer.sums)
    chosen = [*map(metrics.of_sums, own), *(metrics.named(name) for name in _names(answers) if name not in own)]
    return {metric.name: [_counts(metric, row) for row in rows] for metric in chosen}


def _names(answers: Sequence[Answer]) -> list[str]:
    if any(answer.sides for answer in answers):
        return ["reward_accuracy", "accuracy", "loss", "repetition"]
    if any(answer.confidence is not None for answer in answers):
        is_multi_label = all(answer.question and answer.expected in ("true", "false") for answer in answers)
        return ["macro_f1" if is_multi_label else "accuracy", "loss"]
    if any("reward" in answer.sums for answer in answers):
        return []
    suited = defaults.metrics_for([answer.expected for answer in answers if answer.expected is not None])
    most_telling: list[str] = [name for name in ("field_f1", "final_number", "accuracy") if name in suited]
    return [*(most_telling or sorted(suited)), "loss"]


def _counts(metric: Metric, row: Sequence[Answer]) -> dict[str, list[float]]:
    counts: dict[str, Any] = {}
    for key, values in (pair for answer in row for pair in metric.count(answer).items()):
        counts[str(key)] = counts.get(str(key), 0) + np.array(values, float)
    return {key: values.tolist() for key, values in counts.items()}


@dataclass(frozen=True)
class Change:
    """One metric, before and after training. `p_value` is that of a paired test of the difference."""

    metric: str
    before: Score | None
    after: Score
    p_value: float | None

    @property
    def outcome(self) -> str:
        if self.before is None or self.p_value is None:
            return ""
        is_better = (self.after.value > self.before.value) == is_higher_better(self.metric)
        return "within noise" if self.p_value >= LEVEL else "better" if is_better else "worse"

    def __str__(self) -> str:
        before, after = (score and formatted(self.metric, score.value) for score in (self.before, self.after))
        bounds = [formatted(self.metric, end) for end in (self.after.low, self.after.high) if end is not None]
        text = f"{before} -> {after}" if before else f"{after}"
        text += f" (95% interval: {' to '.join(bounds)})" if bounds else ""
        return f"{printable(self.metric, 60)}: {text}" + (f", {self.outcome}" if self.outcome else "")


def changes_of(before: Grades, after: Grades) -> list[Change]:
    changes = []
    for name, rows in after.items():
        metric, earlier = metrics.BUILT_IN.get(name) or metrics.of_sums(name), before.get(name, [])
        counts: list[Any] = [rows, earlier if len(earlier) == len(rows) else []]
        now, then = (Counted(metric, side) for side in counts)
        if now.rows:
            chance = p_value(metric, then.rows, now.rows) if len(then.rows) == len(now.rows) else None
            changes.append(Change(name, then.score() if then.rows else None, now.score(), chance))
    return changes


@dataclass(frozen=True)
class Verdict:
    """How a run did. As text, it is what `fit` ends with.

    Attributes:
        changes: For each metric, the task's own first: `metric`, and `before` and `after` with their intervals.
        rows: How many rows were scored.
        source: Whether those are `held_out` rows, `test` rows, or the `folds` of a cross-validation.
        losses: On the validation rows, after each epoch of the last stage.
        is_finished: Whether the run has been through all of its stages.
        advice: What to do next, and the command that does it.
    """

    changes: list[Change]
    rows: int
    source: Rows
    losses: list[float]
    is_finished: bool
    advice: tuple[str, str] | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        changes = [
            Change(c["metric"], c["before"] and Score(**c["before"]), Score(**c["after"]), c["p_value"])
            for c in stored["changes"]
        ]
        return cls(changes, *(stored[name] for name in ("rows", "source", "losses", "is_finished")))

    @property
    def trend(self) -> Trend:
        """One of improving, level, overfitted, one_epoch, stopped and unknown."""
        if not self.is_finished:
            return "stopped"
        if len(self.losses) < 2:
            return "one_epoch" if self.losses else "unknown"
        *_, previous, last = self.losses
        if last - min(self.losses) > _RISING * abs(min(self.losses)):
            return "overfitted"
        return "improving" if previous - last > _FALLING * abs(previous) else "level"

    def _trend_as_text(self) -> str:
        ends = [f"{loss:.4f}" for loss in self.losses[-2:]]
        match self.trend:
            case "stopped":
                return "It was stopped before the end of its schedule."
            case "improving":
                return f"It was still improving: in the last epoch the validation loss fell from {' to '.join(ends)}."
            case "level":
                return f"It has levelled off: in the last epoch the validation loss went from {' to '.join(ends)}."
            case "overfitted":
                return (
                    f"It overfitted: the validation loss rose from {min(self.losses):.4f} after epoch "
                    f"{np.argmin(self.losses) + 1} to {ends[-1]}. More rows would help, and more epochs would not."
                )
            case "one_epoch":
                return "It was validated once, which cannot tell whether it was still improving or had overfitted."
        return "Without validation, nothing tells whether it was still improving or had overfitted."

    def __str__(self) -> str:
        lines = [f"Verdict, on {self.rows:,} {_ROWS[self.source]}:" if self.changes else "Verdict: no row was scored."]
        lines += [*(f"  {change}" for change in self.changes), self._trend_as_text()]
        return "\n".join([*lines, f"{self.advice[0]}:\n  {self.advice[1]}"] if self.advice else lines)
