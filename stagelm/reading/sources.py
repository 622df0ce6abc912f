"""Give a file, or some rows in memory, to the reader for its kind."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.errors import StagelmError
from stagelm.reading import binary_tables, json_files, preferences, shapes, tables
from stagelm.reading.finding import KINDS, find_files, kind_of
from stagelm.reading.in_memory import RowsInMemory, frame_rows, is_row
from stagelm.reading.keys import Keys
from stagelm.reading.preferences import PreferenceKeys
from stagelm.reading.rows import Notice, Passage, Row, parse_each
from stagelm.reading.shapes import Parsed
from stagelm.reading.tables import ColumnNames
from stagelm.reading.text_files import checked_lines, open_text, read_passages

Entry = str | RowsInMemory  # a file, glob or folder; or rows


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

    def rows(self) -> Iterator[Row | Passage | Notice]:
        is_arrow = self.kind == "parquet"
        for row in self._stored_rows():
            if isinstance(row, Row) and isinstance(self.keys, Keys) and not row.in_cells:
                yield from shapes.inner_rows(shapes.without_arrows_nulls(row) if is_arrow else row, self.keys)
            else:
                yield row

    def _stored_rows(self) -> Iterator[Row | Passage | Notice]:
        if self.in_memory:
            return self.in_memory.rows()
        if self.kind == "parquet":
            return binary_tables.read_parquet(self.path)
        if self.kind == "spreadsheet":
            return binary_tables.read_spreadsheet(self.path, self.keys)
        return self._text_rows()

    def _text_rows(self) -> Iterator[Row | Passage | Notice]:
        with open_text(self.path, self.encoding) as file:
            if self.kind is None and file.read(1000).lstrip()[:1] not in ("{", "["):
                raise StagelmError(f"{self.path} is of no known kind. Give it one of the endings {', '.join(KINDS)}.")
            file.seek(0)
            if self.kind == "text":
                yield from read_passages(file)
            elif self.kind == "csv":
                yield from tables.read_csv(file, self.path, self.keys)
            else:
                yield from json_files.read_json(file, self.path)

    def rows_or_lines(self, key: str) -> Iterator[Row | Notice]:
        """Where rows are prompts, a text file has one on each line."""
        if self.kind != "text":
            yield from (row for row in self.rows() if not isinstance(row, Passage))
            return
        with open_text(self.path, self.encoding) as file:
            for line in checked_lines(file):
                if isinstance(line, Notice):
                    yield line
                elif line[1].strip():
                    yield Row(line[0], {key: line[1].removesuffix("\n")})

    def samples(self, answered: bool = True) -> Iterator[Parsed | Notice]:
        """Each row in its detected shape. Without `answered`, a row may be a prompt alone."""
        assert isinstance(self.keys, Keys)
        for entry in parse_each(self.rows(), partial(shapes.parse, keys=self.keys, answered=answered)):
            yield Parsed(Row(entry.line, None), "text", entry) if isinstance(entry, Passage) else entry

    def preferences(self) -> Iterator[list[Parsed] | Notice]:
        """Each row's chosen and rejected side, or its only one."""
        assert isinstance(self.keys, PreferenceKeys)
        if self.kind == "text":
            raise StagelmError(f"{self.path} is plain text, which has no preferences. Use JSONL or CSV.")
        yield from parse_each(self.rows_or_lines("text"), partial(preferences.parse, keys=self.keys))

    def as_preferences(self, wanted: bool | None, chosen_key: str | None, rejected_key: str | None) -> "Source":
        """If that is wanted, or is left open and the rows are pairs. Otherwise the source stays as it is."""
        wanted = bool(rejected_key) or self._holds_pairs() if wanted is None else wanted
        keys = PreferenceKeys(**vars(self.keys), chosen=chosen_key, rejected=rejected_key)
        return replace(self, keys=keys) if wanted else self

    def _holds_pairs(self) -> bool:
        """Whether its first rows have a rejected answer, and the user has named no answer to learn."""
        assert isinstance(self.keys, Keys)
        if self.kind == "text" or self.keys.answer or self.keys.answer_template or self.keys.text:
            return False
        with suppress(StagelmError):
            rows = islice(replace(self, keys=PreferenceKeys(**vars(self.keys))).rows(), 5)
            return any(isinstance(row, Row) and shapes.is_a_preference(row) for row in rows)
        return False

    def prompts(self) -> Iterator[Parsed | Notice]:
        """Rows that need no answer. A text file has one on each line."""
        if self.kind != "text":
            yield from self.samples(answered=False)
            return
        for row in self.rows_or_lines("prompt"):
            yield row if isinstance(row, Notice) else Parsed(row, "text", Passage(row.line, row.value["prompt"]))


def as_entries(setting: Any, name: str) -> list[Entry]:
    """`setting` is a path, a list of dicts, a DataFrame or a `datasets.Dataset`; or a list of those."""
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
    remedy = "Give a path, a list of dicts, a pandas DataFrame or a datasets.Dataset."
    if isinstance(value, Mapping):
        remedy += ' Of a DatasetDict, pick a split, as in dataset["train"].'
    elif hasattr(value, "iterrows"):  # iterating over a DataFrame itself gives its columns
        return RowsInMemory(f"<{name} rows>", frame_rows(value))
    elif hasattr(value, "columns"):
        remedy += " Of another kind of table, give its rows as dicts."
    elif not (hasattr(value, "__len__") and (isinstance(value, Collection) or hasattr(value, "__getitem__"))):
        remedy += " Data is read more than once, so put a stream into a list."
    else:
        return RowsInMemory(f"<{name} rows>", value)
    raise StagelmError(f"{name} cannot be a {type(value).__name__}. {remedy}")


def find_sources(entry: Entry, setting: str, keys: ColumnNames, encoding: str | None) -> list[Source]:
    if isinstance(entry, RowsInMemory):
        return [Source(Path(entry.name), keys, None, entry)]
    return [Source(path, keys, encoding) for path in find_files(entry, setting)]
