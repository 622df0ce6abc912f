"""Two answers side by side, as in "response_a" and "response_b", and the columns that say which is the better."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from stagelm.errors import BadRowError, printable
from stagelm.reading.columns import AN_ANSWER, Column, named
from stagelm.reading.json_values import Fields
from stagelm.reading.rows import UnwantedRowError

_MARKED = re.compile(r"(.*?[_ -]|.*[a-z](?=\d))([ab012])((?:_.*)?)")
_AN_ANSWER = named("conversation", "text", "option", "candidate", "generation", "sample")
_A_VERDICT = named(
    "label", "winner", "better", "preference", "preferred", "choice", "chosen", "best", "verdict", "vote"
)
_A_SCORE = named("score", "rating", "reward", "vote")
_A_TIE = re.compile("tie|equal|both|same|draw|neither|none")


class Candidates(NamedTuple):
    """One of `label` and `scores` decides. Each label is the value that says that its answer is the better."""

    answers: tuple[str, str]
    label: str | None = None
    labels: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()

    def take_better_first(self, fields: Fields) -> list[str]:
        """The keys of the two answers."""
        for name in (*self.answers, *(self.scores or [self.label or ""])):
            if name not in fields:
                raise BadRowError(f'it has no "{printable(name, 60)}"')
        if self.scores:
            first, second = (_number(fields.pop(name), name) for name in self.scores)
            winner = None if first == second else int(second > first)
        else:
            value = plain(fields.pop(self.label or ""))
            winner = self.labels.index(value) if value in self.labels else None
        if winner is None:
            raise UnwantedRowError("neither of its answers is the better")
        return [self.answers[winner], self.answers[1 - winner]]


def plain(label: Any) -> str:
    return str(label).strip().lower().removesuffix(".0")


def _number(value: Any, name: str) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise BadRowError(f'"{name}" is not a number') from None


def possible(found: list[Column], label: str | None) -> list[Candidates]:
    """Each way to read the columns. `label` is the one that the user has named, if any."""
    pairs = list(_pairs(found))
    answers = [pair for pair in pairs if AN_ANSWER.search(pair[0].name) or _AN_ANSWER.search(pair[0].name)]
    answers = [pair for pair in answers if not pair[0].is_numeric and not _A_SCORE.search(pair[0].name)]
    answers = [pair for pair in answers if not pair[0].is_about_the_row]
    if len(answers) != 1:
        return []
    names = answers[0][0].name, answers[0][1].name
    marks = [_mark(name) for name in names]
    verdicts = [c for c in found if c.name == label] or [c for c in found if _A_VERDICT.search(c.name)]
    ways = [
        Candidates(names, column.name, labels)
        for column in verdicts
        if not any(column in pair for pair in pairs)
        for labels in _labels(column, marks)
    ]
    scored = [
        Candidates(names, scores=(first.name, second.name))
        for first, second in pairs
        if first.is_numeric and [_mark(first.name), _mark(second.name)] == marks
        if _A_SCORE.search(first.name) or _A_VERDICT.search(first.name)
    ]
    return ways if len(ways) == 1 or label else scored[:1] or ways


def _mark(name: str) -> str:
    found = _MARKED.fullmatch(name)
    return found[2] if found else ""


def _pairs(found: list[Column]) -> Iterator[tuple[Column, Column]]:
    by_name: dict[tuple[str, str], list[Column]] = {}
    for column in sorted(found, key=lambda column: column.name):
        if marked := _MARKED.fullmatch(column.name):
            by_name.setdefault((marked[1], marked[3]), []).append(column)
    return (pair for group in by_name.values() if len(group) == 2 for pair in combinations(group, 2))


def _labels(column: Column, marks: list[str]) -> list[tuple[str, ...]]:
    """A verdict may name an answer by its mark, or count the answers; and a third value may be a tie."""
    values = {plain(value) for value in column.values if not _A_TIE.match(plain(value))}
    by_mark = {value if len(value) == 1 else _mark(value): value for value in values}
    if len(by_mark) == len(values) and values and by_mark.keys() <= set(marks):
        stem = next(iter(values))[:-1] if all(value[-1] in marks for value in values) else ""
        return [tuple(by_mark.get(mark, stem + mark) for mark in marks)]
    ways = {
        frozenset("01"): [("0", "1"), ("1", "0")],
        frozenset("12"): [("1", "2")],
        frozenset("012"): [("0", "1"), ("1", "2")],
        frozenset("123"): [("1", "2")],
        frozenset("ab"): [("a", "b")],
    }
    return list(ways.get(frozenset(values), ()))
