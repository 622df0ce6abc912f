"""JSON values as the user wrote them."""

import json
from collections.abc import Mapping
from typing import Any, TypeGuard

from stagelm.errors import BadRowError, printable

Fields = dict[str, Any]

NOT_JSON = "python_type"  # the one key of an object that stands for what JSON cannot hold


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


def as_json(value: Any, field: str) -> str:
    text = as_written(value)
    if f'{{"{NOT_JSON}": ' in text:
        raise BadRowError(f'"{field}" holds a Python object, which is neither text nor JSON')
    return text


def is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(str(key).lower() in ("role", "from") for key in value)


def is_turn(value: Any) -> bool:
    """Stricter: a row, or an object that is to be learned as JSON, may have a "role" or a "from" too."""
    keys = {str(key).lower() for key in value} if is_message(value) else set()
    return not keys.isdisjoint(("content", "value", "tool_calls", "parts")) and keys.isdisjoint(("prompt", "messages"))


def are_turns(value: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def without_null_fields(value: Any) -> Any:
    """Arrow gives each object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_null_fields(item) for key, item in value.items() if item is not None}
    return [without_null_fields(item) for item in value] if isinstance(value, list) else value


def lowered(value: Any, what: str) -> Fields:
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


def row_fields(value: Any) -> Fields:
    """A row with its keys in lower case. A bare list is a conversation."""
    return {"messages": value} if isinstance(value, list) else lowered(value, "the row")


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
