"""Rows that are the same, or nearly: within the training data, and between it and the test data. And the opposite."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from stagelm.auditing.findings import Finding
from stagelm.auditing.neighbours import nearest
from stagelm.auditing.rows import AuditedRow, folded

_NEIGHBOURS = 5
_CLOSE = 0.9  # the cosine from which two texts are compared letter by letter
_NEARLY = 0.9  # of the runs of four letters in either text, the share that are in both
_MOST_WITH_REFERENCES = 0.1  # of the prompts; if more have several answers, that is how the file is meant
_COMPARED = 20_000  # characters
_FEWEST_FOR_OUTLIERS, _FAR = 100, 5  # rows; and deviations


def _are_nearly_equal(one: str | None, other: str | None) -> bool:
    if one is None or other is None or one == other:
        return one == other
    if re.findall(r"\d+", one) != re.findall(r"\d+", other) or abs(len(one) - len(other)) > len(one) / 4:
        return False
    a, b = ({text[i : i + 4] for i in range(len(text))} for text in (folded(t[-_COMPARED:]) for t in (one, other)))
    return len(a & b) >= _NEARLY * len(a | b)


def _outcome(row: AuditedRow) -> tuple[object, ...]:
    return *row.labels.items(), *(text and text.strip() for text in (row.answer, row.rejected))


def _are_alike(row: AuditedRow, other: AuditedRow) -> bool:
    """Two questions on one long passage are told apart by their answers."""
    answers = [(row.answer, other.answer), (row.rejected, other.rejected)] if row.answer or row.rejected else []
    pairs = [(row.text, other.text), *answers]
    return row.context == other.context and all(_are_nearly_equal(*pair) for pair in pairs)


def _where(row: AuditedRow, other: AuditedRow) -> str:
    return other.place if other.source is row.source else f"{other.source.path.name}, {other.place}"


class Neighbourhood:
    def __init__(self, rows: Sequence[AuditedRow], vectors: Tensor) -> None:
        self._rows, self._vectors = rows, vectors
        self._groups = defaultdict[tuple[str, str], list[int]](list)
        for i, row in enumerate(rows):
            self._groups[row.key].append(i)
        self._firsts = [group[0] for group in self._groups.values()]
        self._distinct = vectors[self._firsts]
        self._cosines, self._places = nearest(self._distinct, self._distinct, _NEIGHBOURS)

    def groups(self) -> list[int]:
        """For each row, the first that has its text."""
        return [self._groups[row.key][0] for row in self._rows]

    def _close(self, cosines: Tensor, places: Tensor) -> list[list[int]]:
        found = places.masked_fill(cosines < _CLOSE, -1).tolist()
        return [[self._firsts[place] for place in near if place >= 0] for near in found]

    def duplicates(self) -> Iterator[Finding]:
        groups = [[self._rows[i] for i in group] for group in self._groups.values() if group[1:]]
        conflicts = sum(len(set(map(_outcome, group))) > 1 for group in groups)
        has_references = (
            conflicts > max(_MOST_WITH_REFERENCES * len(self._groups), 10) and not self._rows[0].is_to_classify
        )
        for group in groups:
            yield from _within(group, has_references)
        for first, near in zip(self._firsts, self._close(self._cosines, self._places), strict=True):
            row = self._rows[first]
            other = next((self._rows[i] for i in near if i < first and _are_alike(row, self._rows[i])), None)
            if other and row.labels != other.labels:
                reason = f"Nearly the same text has another label at {_where(row, other)}."
                yield Finding.of(row, "conflict", 0.45, reason, "remove", other=other)
            elif other:
                yield Finding.of(
                    row, "duplicate", 0.2, f"It nearly repeats {_where(row, other)}.", "remove", other=other
                )

    def leaks(self, tested: Sequence[AuditedRow], vectors: Tensor) -> Iterator[Finding]:
        for row, near in zip(tested, self._close(*nearest(vectors, self._distinct, _NEIGHBOURS)), strict=True):
            same = self._groups.get(row.key, [])[:1]
            for i in same or [i for i in near if _are_alike(row, self._rows[i])][:1]:
                other = self._rows[i]
                reason = f"It is {'' if same else 'nearly '}in the training data, at {_where(row, other)}."
                yield Finding.of(row, "leak", 1 if same else 0.8, reason, "remove", other=other)

    def outliers(self) -> Iterator[Finding]:
        """By the distance to the nearest few, so that some of a kind do not vouch for one another."""
        if len(self._firsts) < _FEWEST_FOR_OUTLIERS:
            return
        distances = (1 - self._cosines.mean(1)).clamp(min=0)
        usual, high = distances.quantile(distances.new_tensor([0.5, 0.95]))
        limit = max(usual + _FAR * (high - usual) / 1.645, 0.5)
        for place in (distances > min(limit, (1 + high) / 2)).nonzero()[:, 0].tolist():
            row, other = (self._rows[self._firsts[i]] for i in (place, int(self._places[place, 0])))
            reason = f"No other row is about the same thing. The nearest is at {_where(row, other)}."
            yield Finding.of(row, "outlier", 0.4 * float(distances[place].clamp(max=1)), reason, "remove", other=other)


def _within(group: list[AuditedRow], has_references: bool) -> Iterator[Finding]:
    """Rows of one text. Where their labels or answers differ, those of the most rows stand.

    A prompt may well have many preferences. They conflict only where an answer is both chosen and rejected.
    """
    counts, firsts = Counter(map(_outcome, group)), dict[tuple[object, ...], AuditedRow]()
    [(commonest, most)] = counts.most_common(1)
    usual, verdicts = next(row for row in group if _outcome(row) == commonest), dict[object, AuditedRow]()
    has_sides = any(row.rejected is not None for row in group)
    for row in group:
        first, opposite = firsts.setdefault(_outcome(row), row), verdicts.get((row.rejected, row.answer))
        verdicts.setdefault((row.answer, row.rejected), row)
        if has_sides and opposite and row.answer != row.rejected:
            reason = f"The same prompt has the opposite verdict at {_where(row, opposite)}."
            yield Finding.of(row, "conflict", 0.49, reason, "remove", other=opposite)
        elif _outcome(row) != commonest and not (has_references or has_sides):
            what = "text has another label" if row.is_to_classify else "prompt has another answer"
            score = most / (most + counts[_outcome(row)]) - 0.01
            yield Finding.of(row, "conflict", score, f"The same {what} at {_where(row, usual)}.", "remove", other=usual)
        elif first is not row:
            yield Finding.of(row, "duplicate", 0.3, f"It repeats {_where(row, first)}.", "remove", other=first)
