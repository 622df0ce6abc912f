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

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.json_files import parse_json
from stagelm.reading.json_values import NOT_JSON, is_message
from stagelm.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Notice, Row
from stagelm.reading.shapes import without_arrows_nulls


@dataclass(frozen=True, eq=False)
class RowsInMemory:
    name: str  # stands in messages where a file's name would
    values: Collection[Any]

    def rows(self) -> Iterator[Row | Notice]:
        for number, value in enumerate(self.values, 1):
            try:
                yield Row(number, parse_json(self._line(value)))
            except BadRowError as error:
                yield Notice(number, "skipped", str(error))

    def lines(self) -> Iterator[bytes]:
        """As a JSONL file would have them. A row that cannot be written leaves a bad line in its place."""
        for value in self.values:
            try:
                yield f"{self._line(value)}\n".encode()
            except BadRowError as error:
                yield f"{error}\n".encode()

    def _line(self, value: Any) -> str:
        is_arrow = hasattr(self.values, "features")  # as a `datasets.Dataset` is
        return _as_line(without_arrows_nulls(Row(0, value)).value if is_arrow else value)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for line in self.lines():
            digest.update(line)
        return digest.hexdigest()


def frame_rows(frame: Any) -> list[dict[Any, Any]]:
    """A DataFrame's rows, with each cell as pandas shows it, and None where one is missing."""
    if frame.columns.has_duplicates:
        raise StagelmError(f"The DataFrame has two columns named {frame.columns[frame.columns.duplicated()][0]}.")
    columns = {name: _cells(column) for name, column in frame.items()}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _cells(column: Any) -> list[Any]:
    is_missing = column.isna().tolist()
    if column.dtype.kind in "Mm":  # a date gets no time of day
        column = column.astype(str)
    elif column.dtype == "float32":  # 0.1 gains no digits
        column = column.astype(str).astype(float)
    if column.dtype.kind == "f" and any(is_missing):  # one gap turns a column of whole numbers into floats
        column = column.convert_dtypes()
    return [None if missing else cell for cell, missing in zip(column.tolist(), is_missing, strict=True)]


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
