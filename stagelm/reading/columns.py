"""What a column holds, as far as its name and a sample of its values tell."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

from stagelm.errors import printable
from stagelm.reading.json_values import Fields, are_turns, as_written, is_scalar
from stagelm.reading.messages import if_structured
from stagelm.reading.rows import Row


def named(*words: str) -> re.Pattern[str]:
    """Finds any of these as a word of a column's name, as `answer` in `gold_answer2`."""
    return re.compile(rf"(?<![a-z])({'|'.join(words)})s?(?![a-z])")


OPTION = re.compile(r"(op|option|choice|ending|sol|solution|answer|ans|candidate|alternative)[_ ]?([a-j]|\d)|[a-j]")
OPTIONS = named("option", "choice", "ending", "candidate", "alternative")
AN_ANSWER = named(
    *("answer", "response", "output", "completion", "reply", "solution", "summary", "summaries", "highlight", "tldr"),
    *("translation", "target", "tgt", "reference", "ref", "correct", "gold", "sql", "code", "command", "cmd", "result"),
)
REASONING = named("rationale", "explanation", "exp", "reason", "reasoning", "thinking", "thought", "cot", "step")
# These give the answer away, or are about the row and no part of it.
NOT_FOR_THE_MODEL = named(
    *("incorrect", "wrong", "rejected", "chosen", "negative", "distractor", "canary", "test", "tok", "token", "parse"),
    *("note", "comment_on", "remark", "critique", "feedback", "justification", "original", "generation", "annotation"),
    *("annotator", "reviewer", "prediction", "support", "supporting"),
)
_ID = named("id", "idx", "index", "uid", "uuid", "guid", "qid", "hash", "fname", "filename", "file", "path", "unnamed")
_ABOUT_THE_ROW = named(
    *("source", "dataset", "split", "subset", "category", "subcategory", "topic", "subject", "domain", "task", "type"),
    *("model", "author", "name", "lang", "language", "date", "time", "timestamp", "created", "updated", "tag", "genre"),
    *("location", "keyword", "level", "difficulty", "origin", "generator", "label", "timezone", "username"),
)
_NEVER_PROSE = named("meta", "metadata", "info", "licen[cs]e", "url", "link", "canary", "attribution", "copyright")
_A_CREDIT = re.compile(r"https?://\S+$|CC[- ]?(BY|0)\b")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?")
_FEWEST_WORDS, _WORDS_OF_A_NAME = 3, 7
_LETTERS_OF_A_WORD = 2  # in scripts that put no spaces between words


@dataclass
class Column:
    name: str  # in lower case; a path, if it lies within another
    values: list[Any]  # those that are not empty

    @cached_property
    def _words(self) -> float:
        return median([max(map(_count_words, texts_in(value)), default=0) for value in self.values] or [0])

    @cached_property
    def distinct(self) -> set[str]:
        return {value.strip().lower() if isinstance(value, str) else as_written(value) for value in self.values}

    @property
    def is_scalar(self) -> bool:
        return all(is_scalar(if_structured(value)) for value in self.values)

    @property
    def is_numeric(self) -> bool:
        return all(map(_NUMBER.fullmatch, self.distinct))

    @property
    def is_flag(self) -> bool:
        return self.distinct <= {"0", "1", "0.0", "1.0", "true", "false", "yes", "no", "x"}

    @property
    def holds_turns(self) -> bool:
        return are_turns(if_structured(self.values[0]))

    @property
    def is_about_the_row(self) -> bool:
        """An id, a counter, a source and the like."""
        if _NEVER_PROSE.search(self.name) or _A_CREDIT.match(str(self.values[0])):
            return True
        is_an_id = len(self.distinct) == len(self.values) > 1 and all(
            re.fullmatch(r"\S*\d\S*", v) for v in self.distinct
        )
        is_named_so = _ID.search(self.name) or _ABOUT_THE_ROW.search(self.name)
        return bool(is_named_so and self._words <= _WORDS_OF_A_NAME) or (is_an_id and self._words <= 1)

    @property
    def is_categorical(self) -> bool:
        return self._words <= _WORDS_OF_A_NAME and len(self.distinct) <= max(
            len(self.values) * 0.6, 0 if self.is_prose else 2
        )

    @property
    def is_prose(self) -> bool:
        repeats = len(self.distinct) * 4 <= len(self.values)
        is_a_name = repeats and self._words <= _WORDS_OF_A_NAME and not any(v[-1:] in ".?!:" for v in self.distinct)
        return self._words >= _FEWEST_WORDS and not is_a_name and not self.is_about_the_row

    @property
    def example(self) -> str:
        return printable(self.values[0] if isinstance(self.values[0], str) else as_written(self.values[0]), 70)


def columns_of(rows: Iterable[Fields]) -> list[Column]:
    found: dict[str, Column] = {}
    for fields in rows:
        for name, value in fields.items():
            if value not in (None, "", [], {}):
                found.setdefault(name, Column(name, [])).values.append(value)
    return list(found.values())


def fields_of(row: Row) -> Fields:
    """Empty unless it is an object."""
    return {str(key).strip().lower(): value for key, value in row.value.items()} if isinstance(row.value, dict) else {}


def flattened(fields: Fields, prefix: str = "") -> Fields:
    """With a path for each value within an object. Options, and an answer that is an object, stay whole."""
    flat: Fields = {}
    for key, value in fields.items():
        name = f"{prefix}{str(key).strip().lower()}"
        is_whole = OPTIONS.search(name.rpartition(".")[2]) or (
            AN_ANSWER.search(name) and len(fields) > 1 and _is_data(value)
        )
        flat |= flattened(value, f"{name}.") if isinstance(value, dict) and not is_whole else {name: value}
    return flat


def _is_data(value: Any) -> bool:
    """Unlike a translation, whose keys are languages."""
    return not (isinstance(value, dict) and all(len(key) == 2 or key == "text" for key in value))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def _count_words(text: str) -> int:
    start = text[:200]
    words = sum(any(map(str.isalpha, word)) and "://" not in word for word in start.split())
    unspaced = sum(letter.isalpha() and ord(letter) >= 0x0E00 for letter in start) if not start.isascii() else 0
    return max(words, unspaced // _LETTERS_OF_A_WORD)
