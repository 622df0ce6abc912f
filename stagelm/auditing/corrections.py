"""A copy of a file with some rows removed or relabelled. All else stays as it was written.

A row is relabelled by taking cells from a row that has the wanted label, so they are spelled as the file spells them.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from operator import getitem
from pathlib import Path
from typing import Any

import openpyxl
from xopen import xopen

from stagelm.errors import StagelmError
from stagelm.reading import labelled_texts, tables
from stagelm.reading.json_files import DECODER
from stagelm.reading.json_values import as_written
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source
from stagelm.reading.text_files import open_text

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_CLOSING = re.compile(r"\s*[\]}]")
_AFTER_A_VALUE = re.compile(rf"(?={_CLOSING.pattern})|[ \t]*,?\s*")
_A_KEY, _LONGEST_KEY = re.compile(r'"[^"\n]*"\s*:\s*\Z'), 500  # of a row that an object holds by its id
_OPENING = re.compile(r"[\[{]")

Edit = tuple[int, int, str]  # of a text: from, to, and what stands there instead


@dataclass(frozen=True)
class Change:
    row: Row
    donor: Row | None = None  # None to remove the row
    paths: Sequence[tuple[Any, ...]] = ()  # of keys, to the cells that it takes from the donor

    def takes(self, column: str) -> bool:
        return (column,) in self.paths

    def apply(self, value: Any) -> None:
        for *holders, key in self.paths:
            assert self.donor
            reduce(getitem, holders, value)[key] = reduce(getitem, holders, self.donor.value)[key]


def name_of(source: Source) -> str:
    return (
        f"{source.path.name.strip('<>')}.jsonl" if source.in_memory and not source.path.is_dir() else source.path.name
    )


def write(source: Source, changes: Sequence[Change], path: Path) -> None:
    if source.in_memory:
        (_write_folders if source.path.is_dir() else _write_lines)(source, {c.row.line: c for c in changes}, path)
    elif source.kind == "parquet":
        _write_parquet(source, changes, path)
    elif source.kind == "spreadsheet":
        _write_spreadsheet(source, changes, path)
    else:
        _write_text(source, changes, path)


def _write_lines(source: Source, changes: Mapping[int, Change], path: Path) -> None:
    assert source.in_memory
    with path.open("wb") as file:
        for number, line in enumerate(source.in_memory.lines(), 1):
            if number not in changes:
                file.write(line)
            elif changes[number].donor:
                changes[number].apply(value := DECODER.decode(line.decode()))
                file.write(f"{as_written(value)}\n".encode())


def _write_folders(source: Source, changes: Mapping[int, Change], path: Path) -> None:
    for number, file in enumerate(labelled_texts.in_class_folders(source.path), 1):
        donor = changes[number].donor if number in changes else None
        if donor or number not in changes:
            name = (
                f"{file.parent.name}-{file.name}" if donor else file.name
            )  # its new class may have a file of that name
            folder = path / (donor.value["label"] if donor else file.parent.name)
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def _write_parquet(source: Source, changes: Sequence[Change], path: Path) -> None:
    from pyarrow import parquet

    file = parquet.ParquetFile(source.path)
    table, codec = file.read(), file.metadata.row_group(0).column(0).compression.replace("UNCOMPRESSED", "NONE")
    for place, field in enumerate(table.schema):
        donors = {c.row.line - 1: c.donor.line - 1 for c in changes if c.donor and c.takes(field.name)}
        if donors:
            table = table.set_column(place, field, table[place].take([donors.get(i, i) for i in range(len(table))]))
    removed = {change.row.line - 1 for change in changes if not change.donor}
    parquet.write_table(table.filter([i not in removed for i in range(len(table))]), path, compression=codec)


def _write_spreadsheet(source: Source, changes: Sequence[Change], path: Path) -> None:
    """A row is emptied and not deleted, so that no formula comes to mean another cell."""
    if source.path.suffix.lower() not in (".xlsx", ".xlsm"):
        raise StagelmError(f"{source.path} cannot be written in its format. Save it as .xlsx or CSV, and audit that.")
    book = openpyxl.load_workbook(source.path, keep_vba=source.path.suffix.lower() == ".xlsm", rich_text=True)
    for sheet in (sheet for sheet in book if sheet.sheet_state == "visible"):
        head = [
            [str(cell or "") for cell in cells] for cells in sheet.iter_rows(1, tables.HEADER_LINES, values_only=True)
        ]
        header = tables.find_header(head, source.keys, [False] * len(head))
        if not header.known:
            continue
        edits = []
        for change in changes:
            for column, name in enumerate(header.names, 1):
                given = sheet.cell(change.donor.line, column) if change.donor else None
                if not given or change.takes(name):
                    content = (given.value, given.data_type) if given else (None, "n")
                    edits.append((sheet.cell(change.row.line, column), content))
        for cell, content in edits:
            if cell.coordinate not in sheet.merged_cells:  # which are other rows' too
                cell.value, cell.data_type = content
        break
    book.save(path)


def _write_text(source: Source, changes: Sequence[Change], path: Path) -> None:
    with open_text(source.path, source.encoding) as file:
        encoding = file.encoding.removesuffix("-sig")  # a byte-order mark is kept as a character
        text = file.buffer.read().decode(encoding, "surrogateescape")
    starts = [int(text.startswith("\ufeff")), *accumulate(map(len, _LINE.findall(text)))]
    edit = {"csv": _table_edits, "json": _json_edits, None: _json_edits}.get(source.kind, _line_edits)
    parts, at = list[str](), 0
    for start, stop, new in sorted(edit(source, text, starts, changes)):
        parts += filter(None, [text[at:start], new])
        if edit is _json_edits and not new and parts and _CLOSING.match(text, stop):  # the row before is now the last
            parts[-1] = parts[-1].rstrip().removesuffix(",")
        at = stop
    with xopen(path, "wb", threads=0) as copy:
        copy.write("".join([*parts, text[at:]]).encode(encoding, "surrogateescape"))


def _line_edits(source: Source, text: str, starts: list[int], changes: Sequence[Change]) -> Iterator[Edit]:
    for change in changes:
        start, stop = starts[change.row.line - 1 : change.row.line + 1]
        labels = change.donor and labelled_texts.FASTTEXT_LABEL.finditer(
            text, *starts[change.donor.line - 1 : change.donor.line + 1]
        )
        rest = labelled_texts.FASTTEXT_LABEL.sub("", text[start:stop]).lstrip(" ")
        yield start, stop, " ".join([*(label[0] for label in labels), rest]) if labels else ""


def _table_edits(source: Source, text: str, starts: list[int], changes: Sequence[Change]) -> Iterator[Edit]:
    head = [text[start:stop] for start, stop in pairwise(starts[: tables.HEADER_LINES + 1])]
    separator, header = tables.separator_and_header([line.rstrip("\r\n") + "\n" for line in head], source.keys)
    mark = re.escape(separator)
    a_cell = re.compile(rf' *"[^"]*(?:""[^"]*)*"(?=[{mark}\r\n]|\Z)|[^{mark}\r\n]*')

    def cells_of(row: Row) -> list[re.Match[str]]:
        cells = [next(a_cell.finditer(text, starts[row.line - 1]))]
        while text.startswith(separator, cells[-1].end()):
            cells.append(next(a_cell.finditer(text, cells[-1].end() + 1)))
        return cells

    for change in changes:
        cells = cells_of(change.row)
        if not change.donor:
            yield cells[0].start(), next(_LINE.finditer(text, cells[-1].end())).end(), ""
            continue
        for name, cell, given in zip(header.names, cells, cells_of(change.donor), strict=False):
            if change.takes(name):
                yield *cell.span(), given[0]


def _json_edits(source: Source, text: str, starts: list[int], changes: Sequence[Change]) -> Iterator[Edit]:
    """The rows of a line are gone through in order. Of equal ones, the last are changed."""
    waiting = defaultdict[tuple[int, str], list[Change]](list)
    for change in changes:
        waiting[change.row.line, as_written(change.row.value)].append(change)
    lines, at, found = {change.row.line for change in changes}, 0, []
    for row in (row for row in source.rows() if isinstance(row, Row) and row.line in lines):
        value, start, at = _next_row(text, max(at, starts[row.line - 1]), row.value)
        found += [(own, value, start, at)] if (own := waiting.get((row.line, as_written(row.value)))) else []
    for own, value, start, stop in (place for place in reversed(found) if place[0]):
        change = own.pop()
        if change.donor:
            change.apply(value)
            yield start, stop, _written_like(value, text[start:stop])
        else:
            key = _A_KEY.search(text[(near := max(start - _LONGEST_KEY, 0)) : start])
            yield near + key.start() if key else start, next(_AFTER_A_VALUE.finditer(text, stop)).end(), ""


def _next_row(text: str, start: int, row: Any) -> tuple[Any, int, int]:
    """As it is written, and where. A row within another has also got the keys beside its list, before its own."""
    for opening in _OPENING.finditer(text, start):
        with suppress(ValueError, StagelmError, RecursionError):
            value, stop = DECODER.raw_decode(text, opening.start())
            are_objects = isinstance(value, dict) and isinstance(row, dict)
            if value == row or (are_objects and row | value == row and [*row][-1] in value):
                return value, opening.start(), stop
    raise StagelmError("A row could not be found again in its file. Save the file as JSONL, and audit that.")


def _written_like(value: Any, before: str) -> str:
    """With the same indents, unless that would respell a number."""
    indents, plain = re.findall(r"\n([ \t]*)", before), as_written(value)
    if not indents or plain != json.dumps(value, ensure_ascii=False):
        return plain
    text = json.dumps(value, ensure_ascii=False, indent=indents[0].removeprefix(indents[-1]))
    return text.replace("\n", ("\r\n" if "\r\n" in before else "\n") + indents[-1])
