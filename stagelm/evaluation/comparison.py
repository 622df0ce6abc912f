"""Several models' answers to the rows of one file, scored side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from stagelm.evaluation.metrics import Counts, Metric
from stagelm.evaluation.scores import Counted, Score, p_value
from stagelm.generation.answers import Answer

RowKey = tuple[int, int, str]  # its line, its place among that line's rows, and a question's id

LEVEL = 0.05  # a difference with a lower p-value is called more than noise
_SAYS_WHO_IS_RIGHT = ("final_number", "field_f1", "accuracy", "exact_match", "reward_accuracy")


@dataclass
class Entry:
    """One model on one file."""

    model: str
    answers: dict[RowKey, Answer]
    is_a_decider: bool = False
    is_of_preferences: bool = False  # then a response is the answer that the model finds likelier
    errors: dict[RowKey, str] = field(default_factory=dict)  # why it gave no answer; such a row counts as wrong
    trained_on: set[RowKey] = field(default_factory=set)


@dataclass(frozen=True)
class Result:
    model: str
    metric: str
    score: Score
    difference: float | None = None  # from the baseline, if the two can be compared
    p_value: float | None = None

    @property
    def verdict(self) -> str:
        if self.difference is None or self.p_value is None:
            return ""
        is_better = (self.difference > 0) != (self.metric == "loss")
        word = "within noise" if self.p_value >= LEVEL else "better" if is_better else "worse"
        return f"{self.difference:+.4f}, {word} ({'p < 0.001' if self.p_value < 1e-3 else f'p = {self.p_value:.3f}'})"


class Comparison:
    def __init__(self, file: str, entries: Sequence[Entry], metrics: Sequence[Metric], baseline: int) -> None:
        self.file, self.entries, self.metrics, self.baseline = file, entries, metrics, baseline
        self.keys = sorted({key for entry in entries for key in entry.answers})
        self._counts = {metric.name: [self._count(metric, entry) for entry in entries] for metric in metrics}
        self.results = [result for metric in metrics for result in self._results(metric)]

    def _count(self, metric: Metric, entry: Entry) -> list[Counts]:
        return [metric.count(entry.answers[key]) if key in entry.answers else {} for key in self.keys]

    def _results(self, metric: Metric) -> Iterator[Result]:
        counts = self._counts[metric.name]
        for place, entry in enumerate(self.entries):
            counted = Counted(metric, counts[place])
            if not counted.rows:
                continue
            pairs = [(a, b) for a, b in zip(counts[self.baseline], counts[place], strict=True) if a and b]
            if place == self.baseline or not pairs or not self._are_alike(metric, entry, pairs):
                yield Result(entry.model, metric.name, counted.score())
                continue
            before, after = zip(*pairs, strict=True)
            difference = Counted(metric, after).value() - Counted(metric, before).value()
            yield Result(entry.model, metric.name, counted.score(), difference, p_value(metric, before, after))

    def _are_alike(self, metric: Metric, entry: Entry, pairs: list[tuple[Counts, Counts]]) -> bool:
        """A loss is a mean over tokens, so it compares only models that cut the answers into the same number."""
        is_same_kind = entry.is_a_decider == self.entries[self.baseline].is_a_decider
        return metric.name != "loss" or (is_same_kind and all(a[None][1] == b[None][1] for a, b in pairs))

    def row_scores(self, place: int, row: int) -> dict[str, float]:
        """Without macro_f1, which says nothing of one row."""
        counts = {metric: self._counts[metric.name][place][row] for metric in self.metrics if metric.name != "macro_f1"}
        return {metric.name: metric.of_counts(found) for metric, found in counts.items() if found}

    def rows(self) -> Iterator[dict[str, Any]]:
        """As rows.jsonl has them."""
        for place, entry in enumerate(self.entries):
            for row, key in enumerate(self.keys):
                if key in entry.answers:
                    yield self._row(entry, key, self.row_scores(place, row))

    def _row(self, entry: Entry, key: RowKey, scores: dict[str, float]) -> dict[str, Any]:
        answer = entry.answers[key]
        row: dict[str, Any] = {"model": entry.model, "file": self.file, "line": key[0]}
        row |= {"question": key[2]} if key[2] else {}
        row |= {"prompt": answer.prompt, "expected": answer.expected, "response": answer.generated}
        if entry.is_a_decider:
            row["confidence"] = answer.confidence
        elif set(scores) - {"loss"} and not entry.is_of_preferences:
            row["finish_reason"] = "stop" if answer.has_ended else "length"
        if key in entry.errors:
            row |= {"response": None, "error": entry.errors[key]}
        return row | {"scores": scores, "right": is_right(scores), "in_training_data": key in entry.trained_on}


def is_right(scores: dict[str, float]) -> bool | None:
    """By the most telling of the metrics that were computed. None if that is the loss alone."""
    names = [*_SAYS_WHO_IS_RIGHT, *(name for name in scores if ":" in name), "chrf", "json"]
    return next((scores[name] >= 1 for name in names if name in scores), None)
