"""A prompt or an answer built from a row's columns, as by "{context}\n\n{question}"."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from string import Formatter, ascii_uppercase
from typing import Any, NamedTuple

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.json_values import as_json, as_text, describe, is_scalar
from stagelm.reading.messages import if_structured

_STEP = re.compile(r"[^.\[\]]+")
_HAS_LABEL = re.compile(r"\s*\(?([A-Za-z]|\d{1,2})\s?[.):](?!\d)")
_NUMBERS = "12345678910"
_LABELS = ("label", "key", "letter", "id")


class _Field(NamedTuple):
    name: str  # as written, in lower case
    steps: list[str]  # the column, and then keys and places within it
    write: Callable[[Any, str], str]


class RowTemplate:
    """It has the syntax of `str.format`, but only ever looks up keys, and a row's text is never read as a template."""

    def __init__(self, text: str, setting: str) -> None:
        if "\n" not in text:  # a shell leaves \n as it is typed
            text = re.sub(r"\\([n\\])", lambda escape: "\n" if escape[1] == "n" else "\\", text)
        self._setting, self._parts = setting, list[str | _Field]()
        remedy = 'Name a column as in "{question}", and double a brace that is meant as text.'
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise StagelmError(f"{setting} cannot be read: {error}. {remedy}") from error
        for literal, name, form, conversion in parsed:
            self._parts.append(literal)
            if name is None:
                continue
            steps = _STEP.findall(name.strip().lower())
            if not steps or conversion or form not in _FORMS:
                raise StagelmError(f"{setting} has the field {{{printable(name, 40)}:{form}}}. {remedy}")
            self._parts.append(_Field(name.strip().lower(), steps, _FORMS[form or ""]))
        fields = [part for part in self._parts if isinstance(part, _Field)]
        self.columns = {field.name for field in fields} | {field.steps[0] for field in fields}
        if not fields:
            raise StagelmError(f"{setting} names no column, so it would be the same for all rows. {remedy}")

    def is_served_by(self, names: Collection[str]) -> bool:
        return all(part.name in names or part.steps[0] in names for part in self._parts if isinstance(part, _Field))

    def fill(self, row: Mapping[str, Any]) -> str:
        """`row` has its keys in lower case. Empty if all the values that it needs are."""
        texts = {i: p.write(self._value(p, row), p.name) for i, p in enumerate(self._parts) if isinstance(p, _Field)}
        if not any(text.strip() for text in texts.values()):
            return ""
        return "".join(part if isinstance(part, str) else texts[i] for i, part in enumerate(self._parts))

    def _value(self, field: _Field, row: Mapping[str, Any]) -> Any:
        if field.name in row:  # a column's name may hold a dot
            return row[field.name]
        value: Any = row
        for step in field.steps:
            value = if_structured(value)
            if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
                value = value[int(step)]
                continue
            keys = {str(key).lower(): key for key in value} if isinstance(value, Mapping) else {}
            if step not in keys:
                found = f"the keys ({printable(', '.join(keys), 200)})" if keys else describe(value)
                raise BadRowError(f'{self._setting} needs "{field.name}", but there is no "{step}" in {found}')
            value = value[keys[step]]
        return value


@lru_cache(maxsize=64)
def row_template(text: str, setting: str) -> RowTemplate:
    return RowTemplate(text, setting)


def as_lines(value: Any, name: str) -> str:
    """Text as it is, a list of texts with one on each line, and anything else as JSON."""
    if isinstance(value, list) and all(map(is_scalar, value)):
        return "\n".join(as_text(item, name) for item in value)
    return as_json(value, name) if isinstance(value, dict | list) else as_text(value, name)


def as_options(value: Any, name: str) -> str:
    value = if_structured(value)
    return _labelled(value, name) or as_lines(value, name)


def option_lines(value: Any, name: str) -> str | None:
    """None unless these are evidently the options of a question: text, or several things with short labels."""
    value = if_structured(value)
    if isinstance(value, dict):
        are_options = "text" in value or all(len(label) < 3 for label in value)
    elif isinstance(value, list):
        are_options = all(is_scalar(item) or (isinstance(item, dict) and "index" not in item) for item in value)
    else:
        return value if isinstance(value, str) else None
    return _labelled(value, name) if are_options else None


def _labelled(value: Any, name: str) -> str | None:
    """Options, one on each line. They keep their own labels, or else get letters."""
    if isinstance(value, dict) and value and all(isinstance(item, list) for item in value.values()):
        value = [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=False)]
    if isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value):
        key = next((key for key in _LABELS if all(key in item for item in value)), None)
        value = {as_text(item[key], name): item["text"] for item in value} if key else [i["text"] for i in value]
    if isinstance(value, list) and all(map(is_scalar, value)):
        texts = [as_text(item, name) for item in value]
        labels = [_HAS_LABEL.match(text) for text in texts]
        marks = "".join(label[1].upper() for label in labels if label)
        is_labelled = len(marks) >= len(texts) and (ascii_uppercase.startswith(marks) or _NUMBERS.startswith(marks))
        if is_labelled or len(texts) > len(ascii_uppercase):
            return "\n".join(texts)
        value = dict(zip(ascii_uppercase, texts, strict=False))
    if isinstance(value, dict) and all(map(is_scalar, value.values())):
        return "\n".join(f"{label}. {as_text(text, name)}" for label, text in value.items() if text is not None)
    return None


_FORMS: dict[str | None, Callable[[Any, str], str]] = {"": as_lines, "json": as_json, "options": as_options}
