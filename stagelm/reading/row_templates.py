"""A value that is built from a row's columns: by a path such as a.b[0], or a template such as "{a} and {b}"."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from string import Formatter, ascii_uppercase
from typing import Any, NamedTuple

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.json_values import Fields, as_json, as_text, describe, is_scalar
from stagelm.reading.messages import if_structured
from stagelm.reading.options import as_index, options_in

_STEP = re.compile(r"[^.\[\]]+")
_ASKS = re.compile("prompt|instruction|question|query|problem")


class Filled(str):
    """A template's text. It is never read as messages."""

    passage: str | None = None  # the part that may be cut, if the row is too long
    references: tuple[str, ...] = ()  # what it would be with the other answers that are right


class _Field(NamedTuple):
    name: str  # as written, in lower case
    steps: list[str]  # the column, and then keys and places within it
    form: str


class RowTemplate:
    """It has the syntax of `str.format`, but only ever looks up keys, and a row's text is never read as a template.

    A setting that ends in `_key` and has no braces is one field, whose value keeps its type.
    """

    def __init__(self, text: str, setting: str) -> None:
        self._setting, self._parts = setting, list[str | _Field]()
        self.is_a_key = setting.endswith("_key") and "{" not in text
        self.name = text.strip().lower() if self.is_a_key else setting.replace("_key", "_template")
        if self.is_a_key:
            self._parts.append(_Field(self.name, _STEP.findall(self.name) or [self.name], ""))
        else:
            self._parse(text)
        self._fields = [part for part in self._parts if isinstance(part, _Field)]
        self.names = [field.name for field in self._fields]
        self.columns = {*self.names} | {field.steps[0].removesuffix("?") for field in self._fields}

    def _parse(self, text: str) -> None:
        if "\n" not in text:  # a shell leaves \n as it is typed
            text = re.sub(r"\\([n\\])", lambda escape: "\n" if escape[1] == "n" else "\\", text)
        remedy = 'Name a column as in "{question}", and double a brace that is meant as text.'
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise StagelmError(f"{self._setting} cannot be read: {error}. {remedy}") from error
        for literal, name, form, conversion in parsed:
            self._parts.append(literal)
            if name is None:
                continue
            steps = _STEP.findall(name.strip().lower())
            if not steps or conversion or form not in _FORMS:
                raise StagelmError(f"{self._setting} has the field {{{printable(name, 40)}:{form}}}. {remedy}")
            self._parts.append(_Field(name.strip().lower(), steps, form or ""))
        if all(name is None for _, name, _, _ in parsed):
            raise StagelmError(f"{self._setting} names no column, so it would be the same for all rows. {remedy}")

    def is_served_by(self, names: Collection[str]) -> bool:
        return all(field.name in names or field.steps[0] in names or field.name.endswith("?") for field in self._fields)

    def resolve(self, row: Fields) -> set[str]:
        """Put its value into the row, under its name. Returns the other columns that it was made of."""
        if self.is_a_key and (self.name in row or not self.is_served_by(row)):
            return set()
        row[self.name] = self._value(self._fields[0], row) if self.is_a_key else self.fill(row)
        return self.columns - {self.name}

    def fill(self, row: Mapping[str, Any]) -> Filled:
        """`row` has its keys in lower case. Empty if all the values that it needs are."""
        texts = {
            field.name + field.form: _FORMS[field.form](self._value(field, row), field.name) for field in self._fields
        }
        if not any(text.strip() for text in texts.values()):
            return Filled()
        is_optional = any(name.endswith("?") for name in self.names)
        filled = Filled(self._joined(texts).strip() if is_optional else self._joined(texts))
        passages = [texts[field.name] for field in self._fields if not (field.form or _ASKS.search(field.name))]
        filled.passage = max(passages, key=len, default=None)
        for field in (field for field in self._fields if field.form == "any"):
            others = _each(self._value(field, row), field.name)[1:]
            filled.references += tuple(self._joined(texts | {f"{field.name}any": other}) for other in others)
        return filled

    def _joined(self, texts: dict[str, str]) -> str:
        return "".join(part if isinstance(part, str) else texts[part.name + part.form] for part in self._parts)

    def _value(self, field: _Field, row: Mapping[str, Any]) -> Any:
        if field.name in row:  # a column's name may hold a dot
            return row[field.name]
        if field.name.endswith("?") and not self.is_a_key:  # it may be absent
            with suppress(BadRowError):
                return self._value(_Field(field.name[:-1], _STEP.findall(field.name[:-1]), ""), row)
            return None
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
    return "\n".join(option.line for option in options_in(value, name)) or as_lines(if_structured(value), name)


def _each(value: Any, name: str) -> list[str]:
    value = if_structured(value)
    return [as_lines(item, name) for item in value] if isinstance(value, list) else [as_lines(value, name)]


def _as_letter(first: int, value: Any, name: str) -> str:
    number = as_index(value)
    if number is None or not 0 <= number - first < len(ascii_uppercase):
        raise BadRowError(f'"{name}" is not the number of an option, counted from {first}')
    return ascii_uppercase[number - first]


_FORMS: dict[str | None, Callable[[Any, str], str]] = {
    "": as_lines,
    "json": as_json,
    "options": as_options,
    "any": lambda value, name: "".join(_each(value, name)[:1]),
    "letter": partial(_as_letter, 0),
    "letter1": partial(_as_letter, 1),
}
