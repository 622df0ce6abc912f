"""Several models' answers to the rows of one file, scored side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, combinations
from typing import Any

from stagelm.errors import counted, printable
from stagelm.evaluation.metrics import Counts, Metric
from stagelm.evaluation.results import as_decimal, formatted, is_higher_better, is_share
from stagelm.evaluation.scores import Counted, Score, p_value
from stagelm.generation.answers import Answer

RowKey = tuple[int, int, str]  # its line, its place among that line's rows, and a question's id

LEVEL = 0.05  # a difference with a lower p-value is called more than noise
_SAYS_WHO_IS_RIGHT = ("final_number", "field_f1", "accuracy", "exact_match", "reward_accuracy", "out_of_scope_caught")
_MOST_TELLING = ("field_f1", "final_number", "accuracy", "macro_f1", "chrf", "exact_match", "reward_accuracy", "loss")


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
    def interval(self) -> str:
        return " to ".join(formatted(self.metric, end) for end in (self.score.low, self.score.high) if end is not None)

    @property
    def verdict(self) -> str:
        if self.difference is None or self.p_value is None:
            return ""
        is_better = (self.difference > 0) == is_higher_better(self.metric)
        word = "within noise" if self.p_value >= LEVEL else "better" if is_better else "worse"
        return f"{'+' if self.difference >= 0 else ''}{as_decimal(self.difference)}, {word} ({_p(self.p_value)})"


@dataclass(frozen=True)
class Ranking:
    """The best of several models on a file, by its most telling metric.

    Attributes:
        gaps: For each other model, from the closest: how far it is behind, and the p-value of that. The p-values are
            corrected by Holm's method for all pairs of models, since any two could have been the ones compared.
    """

    file: str
    metric: str
    best: str
    gaps: list[tuple[str, float, float | None]]

    def __str__(self) -> str:
        lines = [f"The best by {self.metric} is {self.best}."]
        for model, gap, chance in self.gaps:
            word = "within noise" if chance is None or chance >= LEVEL else "more than noise"
            lead = f"Its lead over {model} is {as_decimal(gap)}, which is {word}" + (
                "" if chance is None else f" ({_p(chance)})"
            )
            lines.append(f"  {lead}." if gap else f"  {model} ties with it.")
        return "\n".join(map(printable, lines))


def most_telling(metrics: Sequence[Metric]) -> list[Metric]:
    """In that order. The user's own come first."""
    names = [metric.name for metric in metrics]
    order = [*(name for name in names if ":" in name), *_MOST_TELLING, *names]
    return sorted(metrics, key=lambda metric: order.index(metric.name))


def _gap(metric: str, gap: float) -> str:
    return f"{as_decimal(100 * gap, 2)} points" if is_share(metric) else as_decimal(gap)


def _p(value: float) -> str:
    return "p < 0.001" if value < 1e-3 else f"p = {value:.3f}"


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
            own = Counted(metric, counts[place])
            if not own.rows:
                continue
            pairs = [(a, b) for a, b in zip(counts[self.baseline], counts[place], strict=True) if a and b]
            if place == self.baseline or not pairs or not self._are_alike(metric, entry):
                yield Result(entry.model, metric.name, own.score(), in_training_data=entry.trained_rows)
                continue
            before, after = zip(*pairs, strict=True)
            difference = Counted(metric, after).value() - Counted(metric, before).value()
            yield Result(
                entry.model,
                metric.name,
                own.score(),
                difference,
                p_value(metric, before, after),
                entry.trained_rows,
            )

    def outcome(self) -> list[str]:
        """In sentences, of which the first can stand alone."""
        ranking, names = self.ranking, [metric.name for metric in most_telling(self.metrics)]
        results = sorted(self.results, key=lambda result: names.index(result.metric))
        first = next(r for r in results if not ranking or (r.metric, r.model) == (ranking.metric, ranking.best))
        metric, score = first.metric, formatted(first.metric, first.score.value)
        lines = [f"{first.model} scores {score} by {metric}, on {counted(first.score.rows, 'row')}."]
        if ranking:
            closest, gap, chance = ranking.gaps[0]
            lead = f"{_gap(metric, gap)} {'ahead of' if is_higher_better(metric) else 'below'} {closest}"
            if chance is not None and chance < LEVEL:
                lines = [f"{first.model} is the best by {metric}, with {score}: {lead}, which is more than noise."]
            else:
                lead = f"{lead}, which is within noise" if gap else f"level with {closest}"
                lines = [f"No model is clearly the best by {metric}: with {score}, {first.model} is {lead}."]
        elif self.entries[1:]:
            lines.append("No metric compares all of these models.")
        lines += [f"Its 95% interval is {first.interval}."] if first.interval else []
        for result in (r for r in results if r.metric == metric and r.difference and "worse" in r.verdict):
            gap_text, baseline = _gap(metric, abs(result.difference or 0)), self.entries[self.baseline].model
            lines.append(f"{result.model} is worse than the baseline, {baseline}, by {gap_text}.")
        for entry in (entry for entry in self.entries if entry.trained_rows):
            lines.append(f"{entry.model} was trained on {entry.trained_rows:,} of these rows, which flatters it.")
        return lines

    @cached_property
    def ranking(self) -> Ranking | None:
        """None for one model, or if no metric compares them all."""
        for metric in most_telling(self.metrics):
            rows = [row for row in zip(*self._counts[metric.name], strict=True) if all(row)]
            if rows and self.entries[1:] and all(self._are_alike(metric, entry) for entry in self.entries):
                return self._ranked(metric, list(zip(*rows, strict=True)))
        return None

    def _ranked(self, metric: Metric, counts: list[Sequence[Counts]]) -> Ranking:
        values = [Counted(metric, side).value() for side in counts]
        best, *others = sorted(range(len(values)), key=values.__getitem__, reverse=is_higher_better(metric.name))
        found = {(a, b): p_value(metric, counts[a], counts[b]) for a, b in combinations([best, *others], 2)}
        tested = sorted((chance, pair) for pair, chance in found.items() if chance is not None)
        raised = accumulate((min((len(tested) - i) * chance, 1.0) for i, (chance, _) in enumerate(tested)), max)
        chances = {pair: chance for (_, pair), chance in zip(tested, raised, strict=True)}
        gaps = [(self.entries[i].model, abs(values[best] - values[i]), chances.get((best, i))) for i in others]
        return Ranking(self.file, metric.name, self.entries[best].model, gaps)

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
            row |= {"confidence": answer.confidence, "out_of_scope": answer.is_flagged}
        elif has_response:
            row["finish_reason"] = "stop" if answer.has_ended else "length"
        if answer.preferred:
            row["preferred"] = answer.preferred
        if key in entry.errors:
            row |= {"response": None, "error": entry.errors[key]}
        is_trained_on = key in entry.trained_on or (False if entry.knows_its_data else None)
        return row | {"scores": scores, "right": self.is_right(scores), "in_training_data": is_trained_on}
