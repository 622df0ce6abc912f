"""A copy of a file with some rows removed or relabelled. All else stays as it was written.

A row is relabelled by taking cells from a row that has the wanted label, so they are spelled as the file spells them.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import openpyxl
from xopen import xopen

from stagelm.errors import StagelmError
from stagelm.reading import labelled_texts, shapes, tables
from stagelm.reading.json_files import DECODER
from stagelm.reading.json_values import as_written
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source
from stagelm.reading.text_files import open_text

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_AFTER_A_VALUE = re.compile(r"(?=\s*\]\s*\Z)|[ \t]*,?\s*")
_OPENING = re.compile(r"[\[{]")

Edit = tuple[int, int, str]  # of a text: from, to, and what stands there instead


@dataclass(frozen=True)
class Change:
    row: Row
    donor: Row | None = None  # None to remove the row
    keys: Sequence[Any] = ()  # whose cells it takes from the donor

    def apply(self, value: Any) -> None:
        for key in self.keys:
            assert self.donor
            value[key] = self.donor.value[key]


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

    table = parquet.read_table(source.path)
    for key in {key for change in changes for key in change.keys}:
        donors = {
            change.row.line - 1: change.donor.line - 1 for change in changes if change.donor and key in change.keys
        }
        column = table[key].take([donors.get(i, i) for i in range(len(table))])
        table = table.set_column(table.schema.get_field_index(key), table.field(key), column)
    removed = {change.row.line - 1 for change in changes if not change.donor}
    parquet.write_table(table.filter([i not in removed for i in range(len(table))]), path)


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
                if not given or name in change.keys:
                    content = (given.value, given.data_type) if given else (None, "n")
                    edits.append((sheet.cell(change.row.line, column), content))
        for cell, content in edits:
            cell.value, cell.data_type = content
        break
    book.save(path)


def _write_text(source: Source, changes: Sequence[Change], path: Path) -> None:
    with open_text(source.path, source.encoding) as file:
        encoding = file.encoding.removesuffix("-sig")  # a byte-order mark is kept as a character
        text = file.buffer.read().decode(encoding, "surrogateescape")
    starts = [int(text.startswith("\ufeff")), *accumulate(map(len, _LINE.findall(text)))]
    edit = {"csv": _table_edits, "fasttext": _fasttext_edits}.get(source.kind or "", _json_edits)
    parts, at = [], 0
    for start, stop, new in sorted(edit(source, text, starts, changes)):
        parts += [text[at:start], new]
        at = stop
    before, rest = "".join(parts), text[at:]
    if edit is _json_edits and rest.strip() == "]":  # if the last row is gone, the one before loses its comma
        before = before.rstrip().removesuffix(",")
    with xopen(path, "wb", threads=0) as copy:
        copy.write((before + rest).encode(encoding, "surrogateescape"))


def _fasttext_edits(source: Source, text: str, starts: list[int], changes: Sequence[Change]) -> Iterator[Edit]:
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
            if name in change.keys:
                yield *cell.span(), given[0]


def _json_edits(source: Source, text: str, starts: list[int], changes: Sequence[Change]) -> Iterator[Edit]:
    waiting: dict[tuple[int, str], list[Change]] = {}
    for change in changes:
        waiting.setdefault((change.row.line, as_written(change.row.value)), []).append(change)
    lines, at = {change.row.line for change in changes}, 0
    for stored in source.stored_rows():
        if not (isinstance(stored, Row) and stored.line in lines):
            continue
        start, at = _span(text, max(at, starts[stored.line - 1]), stored.value)
        inner = [
            (row, waiting.get((row.line, as_written(row.value)))) for row in shapes.inner_rows(stored, source.keys)
        ]
        found = [own.pop() for _, own in reversed(inner) if own]
        if found and inner[0][0] is stored and not found[0].donor:
            yield start, next(_AFTER_A_VALUE.finditer(text, at)).end(), ""
        elif found:
            holder = [stored.value]
            for change in found:
                _change_within(holder, change)
            yield start, at, _written_like(holder[0], text[start:at])


def _span(text: str, start: int, value: Any) -> tuple[int, int]:
    """Of that value, which is the next but for the bracket of an array around it, or a malformed one before it."""
    for opening in _OPENING.finditer(text, start):
        try:
            found, stop = DECODER.raw_decode(text, opening.start())
        except (ValueError, StagelmError):
            continue
        if found == value:
            return opening.start(), stop
    raise StagelmError("A row could not be found again in its file. Save the file as JSONL, and audit that.")


def _change_within(holder: Any, change: Change) -> bool:
    """To the last value within that is the row."""
    for key, value in reversed(list(holder.items() if isinstance(holder, dict) else enumerate(holder))):
        if _is_the_row(value, change.row.value):
            if change.donor:
                change.apply(value)
            else:
                del holder[key]
            return True
        if isinstance(value, dict | list) and _change_within(value, change):
            return True
    return False


def _is_the_row(value: Any, row: Any) -> bool:
    """A row within another has also got the keys that stand beside its list, before its own."""
    return value == row or (
        isinstance(value, dict) and isinstance(row, dict) and row | value == row and [*row][-1] in value
    )


def _written_like(value: Any, before: str) -> str:
    indents = re.findall(r"\n([ \t]*)", before)
    if not indents:
        return as_written(value)
    text = json.dumps(value, ensure_ascii=False, indent=indents[0].removeprefix(indents[-1]))
    return text.replace("\n", ("\r\n" if "\r\n" in before else "\n") + indents[-1])
