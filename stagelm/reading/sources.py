"""Find the files or rows that a setting stands for, and give each to the reader for its kind."""

import glob
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from stagelm import files, ranks
from stagelm.errors import BadRowError, StagelmError, counted
from stagelm.reading import json_files, shapes, tables
from stagelm.reading.in_memory import RowsInMemory, is_row
from stagelm.reading.rows import Passage, Remark, Row
from stagelm.reading.shapes import Keys, Parsed
from stagelm.reading.text_files import checked_lines, open_text, read_passages

log = logging.getLogger(__name__)

Entry = str | RowsInMemory  # a file, glob or folder; or rows

_KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".parquet": "parquet",
}


class ColumnNames(Protocol):
    """What finding a table's header needs to know."""

    hint: ClassVar[str]  # how to name other columns

    def knows(self, name: str) -> bool: ...


@dataclass(frozen=True)
class Source:
    """A file or some rows in memory, and how to read them."""

    path: Path  # for rows in memory, their name in the working directory
    keys: ColumnNames = Keys()  # noqa: RUF009 - it is frozen
    encoding: str | None = None
    in_memory: RowsInMemory | None = None

    @property
    def kind(self) -> str | None:
        return "memory" if self.in_memory else kind_of(self.path)

    def sha256(self) -> str:
        try:
            return self.in_memory.sha256() if self.in_memory else files.sha256(self.path)
        except OSError as error:
            raise StagelmError(f"Could not read {self.path}: {error.strerror}.") from error

    def key(self, content_hash: str) -> list[Any]:
        """All that decides what is read, to name a cache entry by."""
        return [content_hash, self.kind, vars(self.keys), self.encoding]

    def rows(self) -> Iterator[Row | Passage | Remark]:
        kind = self.kind
        if self.in_memory:
            yield from self.in_memory.rows()
            return
        if kind == "parquet":
            yield from tables.read_parquet(self.path)
            return
        with open_text(self.path, self.encoding) as file:
            if kind is None and file.read(1000).lstrip()[:1] not in ("{", "["):
                raise StagelmError(f"{self.path} is of no known kind. Give it one of the endings {', '.join(_KINDS)}.")
            file.seek(0)
            if kind == "text":
                yield from read_passages(file)
            elif kind == "csv":
                yield from tables.read_csv(file, self.path, self.keys.knows, self.keys.hint)
            else:
                yield from json_files.read_json(file, self.path)

    def rows_or_lines(self, key: str) -> Iterator[Row | Remark]:
        """Where rows are prompts, a text file has one on each line."""
        if self.kind != "text":
            yield from (row for row in self.rows() if not isinstance(row, Passage))
            return
        with open_text(self.path, self.encoding) as file:
            for line in checked_lines(file):
                if isinstance(line, Remark):
                    yield line
                elif line[1].strip():
                    yield Row(line[0], {key: line[1].removesuffix("\n")})

    def samples(self, answered: bool = True) -> Iterator[Parsed | Remark]:
        """Each row in its detected shape. Without `answered`, a row may be a prompt alone."""
        assert isinstance(self.keys, Keys)
        for row in self.rows():
            if isinstance(row, Remark):
                yield row
            elif isinstance(row, Passage):
                yield Parsed(Row(row.line, None), "text", row)
            else:
                try:
                    yield shapes.parse(row, self.keys, answered)
                except BadRowError as error:
                    yield row.remark("skipped", str(error))

    def prompts(self) -> Iterator[Parsed | Remark]:
        """Rows that need no answer. A text file has one on each line."""
        if self.kind != "text":
            yield from self.samples(answered=False)
            return
        for row in self.rows_or_lines("prompt"):
            yield row if isinstance(row, Remark) else Parsed(row, "text", Passage(row.line, row.value["prompt"]))


def kind_of(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def as_entries(setting: Any, name: str) -> list[Entry]:
    """`setting` is a path, a list of dicts or a `datasets.Dataset`; or a list of those."""
    if setting is None:
        return []
    if isinstance(setting, list | tuple) and not any(map(is_row, setting)):
        return [_as_entry(item, f"{name} {number}") for number, item in enumerate(setting, 1)]
    return [_as_entry(setting, name)]


def _as_entry(value: Any, name: str) -> Entry:
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, RowsInMemory):
        return value
    remedy = "Give a path, a list of dicts or a datasets.Dataset."
    if isinstance(value, Mapping):
        remedy += ' Of a DatasetDict, pick a split, as in dataset["train"].'
    elif hasattr(value, "columns"):  # iterating over one gives its columns
        remedy += ' Of a DataFrame, give frame.to_dict("records").'
    elif not (hasattr(value, "__len__") and (isinstance(value, Collection) or hasattr(value, "__getitem__"))):
        remedy += " Data is read more than once, so put a stream into a list."
    else:
        return RowsInMemory(f"<{name} rows>", value)
    raise StagelmError(f"{name} cannot be a {type(value).__name__}. {remedy}")


def find_sources(entry: Entry, setting: str, keys: ColumnNames, encoding: str | None) -> list[Source]:
    if isinstance(entry, RowsInMemory):
        return [Source(Path(entry.name), keys, None, entry)]
    return [Source(path, keys, encoding) for path in find_files(entry, setting)]


def find_files(entry: str, setting: str) -> list[Path]:
    """A file itself, a glob's matches, or the data files under a folder; in sorted order."""
    path = Path(entry).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        visible = [Path(name) for name in glob.glob(f"{glob.escape(str(path))}/**", recursive=True)]  # noqa: PTH207
        present = sorted(file for file in visible if file.is_file())
        found = [file for file in present if kind_of(file)]
        if not found:
            raise StagelmError(f"{setting}: the folder {path} holds no file that ends in {', '.join(_KINDS)}.")
        others = [file for file in present if not kind_of(file)]
        if others and ranks.is_first():
            log.warning(f"{setting}: left out {counted(len(others), 'file')} of no known kind, such as {others[0]}")
        return found
    if path.exists():
        raise StagelmError(f"{setting}: {path} is not a regular file. Data is read more than once, so save it to one.")
    found = sorted(Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file())  # noqa: PTH207
    if found:
        return found
    cause = "no file matches" if glob.has_magic(entry) else "there is no file"
    raise StagelmError(f"{setting}: {cause} {path}." + " A list is written as '[a.jsonl, b.jsonl]'." * ("," in entry))
