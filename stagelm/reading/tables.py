"""CSV and TSV, and what spreadsheets share with them. Cells are text and stay text."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import ClassVar, NamedTuple, Protocol, TextIO

from stagelm.errors import StagelmError, printable
from stagelm.reading.finding import ending_of
from stagelm.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Notice, Row
from stagelm.reading.text_files import bounded_lines, encoding_fault

HEADER_LINES = 50  # the header is looked for among this many
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 3
_NAME = re.compile(r"[^\W\d].{0,40}")


class ColumnNames(Protocol):
    """What finding a table's header needs to know."""

    hint: ClassVar[str]  # how to name other columns

    def knows(self, name: str) -> bool: ...

    def suit(self, names: Collection[str]) -> bool:
        """Whether an object with these keys, in lower case, is a row, and not merely something that holds rows."""


class NoHeaderError(StagelmError):
    """No line of a table has a known name. `rows` are its first, by the columns that it seems to have."""

    def __init__(self, cause: str, remedy: str, rows: list[Row]) -> None:
        super().__init__(cause + remedy)
        self.cause, self.rows = cause, rows

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StagelmError, (str(self),)  # for the other ranks


class Header(NamedTuple):
    known: int  # how many of its names mean something
    at: int  # its line, from 0; -1 if the columns have only their numbers
    names: list[str]


def read_csv(file: TextIO, path: Path, columns: ColumnNames) -> Iterator[Row | Notice]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = bounded_lines(file)
    head = list(islice(lines, HEADER_LINES))
    if not any(text is None or text.strip() for _, text in head):
        return
    texts = [text or "" for _, text in head]
    separator, header = separator_and_header(texts, columns)
    fault = None if header.known else encoding_fault(texts[header.at], file)
    if fault:
        raise StagelmError(f"{path}:{header.at + 1}: {fault}.")
    first = () if header.known else islice(_records(deque(head), lines, separator, False), HEADER_LINES)
    check_header(header, path, columns, [record.value for record in first if isinstance(record, Row)])
    if len(header.names) == 1 and ending_of(path) == ".tsv":
        separator = "\t"
    for number, text in enumerate(texts[: max(header.at, 0)], 1):
        if text.strip(_SEPARATORS + ' "\n'):
            yield above_the_header(number, text)
    padded = header.at >= 0 and separator != "\t" and separator + " " in texts[header.at]  # as in "a, b": layout
    for record in _records(deque(head[header.at + 1 :]), lines, separator, padded):
        if isinstance(record, Notice):
            yield record
        elif any(cell.strip() for cell in record.value):
            fault = encoding_fault("".join(record.value), file)
            yield record.notice("skipped", fault) if fault else named(record, header.names)


def separator_and_header(texts: list[str], columns: ColumnNames) -> tuple[str, Header]:
    """Without known names, it is the separator that gives most lines the same number of cells."""
    ranked = []
    for separator in _SEPARATORS:
        lines = [next(csv.reader([text], delimiter=separator, skipinitialspace=True), []) for text in texts]
        records = list(csv.reader(texts, delimiter=separator, skipinitialspace=True))  # a cell may span lines
        width = max(_usual_width(lines), _usual_width(records))
        header = find_header(lines, columns, [f"{separator} " in text for text in texts], width)
        regular = sum(len(cells) == width > 1 for cells in records + lines) if header.at < 0 or not header.known else 0
        known, place, names = _rank(header)
        ranked.append(((known, place, regular, names), separator, header))
    return max(ranked, key=lambda entry: entry[0])[1:]


def _rank(header: Header) -> tuple[int, int, int]:
    return header.known, -max(header.at, 0) if header.known else 0, len(header.names)


def find_header(lines: list[list[str]], columns: ColumnNames, spaced: list[bool], cells: int = 0) -> Header:
    """The line with most known names. If none has any, the widest of the first few.

    A line under others of its own form is data, whatever words it holds. They may be a title, though: if there is only
    one, if the first is no row of names, or if they are `spaced` otherwise, as prose with a comma is.
    """
    headers: list[Header] = []
    forms: list[tuple[int, bool]] = []  # of the lines since the last empty one
    for at, line in enumerate(lines):
        names = [cell.strip() for cell in line]
        width, known = sum(map(bool, names)), sum(map(columns.knows, names))
        as_wide, alike = sum(above == width for above, _ in forms), forms.count((width, spaced[at]))
        is_under_names = alike and all(map(_NAME.fullmatch, filter(None, headers[at - len(forms)].names)))
        is_data = as_wide > _MOST_TITLE_LINES or (is_under_names and alike > (known > 1))
        headers.append(Header(0 if is_data and width > 1 else known, at, names))
        forms = [*forms, (width, spaced[at])] if width else []
    best, numbers = max(headers, key=_rank), [str(i) for i in range(cells or _usual_width(lines))]
    by_number = sum(map(columns.knows, numbers))
    if by_number and not (best.at == 0 and sum(map(columns.knows, set(best.names))) >= max(by_number, 2)):
        return Header(by_number, -1, numbers)
    return best if best.known else max(headers[:5], key=lambda header: sum(map(bool, header.names)))


