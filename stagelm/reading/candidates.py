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
_AN_ANSWER = named("conversation", "text", "candidate", "generation", "sample")
_A_VERDICT = named(
    "label", "winner", "better", "preference", "preferred", "choice", "chosen", "best", "verdict", "vote"
)
_A_SCORE = re.compile(
    r"((overall|total|mean|avg|human|pref\w*|response|answer)[_ ]?)?[ab012]?[_ ]?"
    r"(score|rating|reward|vote|rank)s?[_ ]?[ab012]?"
)
_A_TIE = re.compile("tie|equal|both|same|draw|neither|none|=")


class Candidates(NamedTuple):
    """One of `label` and `scores` decides. Each label is the value that says that its answer is the better."""

    answers: tuple[str, str]
    label: str | None = None
    labels: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    is_sure: bool = True  # the names leave no doubt that this column decides

    def take_better_first(self, fields: Fields) -> list[str]:
        """The keys of the two answers."""
        for name in (*self.answers, *(self.scores or [self.label or ""])):
            if name not in fields:
                raise BadRowError(f'it has no "{printable(name, 60)}"')
        if self.scores:
            first, second = (_number(fields.pop(name), name) for name in self.scores)
            winner = None if first == second else int((second > first) != ("rank" in self.scores[0]))
        else:
            value = plain(fields.pop(self.label or ""))
            marks = [_named_by(label) for label in self.labels]
            winner = self.labels.index(value) if value in self.labels else None
            winner = (
                marks.index(_named_by(value)) if winner is None and _named_by(value) in marks and all(marks) else winner
            )
            if winner is None and not (value.isdigit() or not value or _A_TIE.search(value)):
                raise BadRowError(f'its "{self.label}" is "{printable(value, 40)}", which names neither answer')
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
    answers = [pair for pair in answers if not pair[0].is_numeric and not _A_SCORE.fullmatch(pair[0].name)]
    answers = [pair for pair in answers if not pair[0].is_about_the_row]
    answers = [pair for pair in answers if pair[0].is_prose or len(answers) == 1]
    if len(answers) != 1:
        return []
    names = answers[0][0].name, answers[0][1].name
    marks = [_mark(name) for name in names]
    verdicts = [c for c in found if c.name == label] or [c for c in found if _A_VERDICT.search(c.name)]
    ways = [
        Candidates(names, column.name, labels, is_sure=column in verdicts)
        for column in verdicts or found
        if not any(column in pair for pair in pairs)
        for labels in _labels(column, marks)
    ]
    scored = [
        Candidates(names, scores=(first.name, second.name))
        for first, second in pairs
        if first.is_numeric and [_mark(first.name), _mark(second.name)] == marks
        if _A_SCORE.fullmatch(first.name)
    ]
    return ways if (len(ways) == 1 and verdicts) or label else scored[:1] or ways


def _named_by(label: str) -> str:
    """The mark of the answer that a verdict such as "model_a" or "A>B" calls the better."""
    winner = label.partition(">")[0].strip()
    return winner if len(winner) == 1 else _mark(winner) if winner[:1].isalpha() else ""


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
    values = {plain(value) for value in column.values if not _A_TIE.search(plain(value))}
    by_mark = {_named_by(value): value for value in sorted(values)}
    if values and by_mark.keys() <= set(marks):
        return [tuple(by_mark.get(mark, mark) for mark in marks)]
    ways = {
        frozenset("01"): [("0", "1"), ("1", "0")],
        frozenset("12"): [("1", "2")],
        frozenset("012"): [("0", "1"), ("1", "2")],
        frozenset("123"): [("1", "2")],
        frozenset(["-1", "1"]): [("-1", "1"), ("1", "-1")],
        frozenset(["-1", "0", "1"]): [("-1", "1"), ("1", "-1")],
        frozenset("ab"): [("a", "b")],
    }
    return list(ways.get(frozenset(values), ()))
