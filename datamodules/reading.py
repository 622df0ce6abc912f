"""Find the files that a setting names, and give each to the reader for its kind."""

import glob
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagelm import ranks
from stagelm.datamodules import json_files, shapes, tables
from stagelm.datamodules.rows import Passage, Remark, Row
from stagelm.datamodules.shapes import Keys, Parsed
from stagelm.datamodules.text_files import checked_lines, open_text, read_passages
from stagelm.errors import BadRowError, StagelmError, counted

log = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path]

_KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".parquet": "parquet",
}


@dataclass(frozen=True)
class Source:
    """A file, and how to read it."""

    path: Path
    keys: Any = Keys()  # noqa: RUF009 - it is frozen. Others with `knows` and `hint` will do for `rows`
    encoding: str | None = None

    def rows(self) -> Iterator[Row | Passage | Remark]:
        kind = kind_of(self.path)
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
        if kind_of(self.path) != "text":
            yield from (row for row in self.rows() if not isinstance(row, Passage))
            return
        with open_text(self.path, self.encoding) as file:
            for line in checked_lines(file):
                if isinstance(line, Remark):
                    yield line
                elif (text := line[1].removesuffix("\n")).strip():
                    yield Row(line[0], {key: text})

    def samples(self, answered: bool = True) -> Iterator[Parsed | Remark]:
        """Each row in its detected shape. Without `answered`, a row may be a prompt alone."""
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


def kind_of(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def as_list(paths: Paths | None) -> list[str]:
    if paths is None:
        return []
    return [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]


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
        if (others := [file for file in present if not kind_of(file)]) and ranks.is_first():
            log.warning(f"{setting}: left out {counted(len(others), 'file')} of no known kind, such as {others[0]}")
        return found
    if path.exists():
        raise StagelmError(f"{setting}: {path} is not a regular file. Data is read more than once, so save it to one.")
    if found := sorted(Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()):  # noqa: PTH207
        return found
    cause = "no file matches" if glob.has_magic(entry) else "there is no file"
    raise StagelmError(f"{setting}: {cause} {path}." + " A list is written as '[a.jsonl, b.jsonl]'." * ("," in entry))