def _usual_width(lines: list[list[str]]) -> int:
    return mode([len(cells) for cells in lines if cells] or [0])


def check_header(header: Header, path: Path, columns: ColumnNames, records: list[list[str]]) -> None:
    """`records` are the first of the table."""
    if not header.known:
        rows = _likely_rows(records)
        names = list(rows[0].value) if rows and "0" not in rows[0].value else header.names
        place = f"{path}:{header.at + 1}" if names == header.names else path
        cause = f"{place}: no header has known columns; found {printable(', '.join(filter(None, names)), 200)}."
        remedy = f" {columns.hint} If it has no header, name its columns by their numbers, from 0."
        raise NoHeaderError(cause, remedy, rows)
    lowered = [name.lower() for name in header.names]
    for name in lowered:
        if (columns.knows(name) or name == "label") and lowered.count(name) > 1:
            raise StagelmError(f'{path}:{header.at + 1}: two columns are named "{printable(name)}". Rename one.')


def _likely_rows(records: list[list[str]]) -> list[Row]:
    """The first is a header if it looks like names, and unlike the others."""
    width = _usual_width(records)
    records = [[cell.strip() for cell in cells] for cells in records if len(cells) == width and any(cells)]
    first, *others = records or [[]]
    are_names = all(_NAME.fullmatch(cell) and len(cell.split()) < 5 and cell[-1] not in ".?!" for cell in first if cell)
    columns = list(zip(first, zip(*others, strict=True), strict=False))
    heads_numbers = any(cell and not cell.isdigit() and all(map(str.isdigit, below)) for cell, below in columns)
    has_header = (are_names or (heads_numbers and len(others) > 2)) and not any(
        cell and cell in below for cell, below in columns
    )
    names = first if has_header else list(map(str, range(width)))
    values = ({name: cell for name, cell in zip(names, cells, strict=True) if name} for cells in records[has_header:])
    return [Row(line, value, in_cells=True) for line, value in enumerate(values, 1)]


def above_the_header(line: int, text: str) -> Notice:
    return Notice(line, "ignored", f"it stands above the header: {printable(text.strip(), 60)}")


def _records(
    waiting: deque[tuple[int, str | None]], lines: Iterator[tuple[int, str | None]], separator: str, padded: bool
) -> Iterator[Row | Notice]:
    """A record with broken quotes costs only its first line: the lines that it swallowed are read again."""
    taken: list[tuple[int, str | None]] = []

    def feed() -> Iterator[str]:
        size = 0
        for number, text in iter(lambda: waiting.popleft() if waiting else next(lines, None), None):
            size = (size if taken else 0) + len(text or "")
            taken.append((number, text))
            if text is None or size > MAX_ROW_CHARACTERS:
                raise csv.Error(TOO_LARGE)
            yield text

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=padded):
                joins_lines = separator == "\t" and len(taken) > 1
                if joins_lines and all(str(line).count("\t") == len(cells) - 1 > 0 for _, line in taken):
                    raise csv.Error("a stray quote joins lines that are each a row")
                yield Row(taken[0][0], cells)
                taken.clear()
            return
        except csv.Error as error:
            number, text = taken[0]
            waiting.extendleft(reversed(taken[1:]))
            taken.clear()
            if separator == "\t" and text is not None:  # most TSV has no quoting, so a quote is just a character
                yield Row(number, text.removesuffix("\n").split("\t"))
            else:
                yield Notice(number, "skipped", TOO_LARGE if text is None else f"its quotes are broken ({error})")


def named(record: Row, names: list[str]) -> Row | Notice:
    cells = record.value
    if [cell.strip() for cell in cells] == names:
        return record.notice("ignored", "it repeats the header")
    width = max(i for i, name in enumerate(names) if name) + 1
    if any(cell.strip() for cell in cells[width:]):
        return record.notice("skipped", f"it has {len(cells)} cells under {width} columns; is a separator unquoted?")
    cells += [""] * (width - len(cells))
    return Row(record.line, {name: cell for name, cell in zip(names, cells, strict=False) if name}, in_cells=True)
