"""The columns that rows leave unused, and which of them the model should not do without."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagelm.reading import columns
from stagelm.reading.columns import Column
from stagelm.reading.json_values import Fields
from stagelm.reading.rows import Row

SAMPLE = 200  # rows

_NAMES_AN_OPTION = re.compile(r"\(?[A-Ja-j0-9]\)?\.?")
_THE_TRUTH = re.compile(r"(ground_?truth|gold|expected|correct|reference)([_ ](answer|output))?")
_ROLES = ("user", "assistant", "system", "human", "gpt")


class Unused(NamedTuple):
    row: Row
    keys: Sequence[str]
    seen: Sequence[str]  # the texts that the model gets of that row
    answer: str  # or its label


class LeftOut:
    """Each column is looked into in the first rows that have it, wherever those are."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._unseen = defaultdict[str, list[tuple[Any, Unused]]](list)

    def note(self, unused: Unused, fields: Fields) -> None:
        for key in unused.keys:
            if self._counts[key] < SAMPLE and len(self._counts) <= columns.MOST_COLUMNS:
                self._counts[key] += 1
                if _is_unseen(key, fields.get(key), unused):
                    self._unseen[key].append((fields[key], unused))

    def wants(self, keys: Sequence[str]) -> bool:
        return any(self._counts[key] < SAMPLE for key in keys)

    def rows_with(self, names: Sequence[str]) -> list[Row]:
        return [unused.row for name in names for _, unused in self._unseen[name][:10]]

    def unexplained(self) -> list[Column]:
        """Prose, options, an answer that contradicts the row's, and whatever tells apart rows that look alike."""
        found = {
            Column(key, [value for value, _ in entries]): [unused for _, unused in entries]
            for key, entries in self._unseen.items()
            if len(entries) > self._counts[key] / (5 if _THE_TRUTH.fullmatch(key) else 2)
        }
        options = columns.lettered(found, has_header=True)
        for column, rows in found.items():
            column.is_needed = bool(columns.A_CONDITION.fullmatch(column.name)) or _decides(column, rows)
            options += [column] if _lists_options(column, rows) else []
        return [
            c
            for c in found
            if c.is_prose or c.is_needed or c in options or (_THE_TRUTH.fullmatch(c.name) and not c.is_flag)
        ]


def _is_unseen(key: str, value: Any, unused: Unused) -> bool:
    """Many files have the parts of an example beside it, or all of it once more, as Alpaca's "text" is."""
    if _THE_TRUTH.fullmatch(key) and isinstance(value, str | int | float):
        return str(value).strip().lower() not in unused.answer.lower()
    seen, texts = unused.seen, [text.strip() for text in columns.texts_in(value) if text.strip()]
    if not texts:
        return value is not None
    if len(seen) > 1 and any(seen[0][:50].strip() in text and seen[-1].strip() in text for text in texts):
        return False
    is_shown = [text in _ROLES or any(text in part for part in seen) for text in texts]
    return not all(is_shown) or (len(texts) == 1 and len(texts[0]) <= 10 and not any(texts[0] == part for part in seen))


def _lists_options(column: Column, rows: Sequence[Unused]) -> bool:
    if not all(isinstance(value, list | dict) and 1 < len(value) <= 26 for value in column.values):
        return False
    are_named = all(_NAMES_AN_OPTION.fullmatch(row.answer) for row in rows) and column.is_text
    return bool(columns.OPTIONS.search(column.name) or (are_named and not column.is_about_the_row))


def _decides(column: Column, rows: Sequence[Unused]) -> bool:
    """Whether many rows ask the same and answer differently, and its value says which answer it is."""
    if column.is_bookkeeping or column.is_numeric or column.is_flag or columns.NOT_FOR_THE_MODEL.search(column.name):
        return False
    answers, by_value = defaultdict[str, set[str]](set), defaultdict[tuple[str, str], set[str]](set)
    for value, row in zip(column.values, rows, strict=True):
        prompt = "\n".join(text for text in row.seen if text != row.answer)
        answers[prompt].add(row.answer)
        by_value[prompt, str(value)].add(row.answer)
    in_doubt = sum(len(answers[prompt]) for prompt in answers if len(answers[prompt]) > 1)
    is_another_label = (
        len({(str(v), row.answer) for v, row in zip(column.values, rows, strict=True)})
        == len(column.distinct)
        < len(rows) / 2
    )
    is_a_code = column.is_about_the_row and len(column.distinct) == len(rows)
    is_settled = all(len(found) == 1 for found in by_value.values())
    return (
        in_doubt > len({*by_value}) / 4
        and is_settled
        and not is_a_code
        and not (is_another_label and len(answers) > len(column.distinct))
    )
