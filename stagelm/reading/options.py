"""The options of a multiple-choice question, and an answer that is given as the number of one."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from stagelm.reading.json_values import as_text, is_scalar
from stagelm.reading.messages import if_structured

OPTION_KEYS = ("options", "choices")

_HAS_LABEL = re.compile(r"\s*\(?([A-Za-z]|\d{1,2})\s?(?:\)|[.:](?!\d))")
_AN_OPTIONS_KEY = re.compile(r"(?i)((option|choice|opt|answer)[_ ]?)?.{1,2}")
_NUMBERS = "12345678910"
_LABELS = ("label", "key", "letter", "id")
_TEXTS = {"text", "value"}
_NEARLY_ALL = 0.95
_ENOUGH_TO_SHOW_A_ZERO = 5  # rows


class Option(NamedTuple):
    label: str
    text: str
    line: str  # as the model sees it


def options_in(value: Any, name: str) -> list[Option]:
    """They keep their own labels, or else get letters. Empty if the value holds no options."""
    value = if_structured(value)
    if isinstance(value, str) and "|" in value and not _HAS_LABEL.match(value):
        value = [text.strip() for text in value.split("|")]
    if isinstance(value, dict) and value and all(isinstance(item, list) for item in value.values()):
        value = [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=False)]
    if isinstance(value, list) and value and all(isinstance(item, dict) and item.keys() & _TEXTS for item in value):
        value = [item | {"text": item[min(item.keys() & _TEXTS)]} for item in value]
        key = next((key for key in _LABELS if all(is_scalar(item.get(key, [])) for item in value)), None)
        value = {as_text(item[key], name): item["text"] for item in value} if key else [i["text"] for i in value]
    if isinstance(value, list) and all(map(is_scalar, value)):
        texts = [as_text(item, name) for item in value]
        labels = [label for label in map(_HAS_LABEL.match, texts) if label]
        marks = "".join(label[1].upper() for label in labels)
        if len(labels) == len(texts) and (ascii_uppercase.startswith(marks) or _NUMBERS.startswith(marks)):
            return [Option(label[1], label.string[label.end() :].strip(), label.string) for label in labels]
        if len(texts) > len(ascii_uppercase):
            return [Option(text, text, text) for text in texts]
        value = dict(zip(ascii_uppercase, texts, strict=False))
    if isinstance(value, dict) and all(map(is_scalar, value.values())):
        given = {label: as_text(text, name) for label, text in value.items() if text is not None}
        return [Option(label, text, f"{label}. {text}") for label, text in given.items()]
    return []


def evident_options(value: Any, name: str) -> list[Option]:
    """Logs of an API have settings and completions under the same names."""
    value = if_structured(value)
    if isinstance(value, dict):
        are_options = "text" in value or all(map(_AN_OPTIONS_KEY.fullmatch, value))
    else:
        items = value if isinstance(value, list) else ()
        are_options = all(is_scalar(item) or (isinstance(item, dict) and "index" not in item) for item in items)
    return options_in(value, name) if are_options else []


def as_index(answer: Any) -> int | None:
    number = re.fullmatch(r"(\d{1,3})(\.0)?", str(answer).strip(), re.ASCII)
    return int(number[1]) if number else None


def readings(rows: Sequence[tuple[Any, Sequence[Option]]]) -> list[int | None]:
    """What answers that are numbers may be: an option's place from 0, its place from 1, or (None) its own text."""
    numbers = [(number, options) for answer, options in rows if (number := as_index(answer)) is not None]

    def holds(verdicts: list[bool]) -> bool:
        return sum(verdicts) >= _NEARLY_ALL * len(numbers)

    if not numbers or holds([str(n) in (option.label for option in options) for n, options in numbers]):
        return [None]
    found: list[int | None] = [i for i in (0, 1) if holds([0 <= n - i < len(options) for n, options in numbers])]
    if found == [0, 1] and len(numbers) < _ENOUGH_TO_SHOW_A_ZERO and all(type(answer) is int for answer, _ in rows):
        found = [0]  # as MMLU and most of the hub count
    is_text = len(numbers) < len(rows) / 2 or holds([str(n) in (o.text for o in options) for n, options in numbers])
    return [*found, None] if is_text or not found else found
