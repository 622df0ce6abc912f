"""Rows that are Python objects. Each is read as its line of JSONL would be, so that both give the same examples."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from stagelm.errors import BadRowError, printable
from stagelm.reading.json_files import parse_json
from stagelm.reading.json_values import NOT_JSON, is_message
from stagelm.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Remark, Row


@dataclass(frozen=True, eq=False)
class RowsInMemory:
    name: str  # stands in messages where a file's name would
    values: Collection[Any]

    @property
    def is_arrow(self) -> bool:
        """As a `datasets.Dataset` is."""
        return hasattr(self.values, "features")

    def rows(self) -> Iterator[Row | Remark]:
        for number, value in enumerate(self.values, 1):
            try:
                yield Row(number, parse_json(_as_line(value)))
            except BadRowError as error:
                yield Remark(number, "skipped", str(error))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for value in self.values:
            try:
                digest.update(f"{_as_line(value)}\n".encode())
            except BadRowError as error:
                digest.update(f"{error}\n".encode())
        return digest.hexdigest()


def is_row(value: Any) -> bool:
    """A dict, or a conversation without one around it."""
    return isinstance(value, Mapping) or (isinstance(value, list) and bool(value) and is_message(value[0]))


def _as_line(value: Any) -> str:
    try:
        line = json.dumps(value, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRowError(f"it cannot be written as JSON: {printable(str(error), 100)}") from error
    if len(line) > MAX_ROW_CHARACTERS:
        raise BadRowError(TOO_LARGE)
    return line


def _plain(value: Any) -> Any:
    """What is neither text nor a number becomes an object, and so an error only in a column that is used."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's
        return value.tolist()
    if isinstance(value, PurePath | date | time | Decimal | UUID):
        return str(value)
    return dict(value) if isinstance(value, Mapping) else {NOT_JSON: type(value).__name__}
