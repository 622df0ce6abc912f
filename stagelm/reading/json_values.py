"""JSON values as the user wrote them."""

import json
from typing import Any

from stagelm.errors import BadRowError, printable


class WrittenNumber(float):
    """A number that remembers how it was written, so that the answer 1.50 is not taught as 1.5."""

    text: str

    def __new__(cls, text: str) -> "WrittenNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def as_written(value: Any) -> str:
    """JSON in which numbers keep the spelling that they were read with."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_written(str(key))}: {as_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_written, value)) + "]"
    return value.text if isinstance(value, WrittenNumber) else json.dumps(value, ensure_ascii=False, default=str)


def lowered(value: Any, what: str) -> dict[str, Any]:
    """An object with its keys in lower case."""
    if not isinstance(value, dict):
        raise BadRowError(f"{what} is {describe(value)}, not an object")
    fields = {str(key).strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        fields = {}
        for key, item in value.items():  # tables fill a row's unused spellings with null
            if item is not None and fields.setdefault(str(key).strip().lower(), item) != item:
                raise BadRowError(f'{what} has the key "{printable(key, 40)}" twice, in different letter case')
    return fields


def describe(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", bytes: "binary data"}
    return "null" if value is None else kinds.get(type(value), "a number")


def as_text(value: Any, field: str) -> str:
    """A scalar as it was written. Null is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list | bytes):
        raise BadRowError(f'"{field}" is {describe(value)}, not text')
    if isinstance(value, WrittenNumber):
        return value.text
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
