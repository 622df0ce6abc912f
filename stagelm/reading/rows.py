"""What every reader yields, and the limits that all of them keep."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, TypeVar

from stagelm.errors import BadRowError

T = TypeVar("T")
Other = TypeVar("Other")

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 100
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters"


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts, from 1; in Parquet, the row's number
    value: Any
    item: int | None = None  # its place in a JSON array, from 1, since many rows may share a line
    in_cells: bool = False  # all its values are text, so a list can only have been spelled out

    def notice(self, action: "Action", cause: str) -> "Notice":
        return Notice(self.line, action, cause if self.item is None else f"item {self.item}: {cause}")

    def refused(self, error: BadRowError) -> "Notice":
        return self.notice("filtered" if isinstance(error, UnwantedRowError) else "skipped", str(error))


@dataclass(frozen=True, slots=True)
class Passage:
    """Plain text: a whole document, or one piece of a long one."""

    line: int
    text: str
    first: bool = True
    last: bool = True
    spans_lines: bool = False  # its newlines are lines of the file


Action = Literal[
    "skipped",
    "ignored",
    "filtered",
    "normalized",
    "turns dropped",
    "prompt cut",
    "answer cut",
    "part left out",
]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that will not be learned as it was written. Only "skipped" counts as a bad row."""

    line: int
    action: Action
    cause: str


class UnwantedRowError(BadRowError):
    """The row itself says that it is not to be learned. That is no fault of the file."""


def parse_each(entries: Iterable[Row | Other], parse: Callable[[Row], T]) -> Iterator[T | Notice | Other]:
    """A row that `parse` refuses becomes a notice. What is not a row is passed on as it is."""
    for entry in entries:
        if not isinstance(entry, Row):
            yield entry
            continue
        try:
            yield parse(entry)
        except BadRowError as error:
            yield entry.refused(error)


def batched(items: Iterator[T], size: int) -> Iterator[list[T]]:
    """As `itertools.batched`, which Python 3.11 lacks."""
    return iter(lambda: list(islice(items, size)), [])
