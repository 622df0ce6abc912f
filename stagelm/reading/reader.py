"""The one rule by which rows are read for any purpose: every column is used, or is known to be of no use.

Where that leaves a doubt the reading stops, with settings that have been tried on the file's first rows.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import yaml

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading import columns
from stagelm.reading.columns import Column
from stagelm.reading.finding import SPLIT
from stagelm.reading.json_values import Fields
from stagelm.reading.left_out import SAMPLE, LeftOut, Unused
from stagelm.reading.rows import Notice, Passage, Row, parse_each
from stagelm.reading.tables import NoHeaderError

T = TypeVar("T")
Made = TypeVar("Made")

_WORKS = 0.8  # the share of the sample that a hint's settings must be able to read
_MOST_HINTS = 4


class Hint(NamedTuple):
    condition: str  # as in "To learn the summary"
    settings: dict[str, Any]


class UnclearColumnsError(StagelmError):
    """The file can be read, once the user has said how."""


class Reader(Generic[T]):
    """A subclass parses one kind of row, and guesses the settings for a file that it cannot read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sample: list[Row] = []
        self._left_out = LeftOut()
        self._is_a_trial = False  # of a hint, which needs no hints of its own

    def survey(self) -> None:
        """Settle what only the `sample` as a whole can tell."""

    def parse(self, row: Row) -> T:
        raise NotImplementedError

    def unused(self, parsed: T) -> Unused | None:
        """The keys that still need explaining."""
        raise NotImplementedError

    def guess(self, found: list[Column]) -> list[Hint]:
        """The likeliest first."""
        raise NotImplementedError

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        raise NotImplementedError

    def shown(self, parsed: T) -> str:
        raise NotImplementedError

    @property
    def ignored(self) -> Sequence[str]:
        return ()

    def fields(self, row: Row) -> Fields:
        return columns.fields_of(row)

    def read(self, entries: Iterable[Row | Notice | Passage]) -> Iterator[T | Notice]:
        """Raises `UnclearColumnsError` as soon as the rows show a doubt."""
        rows = (entry for entry in entries if not isinstance(entry, Passage))
        try:
            head = list(islice(rows, SAMPLE))
        except NoHeaderError as error:
            self.sample = error.rows
            hints = self._tried(self.guess(self.columns()))
            raise NoHeaderError(error.cause, hints, []) if hints else error from None
        self.sample = [entry for entry in head if isinstance(entry, Row)]
        self._refuse_splits()
        self.survey()
        first = list(self._noted(head))
        faults = [entry for entry in first if isinstance(entry, Notice) and entry.action == "skipped"]
        if len(faults) > len(first) / 2 and (hints := self._tried(self.guess(self.columns()))):
            cause = faults[0].cause.partition("; ")[0].partition(". ")[0]
            raise UnclearColumnsError(f"{self.path}:{faults[0].line}: {cause}.{hints}")
        self._refuse_unexplained()
        yield from chain(first, self._noted(rows))
        self._refuse_unexplained()

    def then(self, make: Callable[[T], Made], entries: Iterable[Row | Notice]) -> Iterator[Made | Notice]:
        """Read, and make something of each row. One that `make` refuses becomes a notice."""
        for read in self.read(entries):
            try:
                yield read if isinstance(read, Notice) else make(read)
            except BadRowError as error:
                yield read.row.refused(error)  # type: ignore[union-attr]

    def columns(self) -> list[Column]:
        found = columns.columns_of(columns.flattened(self.fields(row)) for row in self.sample)
        return [column for column in found if column.name.partition(".")[0] not in ("", *self.ignored)]

    def refusal(self, cause: str, hints: Iterable[Hint]) -> UnclearColumnsError:
        return UnclearColumnsError(f"{self.path}: {cause}{self._tried(hints)}")

    def _refuse_splits(self) -> None:
        whole = columns.fields_of(self.sample[0]) if len(self.sample) == 1 else {}
        splits = [name for name, rows in whole.items() if SPLIT.search(name) and isinstance(rows, list)]
        if len(splits) > 1:
            raise StagelmError(
                printable(f"{self.path} holds the splits {', '.join(splits)}. Save each as a file.", 500)
            )

    def _noted(self, entries: Iterable[Row | Notice]) -> Iterator[T | Notice]:
        for entry in parse_each(entries, self.parse):
            unused = None if isinstance(entry, Notice) else self.unused(entry)
            if unused and self._left_out.wants(keys := [key for key in unused.keys if key not in self.ignored]):
                self._left_out.note(unused._replace(keys=keys), self.fields(unused.row))
            yield entry

    def _refuse_unexplained(self) -> None:
        unexplained = self._left_out.unexplained()
        if not unexplained:
            return
        names = [column.name for column in unexplained]
        self.sample = list({id(row): row for row in (*self._left_out.rows_with(names), *self.sample)}.values())
        found = self.columns()
        for column in found:
            column.is_needed = any(other.is_needed and column.name == other.name for other in unexplained)
        hints = [hint for hint in self.guess(found) if _uses_any(hint, names)]
        ignoring = Hint(f"To do without {'them' if names[1:] else 'it'}", {"ignore_keys": [*self.ignored, *names]})
        is_wanted = hints and (
            _uses_any(hints[0], names, "prompt_|text_") or hints[0].settings.get("prompt_key") == "text"
        )
        listed = "".join(f'\n  "{printable(column.name, 60)}", as in: {column.example}' for column in unexplained[:8])
        raise self.refusal(
            f"the model would not see {'these columns' if names[1:] else 'this column'}:{listed}",
            [*hints[:2], ignoring] if is_wanted else [ignoring, *hints],
        )

    def _tried(self, hints: Iterable[Hint]) -> str:
        """Those that work on the sample, each with the first row as it would then be read."""
        lines = ""
        for condition, settings in islice(hints, 0 if self._is_a_trial else _MOST_HINTS):
            try:
                reader = self.with_settings(settings)
                reader.sample, reader._is_a_trial = self.sample, True
                reader.survey()
            except StagelmError:
                continue
            entries = list(parse_each(self.sample, reader.parse))
            read = [entry for entry in entries if not isinstance(entry, Notice)]
            bad = sum(isinstance(entry, Notice) and entry.action == "skipped" for entry in entries)
            if read and bad <= (1 - _WORKS) * len(entries):
                lines += (
                    f"\n{condition}, add:\n  {as_flags(settings)}\n  The first row is then: {reader.shown(read[0])}"
                )
        return lines and f"{lines}\nCheck that row. The same flags can name any other columns."


def as_flags(settings: Mapping[str, Any]) -> str:
    """Safe to paste into a shell, whatever the columns are called."""

    def written(value: Any) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        return value if isinstance(value, str) else yaml.safe_dump(value, default_flow_style=True, **_ONE_LINE).strip()

    return " ".join(f"--data.{name} {shlex.quote(printable(written(value)))}" for name, value in settings.items())


_ONE_LINE: dict[str, Any] = {"width": 1 << 20, "allow_unicode": True, "sort_keys": False}


def shortened(text: str) -> str:
    return printable(text if len(text) <= 160 else f"{text[:70]} ... {text[-80:]}")


def _uses_any(hint: Hint, names: Sequence[str], settings: str = "") -> bool:
    values = [str(value) for setting, value in hint.settings.items() if re.match(settings, setting)]
    return any(
        value == name or f"{{{name}" in value or value.startswith(f"{name}.") for name in names for value in values
    )
