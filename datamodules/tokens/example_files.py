"""What any datamodule makes of one file: numbered examples, and an account of the rows that gave none."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagelm.batch import Ids
from stagelm.datamodules.tokens.media_check import expanded_lengths
from stagelm.errors import StagelmError
from stagelm.media import Media
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.reading.conversation import Message
from stagelm.reading.generated import labeller_of
from stagelm.reading.rows import Notice, Row

INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("line", "<i8"),
        ("digest", "<u8"),  # of the row's content, as it is written
        ("key", "<u8"),  # the same for its twins
        ("length", "<i4"),
        ("labels", "<i4"),
        ("prompt_length", "<i4"),
        ("part", "<i4"),
        ("is_rejected", "?"),
    ]
)


@dataclass
class Summary:
    shapes: Counter[str] = field(default_factory=Counter)  # usable rows, by shape
    actions: Counter[str] = field(default_factory=Counter)  # notices, by action
    ignored_keys: Counter[str] = field(default_factory=Counter)
    labellers: Counter[str] = field(default_factory=Counter)  # rows, by the model that labelled them
    multi_turn: int = 0  # rows with more than one user turn
    lines: int = 0  # of plain text, where a line is what can be bad
    needed: int = 0  # the `max_length` for the longest conversation
    system: str | None = None  # the system prompt that all its conversations share; empty if they share none

    def note_system(self, messages: Sequence[Message]) -> None:
        system = messages[0]["content"] if messages[0]["role"] == "system" else ""
        self.system = system if self.system in (None, system) else ""

    def note_labeller(self, row: Row) -> None:
        name = labeller_of(row)
        if name:
            self.labellers[name if name in self.labellers or len(self.labellers) < 50 else "other models"] += 1

    def note_unused(self, keys: Sequence[str]) -> None:
        for key in keys:
            if key in self.ignored_keys or len(self.ignored_keys) < 50:
                self.ignored_keys[key] += 1


class ExampleFile:
    path: Path
    index: NDArray[Any]  # one INDEX record for each example
    summary: Summary
    longest: int  # in tokens, with media expanded

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Any:
        raise NotImplementedError

    def notices(self) -> Iterator[Notice]:
        raise NotImplementedError

    @property
    def unpaired(self) -> "ExampleFile":
        """With each side of a preference as an example by itself."""
        return self

    def check(self, max_bad_share: float) -> None:
        """Stop if no row is usable, or too many are bad."""
        bad, filtered = self.summary.actions["skipped"], self.summary.actions["filtered"]
        rows = max(self.summary.shapes.total(), self.summary.lines) + bad + filtered
        if (len(self) or filtered) and bad <= max_bad_share * rows:
            return
        if not bad:
            raise StagelmError(f"{self.path} has no rows.")
        skipped = (notice for notice in self.notices() if notice.action == "skipped")
        named, before = "", None
        for notice in islice(skipped, 5):
            named += f"\n  {self.path}:{notice.line}: {'the same' if notice.cause == before else notice.cause}"
            before = notice.cause
        if "max_length" in named:
            named += f"\nTo take in the longest row, add:\n  --data.max_length {self.summary.needed}"
        if not len(self):
            raise StagelmError(f"{self.path} has no usable row; {bad:,} are bad, beginning with:{named}")
        raise StagelmError(
            f"{bad:,} of {rows:,} rows in {self.path} are bad, which is more than max_bad_share ({max_bad_share:g}). "
            f"Fix them, or raise max_bad_share to go on without them. They begin with:{named}"
        )


def check_all(files: Sequence[ExampleFile], max_bad_share: float) -> None:
    """One file may have no row that is wanted, but not all of them."""
    for file in files:
        file.check(max_bad_share)
    if files and not any(map(len, files)):
        first = next(notice for notice in files[0].notices() if notice.action == "filtered")
        raise StagelmError(f"Every row is filtered out, as at {files[0].path}:{first.line}: {first.cause}.")


@dataclass
class Candidate:
    """An example that is held if it turns out to fit."""

    row: Row
    shape: str
    example: Any
    tokens: Ids | list[int]  # those among which its media are expanded
    media: Sequence[Media]
    digest: int = 0
    key: int = 0
    labels: int = 0
    beside: int = 0  # tokens that count towards `max_length` too
    size: int | None = None  # the tokens that the index counts, if not its whole length

    def __post_init__(self) -> None:
        self.row = replace(self.row, value=None)  # only its place is needed, and all are in memory at once


class HeldFile(ExampleFile):
    """Its examples are objects in memory. One that is too long is skipped."""

    def __init__(
        self, path: Path, entries: Iterable[Candidate | Notice], adapter: BackboneAdapter, max_length: int, cache: Path
    ) -> None:
        self.path, self.summary, self.longest = path, Summary(), 0
        read = list(entries)
        self._notices = [entry for entry in read if isinstance(entry, Notice)]
        candidates = [entry for entry in read if isinstance(entry, Candidate)]
        with_media = [(np.asarray(entry.tokens), entry.media) for entry in candidates if entry.media]
        measured = iter(expanded_lengths(adapter, with_media, cache, path.name))
        self._examples, index = [], []
        for entry in candidates:
            length = next(measured) if entry.media else len(entry.tokens)
            length = length if isinstance(length, str) else length + entry.beside
            fault = length_fault(length, max_length, self.summary)
            if fault:
                self._notices.append(entry.row.notice("skipped", fault))
                continue
            self._examples.append(entry.example)
            index.append((0, entry.row.line, entry.digest, entry.key, entry.size or length, entry.labels, 0, 0, False))
            self.summary.shapes[entry.shape] += 1
            self.longest = max(self.longest, int(length))
        self.index = np.array(index, INDEX)
        self._notices.sort(key=lambda notice: notice.line)
        self.summary.actions.update(notice.action for notice in self._notices)

    def __getitem__(self, i: int) -> Any:
        return self._examples[i]

    def notices(self) -> Iterator[Notice]:
        return iter(self._notices)


def length_fault(length: int | str, max_length: int, summary: Summary) -> str | None:
    """Why a row that cannot be cut is of no use, if it is not."""
    if isinstance(length, str):
        return length
    summary.needed = max(summary.needed, length)
    return f"it takes {length:,} tokens, more than max_length {max_length:,}" if length > max_length else None
