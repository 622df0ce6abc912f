"""CSV, TSV and Parquet. Cells are text and stay text."""

import csv
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from stagelm.errors import StagelmError, printable
from stagelm.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Remark, Row
from stagelm.reading.text_files import bounded_lines, encoding_fault

_SEPARATORS = ",;\t|"
_TITLE_LINES = 3  # a line under more than this many of its own width is data, whatever words it holds
_HEADER_LINES = 50  # the header is looked for among this many


def read_csv(file: TextIO, path: Path, known: Callable[[str], bool], hint: str) -> Iterator[Row | Remark]:
    """`known` tells which column names mean something; the line that has most of them is the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = bounded_lines(file)
    head = list(islice(lines, _HEADER_LINES))
    if not any(text is None or text.strip() for _, text in head):
        return
    at, separator, names = _find_header([text or "" for _, text in head], known, path, hint)
    for number, text in head[:at]:
        if text and text.strip(_SEPARATORS + ' "\n'):
            yield Remark(number, "ignored", f"it stands above the header: {printable(text.strip(), 60)}")
    padded = separator + " " in (head[at][1] or "") and separator != "\t"  # "a, b": the spaces are layout
    for record in _records(deque(head[at + 1 :]), lines, separator, padded):
        if isinstance(record, Remark):
            yield record
        elif any(cell.strip() for cell in record.value):
            yield _named(record, names, file)


def _find_header(lines: list[str], known: Callable[[str], bool], path: Path, hint: str) -> tuple[int, str, list[str]]:
    candidates = []
    for separator in _SEPARATORS:
        widths: list[int] = []  # of the lines since the last empty one
        for at, text in enumerate(lines):
            names = [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])]
            width = sum(map(bool, names))
            is_data = width > 1 and widths.count(width) > _TITLE_LINES
            candidates.append((0 if is_data else sum(map(known, names)), -at, len(names), separator, names))
            widths = [*widths, width] if width else []
    matches, at, _, separator, names = max(candidates, key=lambda candidate: candidate[:3])
    if not matches:
        first = max((c for c in candidates if c[1] > -5), key=lambda candidate: candidate[2])[4]
        raise StagelmError(f"{path} has no header with known columns; found {printable(', '.join(first), 200)}. {hint}")
    lowered = [name.lower() for name in names]
    twice = next((name for name in lowered if (known(name) or name == "label") and lowered.count(name) > 1), None)
    if twice:
        raise StagelmError(f'{path}:{1 - at}: two columns are named "{printable(twice)}". Rename one.')
    if len(names) == 1 and path.name.lower().removesuffix(".gz").endswith(".tsv"):
        separator = "\t"
    return -at, separator, names


def _records(
    waiting: deque[tuple[int, str | None]], lines: Iterator[tuple[int, str | None]], separator: str, padded: bool
) -> Iterator[Row | Remark]:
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
                if (
                    separator == "\t"
                    and len(taken) > 1
                    and all(str(t).count("\t") == len(cells) - 1 > 0 for _, t in taken)
                ):
                    cause = f"a quoted cell joins {len(taken)} lines that each look like a row; is its quote a stray?"
                    yield Remark(taken[0][0], "ambiguous", cause)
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
                yield Remark(number, "skipped", TOO_LARGE if text is None else f"its quotes are broken ({error})")


def _named(record: Row, names: list[str], file: TextIO) -> Row | Remark:
    cells = record.value
    fault = encoding_fault("".join(cells), file)
    if fault:
        return record.remark("skipped", fault)
    if [cell.strip() for cell in cells] == names:
        return record.remark("ignored", "it repeats the header")
    width = max(i for i, name in enumerate(names) if name) + 1
    if any(cell.strip() for cell in cells[width:]):
        return record.remark("skipped", f"it has {len(cells)} cells under {width} columns; is a separator unquoted?")
    cells += [""] * (width - len(cells))
    return Row(record.line, {name: cell for name, cell in zip(names, cells, strict=False) if name})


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
