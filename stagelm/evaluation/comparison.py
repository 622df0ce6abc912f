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
    has_responses: bool = True  # the loss alone needs none
    errors: dict[RowKey, str] = field(default_factory=dict)  # why it gave no answer; such a row counts as wrong
    trained_on: set[RowKey] = field(default_factory=set)
    knows_its_data: bool = False  # so a row that is not among those was not trained on

    @property
    def trained_rows(self) -> int | None:
        """None if that is unknown."""
        return len({key[:2] for key in self.trained_on}) or (0 if self.knows_its_data else None)


@dataclass(frozen=True)
class Result:
    model: str
    metric: str
    score: Score
    difference: float | None = None  # from the baseline, if the two can be compared
    p_value: float | None = None
    in_training_data: int | None = None  # rows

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
        self._judges = [name for name in _SAYS_WHO_IS_RIGHT if name in self._counts]
        self._judges += [name for name in self._counts if ":" in name and self._is_yes_or_no(name)]
        self.results = [result for metric in metrics for result in self._results(metric)]

    def _count(self, metric: Metric, entry: Entry) -> list[Counts]:
        return [metric.count(entry.answers[key]) if key in entry.answers else {} for key in self.keys]

    def _is_yes_or_no(self, name: str) -> bool:
        return all(row[None][0] in (0, 1) for counts in self._counts[name] for row in counts if row)

    def _results(self, metric: Metric) -> Iterator[Result]:
        counts = self._counts[metric.name]
        for place, entry in enumerate(self.entries):
            counted = Counted(metric, counts[place])
            if not counted.rows:
                continue
            pairs = [(a, b) for a, b in zip(counts[self.baseline], counts[place], strict=True) if a and b]
            if place == self.baseline or not pairs or not self._are_alike(metric, entry):
                yield Result(entry.model, metric.name, counted.score(), in_training_data=entry.trained_rows)
                continue
            before, after = zip(*pairs, strict=True)
            difference = Counted(metric, after).value() - Counted(metric, before).value()
            yield Result(
                entry.model,
                metric.name,
                counted.score(),
                difference,
                p_value(metric, before, after),
                entry.trained_rows,
            )

    def _are_alike(self, metric: Metric, entry: Entry) -> bool:
        """A loss is a mean over tokens, so it compares only models that cut the answers into the same number."""
        baseline = self.entries[self.baseline]
        labels = [
            (a.labels, baseline.answers[key].labels) for key, a in entry.answers.items() if key in baseline.answers
        ]
        is_same_kind = entry.is_a_decider == baseline.is_a_decider
        return metric.name != "loss" or (is_same_kind and all(a == b for a, b in labels if a and b))

    def is_right(self, scores: dict[str, float]) -> bool | None:
        """By the most telling of a row's scores. None if none can say, as with the loss or chrF."""
        return next((scores[name] >= 1 for name in self._judges if name in scores), None)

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
        row |= {"prompt": answer.prompt, "expected": answer.expected, **answer.sides}
        row |= {"references": [answer.expected, *answer.references]} if answer.references else {}
        has_response = entry.has_responses and (answer.expected is not None or answer.sides or entry.is_a_decider)
        row["response"] = answer.generated if has_response else None
        if entry.is_a_decider:
            row["confidence"] = answer.confidence
        elif has_response:
            row["finish_reason"] = "stop" if answer.has_ended else "length"
        if answer.preferred:
            row["preferred"] = answer.preferred
        if key in entry.errors:
            row |= {"response": None, "error": entry.errors[key]}
        is_trained_on = key in entry.trained_on or (False if entry.knows_its_data else None)
        return row | {"scores": scores, "right": self.is_right(scores), "in_training_data": is_trained_on}
