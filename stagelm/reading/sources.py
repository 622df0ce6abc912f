"""Give a file, or some rows in memory, to the reader for its kind."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.errors import StagelmError
from stagelm.reading import binary_tables, candidates, json_files, labelled_texts, shapes, tables
from stagelm.reading.answers import AnswerReader
from stagelm.reading.columns import columns_of, fields_of
from stagelm.reading.finding import KINDS, find_files, here, kind_of
from stagelm.reading.in_memory import RowsInMemory, frame_rows, is_row
from stagelm.reading.keys import Keys, PreferenceKeys
from stagelm.reading.left_out import SAMPLE
from stagelm.reading.preferences import PreferenceReader
from stagelm.reading.rows import Notice, Passage, Row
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

    @cached_property
    def kind(self) -> str | None:
        """By its ending; but a .txt, or a file without a known one, may hold rows."""
        kind = "memory" if self.in_memory else kind_of(self.path)
        is_plain = isinstance(self.keys, Keys) and (self.keys.is_lenient or self.keys.text == "text")
        if kind not in ("text", None) or is_plain:
            return kind
        with open_text(self.path, self.encoding) as file:
            content = labelled_texts.content_of(file)
        if content == "text" and kind and isinstance(self.keys, Keys) and self.keys.knows("0") | self.keys.knows("1"):
            return "csv"
        return kind if content == "text" else content

    def sha256(self) -> str:
        try:
            return self.in_memory.sha256() if self.in_memory else files.sha256(self.path)
        except OSError as error:
            raise StagelmError(f"Could not read {self.path}: {error.strerror}.") from error

    def key(self, content_hash: str) -> list[Any]:
        """All that decides what is read, to name a cache entry by."""
        return [content_hash, self.kind, type(self.keys).__name__, vars(self.keys), self.encoding]

    def rows(self) -> Iterator[Row | Passage | Notice]:
        is_arrow = self.kind == "parquet"
        for row in self.stored_rows():
            if isinstance(row, Row) and not row.in_cells:
                yield from shapes.inner_rows(shapes.without_arrows_nulls(row) if is_arrow else row, self.keys)
            else:
                yield row

    def stored_rows(self) -> Iterator[Row | Passage | Notice]:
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
            elif self.kind == "fasttext":
                yield from labelled_texts.read_fasttext(file)
            elif self.kind == "tagged":
                raise StagelmError(
                    f"{self.path} has a word and its tags on each line, as CoNLL does. Give each sentence a row, with "
                    "a prompt and an answer. To learn the file as plain text all the same, add:\n  --data.text_key text"
                )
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

    def samples(self, answered: bool = True, stops_at_prose: bool = False) -> Iterator[Parsed | Notice]:
        """Each row in its detected shape. Without `answered`, a row may be a prompt alone."""
        assert isinstance(self.keys, Keys)
        rows, reader = self.rows(), AnswerReader(self.path, self.keys, answered, answered or stops_at_prose)
        for entry in rows if self.kind == "text" else reader.read(rows):
            assert not isinstance(entry, Row)
            yield Parsed(Row(entry.line, None), "text", entry) if isinstance(entry, Passage) else entry

    def preferences(self) -> Iterator[list[Parsed] | Notice]:
        """Each row's chosen and rejected side, or its only one."""
        assert isinstance(self.keys, PreferenceKeys)
        if self.kind == "text":
            raise StagelmError(f"{self.path} is plain text, which has no preferences. Use JSONL or CSV.")
        yield from PreferenceReader(self.path, self.keys).read(self.rows())

    def as_preferences(self, wanted: bool | None = True) -> "Source":
        """If that is wanted, or is left open and the rows are pairs. Otherwise the source stays as it is."""
        assert isinstance(self.keys, Keys)
        with_sides = replace(self, keys=PreferenceKeys(**vars(self.keys)))
        return with_sides if (with_sides._holds_pairs() if wanted is None else wanted) else self

    def _holds_pairs(self) -> bool:
        """Whether its first rows have a rejected answer or two candidates, and the user has named none to learn."""
        keys = self.keys
        assert isinstance(keys, Keys)
        if keys.rejected or keys.candidates:
            return True
        if self.kind == "text" or keys.answer or keys.answer_template or keys.text:
            return False
        with suppress(StagelmError):
            rows = [row for row in islice(self.rows(), SAMPLE) if isinstance(row, Row)]
            found = columns_of(map(fields_of, rows))
            return any(map(shapes.is_a_preference, rows[:5])) or any(
                way.is_sure for way in candidates.possible(found, keys.label)
            )
        return False

    def prompts(self, stops_at_prose: bool = False) -> Iterator[Parsed | Notice]:
        """Rows that need no answer. A text file has one on each line."""
        if self.kind != "text":
            yield from self.samples(False, stops_at_prose)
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
    folder = here(entry, setting)
    texts = labelled_texts.in_class_folders(folder) if folder.is_dir() and not isinstance(keys, Keys) else []
    if texts:
        rows = [labelled_texts.as_row(path, encoding) for path in texts]
        return [Source(folder, keys, None, RowsInMemory(entry, rows))]
    return [Source(path, keys, encoding) for path in find_files(entry, setting, folder)]
