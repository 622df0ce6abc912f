"""JSON rows, one to a line or streamed out of an array. A malformed row is named, and the rest are read."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.json_values import WrittenNumber, is_turn
from stagelm.reading.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_LARGE, Notice, Row
from stagelm.reading.text_files import checked_lines, encoding_fault

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_STRUCTURE = re.compile(r'\\.|["\n\[\]{},]')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_CHUNK = _SNIFFED = 1 << 20
_MOST_MESSAGES = 100_000


def _integer(text: str) -> int | WrittenNumber:
    return WrittenNumber(text) if text == "-0" or len(text) > 4000 else int(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] != item:
                raise BadRowError(f'the key "{printable(key, 40)}" appears twice, with different values')
    return value


# NaN is how pandas writes a missing value. Raw tabs in strings are common enough, and mean only one thing.
DECODER = json.JSONDecoder(
    parse_float=WrittenNumber,
    parse_int=_integer,
    parse_constant=lambda name: None if name == "NaN" else WrittenNumber(name),
    object_pairs_hook=_object,
    strict=False,
)


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRowError(f"invalid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}") from error
    except RecursionError as error:
        raise BadRowError(_TOO_DEEP) from error
    _check(value, text)
    return value


def _check(value: Any, text: str) -> None:
    if _nests(value) and text.count("{") + text.count("[") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            containers = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for items in containers for item in items if _nests(item)]
        if level:
            raise BadRowError(_TOO_DEEP)
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise BadRowError("a \\u escape holds half a character (a lone surrogate)") from error


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def read_json(file: TextIO, path: Path) -> Iterator[Row | Notice]:
    """The content decides the layout, since .json files often hold lines, and .jsonl files sometimes an array."""
    head = file.read(_SNIFFED).lstrip().split("\n", 3)
    file.seek(0)
    first, rest = head[0].strip(), [line.strip() for line in head[1:] if line.strip()]
    second = rest[0] if rest else ""
    # A first line that closes its bracket, or rows that have no commas between them, mean a row on each line.
    uncoupled = len(rest) > 1 and second.endswith("}") and rest[1].startswith("{")
    is_array = first.startswith("[") and not (first.endswith("]") and rest) and not uncoupled
    is_indented = first == "{" or (first.startswith("{") and first.endswith((",", "[")) and second.startswith('"'))
    if not (is_array or is_indented):
        return _read_lines(file)
    rows = _ValueStream(file, path).rows(is_array)
    return _joining_messages(rows, path) if is_array else rows


def _joining_messages(rows: Iterator[Row | Notice], path: Path) -> Iterator[Row | Notice]:
    """An array of messages, not of rows, is one conversation."""
    for first in rows:
        if isinstance(first, Notice) or not is_turn(first.value):
            yield first
            yield from rows
            return
        items = [first, *islice(rows, _MOST_MESSAGES)]
        faults = [item for item in items if isinstance(item, Notice)]
        if len(items) > _MOST_MESSAGES:
            raise StagelmError(f"{path} is one list of more than {_MOST_MESSAGES:,} messages. Give each chat a row.")
        yield faults[0] if faults else Row(first.line, [item.value for item in items if isinstance(item, Row)])


def _read_lines(file: TextIO) -> Iterator[Row | Notice]:
    for entry in checked_lines(file):
        if isinstance(entry, Notice):
            yield entry
            continue
        text = entry[1].removeprefix("\ufeff").strip()  # joined files have a mark at each seam
        if text:
            try:
                yield Row(entry[0], parse_json(text.removesuffix(",")))
            except BadRowError as error:
                yield Notice(entry[0], "skipped", str(error))


class _ValueStream:
    """The items of an array, or indented objects that follow one another, without holding the file in memory.

    Streaming parsers such as ijson stop at a malformed item, at NaN and at a raw tab, and respell numbers.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self, in_array: bool) -> Iterator[Row | Notice]:
        is_open, item = False, 0
        for letter in iter(self._next_letter, ""):
            if in_array and letter == ("]" if is_open else "["):
                is_open = not is_open
                self._advance(self._at + 1)
                continue
            item += 1
            place = Row(self._line, None, item)
            try:
                yield Row(place.line, self._value(), item)
            except BadRowError as error:
                yield place.notice("skipped", str(error))
        if is_open:
            raise StagelmError(f"{self._path}:{self._line}: the file ends before its JSON array does. Is it complete?")

    def _next_letter(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        try:  # nearly every row is an object that lies whole in the buffer
            value, end = DECODER.raw_decode(self._buffer, self._at)
        except (ValueError, RecursionError, BadRowError):
            value = None
        text = self._advance(end) if isinstance(value, dict) else self._skip_value()
        fault = TOO_LARGE if len(text) > MAX_ROW_CHARACTERS else encoding_fault(text, self._file)
        if fault:
            raise BadRowError(fault)
        if not isinstance(value, dict):
            return parse_json(text)
        _check(value, text)
        return value

    def _skip_value(self) -> str:
        """Find a value's end by its brackets alone, so that a malformed one does not take the rest with it."""
        start_line, text, depth, in_string = self._line, "", 0, False
        while True:
            for match in _STRUCTURE.finditer(self._buffer, self._at):
                mark = match[0]
                if mark == '"' or (in_string and mark == "\n"):  # a string cannot outlast its line
                    in_string = not in_string
                elif not in_string and mark in "[]{},\n":
                    if depth == 0 and mark not in "[{":  # the mark follows a scalar, or is itself a stray
                        return text + self._advance(match.start()) or self._advance(match.end())
                    depth += (mark in "[{") - (mark in "]}")
                    if depth == 0:
                        return text + self._advance(match.end())
            rest = self._advance(len(self._buffer))
            if len(text) <= MAX_ROW_CHARACTERS:
                text += rest
            if not self._read_more():
                raise StagelmError(
                    f"{self._path}:{start_line}: the row that starts here never closes, so the rest of the file "
                    "cannot be read. Fix its brackets, or check that the file is complete."
                )

    def _advance(self, end: int) -> str:
        text, self._at = self._buffer[self._at : end], end
        self._line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        self._buffer, self._at = self._file.read(_CHUNK), 0
        if (len(self._buffer) - len(self._buffer.rstrip("\\"))) % 2:  # an escape is never parted from its letter
            self._buffer += self._file.read(1)
        return bool(self._buffer)
