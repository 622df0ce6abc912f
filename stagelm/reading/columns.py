"""What a column holds, as far as its name and a sample of its values tell."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stagelm.errors import printable
from stagelm.reading.json_values import Fields, are_turns, as_written, is_scalar
from stagelm.reading.keys import PASSAGE_KEYS
from stagelm.reading.messages import if_structured
from stagelm.reading.rows import Row


def named(*words: str) -> re.Pattern[str]:
    """Finds any of these as a word of a column's name, as `answer` in `gold_answer2` or in `answerText`."""
    return re.compile(rf"(?<![a-z])({'|'.join(words)})(s|text|title|body)?(?![a-z])")


OPTION = re.compile(
    r"((opt?|option|choice|ending|sol|solution|answer|ans|candidate|alternative)[_ ]?)\(?([a-j]|\d)\)?|\(?[a-j]\)?"
)
OPTIONS = named("option", "choice", "ending", "candidate", "alternative", "possible", "answers")
AN_ANSWER = named(
    *("answer", "response", "output", "completion", "reply", "solution", "summary", "summaries", "highlight", "tldr"),
    *("translation", "target", "tgt", "reference", "ref", "correct", "gold", "sql", "code", "command", "cmd", "result"),
    *("truth", "expected"),
)
REASONING = named("rationale", "explanation", "exp", "reason", "reasoning", "thinking", "thought", "cot", "step")
# These give the answer away, or are about the row and no part of it.
NOT_FOR_THE_MODEL = named(
    *("incorrect", "wrong", "rejected", "chosen", "negative", "distractor", "canary", "test", "tok", "token", "parse"),
    *("note", "comment_on", "remark", "critique", "feedback", "justification", "generation", "annotation"),
    *("annotator", "error", "reviewer", "prediction", "pred", "support", "supporting"),
)
# However short they are, an answer depends on them.
A_CONDITION = re.compile(r"aspect(_term)?|term|entity|(target|tgt|to)_lang(uage)?|schema|table")
NO_VALUE = {"", "n/a", "#n/a", "na", "nan", "null", "none", "-"}
MOST_COLUMNS = 1000

_ID = named("id", "idx", "index", "uid", "uuid", "guid", "qid", "hash", "fname", "filename", "file", "path", "unnamed")
_WHO_AND_WHEN = named(
    *(
        "dataset",
        "split",
        "subset",
        "model",
        "author",
        "generator",
        "origin",
        "worker",
        "writer",
        "annotator",
        "user",
        "username",
    ),
    *("date", "time", "timestamp", "created", "updated", "timezone", "label"),
)
_ABOUT_THE_ROW = named(
    *("source", "category", "subcategory", "topic", "subject", "domain", "task", "type", "name", "lang", "language"),
    *("tag", "genre", "location", "keyword", "level", "difficulty"),
)
_METADATA = re.compile(r"(meta|metadata|(extra_|original_)?info)(\..*)?")
_NEVER_PROSE = named("licen[cs]e", "url", "link", "canary", "attribution", "copyright")
_A_CREDIT = re.compile(r"https?://\S+$|cc[- ]?(by|0)\b")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?")
_FEWEST_WORDS, _WORDS_OF_A_NAME = 3, 7
_LETTERS_OF_A_WORD = 2  # in scripts that put no spaces between words


@dataclass(eq=False)
class Column:
    name: str  # in lower case; a path, if it lies within another
    values: list[Any]  # those that are not empty
    is_needed: bool = False  # the rows show that their answers depend on it
    is_optional: bool = False  # some rows lack its key

    @property
    def field(self) -> str:
        """As a template names it."""
        return f"{self.name}?" if self.is_optional else self.name

    @cached_property
    def _words(self) -> int:
        """That a quarter of its values reach."""
        filled = (if_structured(value) for value in self.values if str(value).strip().lower() not in NO_VALUE)
        counts = sorted(map(_words_in, filled)) or [0]
        return counts[len(counts) * 3 // 4]

    @cached_property
    def distinct(self) -> set[str]:
        return {value.strip().lower() if isinstance(value, str) else as_written(value) for value in self.values}

    @property
    def is_scalar(self) -> bool:
        return all(is_scalar(if_structured(value)) for value in self.values)

    @property
    def is_text(self) -> bool:
        """Or a list of texts."""
        items = (item for value in self.values for item in (value if isinstance(value, list) else [value]))
        return all(isinstance(item, str) for item in items)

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
    def is_bookkeeping(self) -> bool:
        """An id, a credit, or who made the row and when."""
        credits = sum(bool(_A_CREDIT.match(value)) for value in self.distinct)
        if _NEVER_PROSE.search(self.name) or credits > len(self.distinct) / 2:
            return True
        if _METADATA.fullmatch(self.name):
            inner = {self.name.rpartition(".")[2], *(key for v in self.values if isinstance(v, dict) for key in v)}
            return inner.isdisjoint(PASSAGE_KEYS)
        is_named_so = _ID.search(self.name) or _WHO_AND_WHEN.search(self.name)
        return bool(is_named_so and self._words <= _WORDS_OF_A_NAME)

    @property
    def is_about_the_row(self) -> bool:
        """Also a source, a topic, or a code that each row has for itself."""
        is_unique = len(self.distinct) == len(self.values)
        is_a_code = (
            is_unique
            and len(self.values) > 1
            and all(re.fullmatch(r"[\w.:#/-]*\d[\w.:#/-]*", v) for v in self.distinct)
        )
        most_words = _FEWEST_WORDS if len(self.distinct) > max(len(self.values) / 2, 1) else _WORDS_OF_A_NAME
        is_named_so = _ABOUT_THE_ROW.search(self.name) and self._words <= most_words
        return self.is_bookkeeping or bool(is_named_so) or (is_a_code and self._words <= 1)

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
        value = next((value for value in self.values if str(value).strip().lower() not in NO_VALUE), self.values[0])
        return printable(value if isinstance(value, str) else as_written(value), 70)


def columns_of(rows: Iterable[Fields]) -> list[Column]:
    found: dict[str, Column] = {}
    rows = [fields for fields in rows if fields]
    for fields in rows:
        for name, value in fields.items():
            if value not in (None, "", [], {}):
                found.setdefault(name, Column(name, [])).values.append(value)
    for column in list(found.values())[:MOST_COLUMNS]:
        column.is_optional = any(column.name not in fields for fields in rows)
    return list(found.values())[:MOST_COLUMNS]


def lettered(found: Iterable[Column], has_header: bool = False) -> list[Column]:
    """Those that are each one option of a question."""
    found = [column for column in found if not column.is_flag]
    options = [column for column in found if OPTION.fullmatch(column.name)]
    is_named = has_header or any(not column.name.isdigit() for column in found)
    options = options or [column for column in found if column.name.isdigit() and is_named]
    return options if len(options) > 1 else []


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


def _words_in(value: Any) -> int:
    """Of a list, in a usual item; of an object, in its longest text."""
    counts = sorted(map(_count_words, texts_in(value))) or [0]
    is_flat = isinstance(value, list) and all(map(is_scalar, value))
    return counts[len(counts) // 2 if is_flat else -1]


def _count_words(text: str) -> int:
    start = text[:200]
    words = sum(any(map(str.isalpha, word)) and "://" not in word for word in start.split())
    unspaced = sum(letter.isalpha() and ord(letter) >= 0x0E00 for letter in start) if not start.isascii() else 0
    return max(words, unspaced // _LETTERS_OF_A_WORD)
