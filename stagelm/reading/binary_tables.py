"""Spreadsheets and Parquet."""

from collections.abc import Iterator
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from stagelm.errors import StagelmError, printable
from stagelm.reading import tables
from stagelm.reading.rows import Notice, Row


def read_spreadsheet(path: Path, columns: tables.ColumnNames) -> Iterator[Row | Notice]:
    """The first visible sheet that has a header. Others are named, since one may well hold the test rows."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            yield from _read_sheets(book, sheets, path, columns)
    except (CalamineError, OSError) as error:
        raise StagelmError(f"Could not read {path} as a spreadsheet: {printable(str(error), 200)}") from error


def _read_sheets(book: Any, sheets: list[str], path: Path, columns: tables.ColumnNames) -> Iterator[Row | Notice]:
    headers: list[tables.Header] = []
    first: list[list[str]] = []
    for name in sheets:
        sheet = book.get_sheet_by_name(name)
        if sheet.start is None:
            continue
        lines = ([_text(cell) for cell in cells] for cells in sheet.iter_rows())
        head = list(islice(lines, tables.HEADER_LINES))
        first = first or head
        header = tables.find_header(head, columns, [False] * len(head))
        if not header.known or any(earlier.known for earlier in headers):
            yield Notice(1, "ignored", f'the sheet "{printable(name, 60)}" is not read; to use it, save it as a file')
        else:
            tables.check_header(header, path, columns, head)
            yield from _read_rows(chain(head, lines), header)
        headers.append(header)
    if headers and not any(header.known for header in headers):
        tables.check_header(headers[0], path, columns, first)


def _read_rows(lines: Iterator[list[str]], header: tables.Header) -> Iterator[Row | Notice]:
    for at, cells in enumerate(lines):
        if at == header.at or not any(cell.strip() for cell in cells):
            continue
        if at < header.at:
            yield tables.above_the_header(at + 1, " ".join(cells))
        else:
            yield tables.named(Row(at + 1, cells), header.names)


def _text(cell: Any) -> str:
    """As a spreadsheet shows a cell that has no format of its own, but a date as in ISO 8601."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return str(cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell)


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise StagelmError(f"Reading {path} needs the parquet extra, which is: pip install pyarrow") from error
    try:
        with parquet.ParquetFile(path) as file:
            values = (value for batch in file.iter_batches(batch_size=1000) for value in batch.to_pylist())
            yield from (Row(number, value) for number, value in enumerate(values, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise StagelmError(f"Could not read {path} as Parquet: {printable(str(error), 200)}") from error
