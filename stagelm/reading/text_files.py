"""Open a text file however it was saved: compressed or not, in UTF-8, -16 or -32, with any line ending."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import chardet
from xopen import xopen

from stagelm.errors import StagelmError
from stagelm.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Notice, Passage

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_BYTES = 1 << 16
_BINARY = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"%PDF-": "a PDF"}
_UNDECODED = re.compile("[\udc00-\udcff]")
_PASSAGE_CHARACTERS = 200_000
_FILLER = ' \t\r\n,;|"\ufeff'  # all that an empty row of a table has
_MOST_EMPTY_LINES = 1_100_000  # beyond ten for each other line; more than a whole sheet of Excel has


def _mark_undecoded(error: Any) -> tuple[str, int]:
    """Like `surrogateescape`, but for every codec: one bad byte then spoils its line, not the file."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("stagelm-mark", _mark_undecoded)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """One `encoding` serves all of a run's files, so it applies only to those that are not evidently Unicode."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise StagelmError(f"encoding {encoding} is unknown. Examples: utf-8, cp1252, shift_jis.") from error
    try:
        # By its descriptor, so that the content decides: a browser may unpack a download and keep its name.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as raw:
            sample = _sample(raw, finds_an_accent=bool(encoding))
            for start, kind in _BINARY.items():
                if sample.startswith(start):
                    raise StagelmError(
                        f"{path} is {kind}, not text. Give it the ending of its kind, or save it as CSV."
                    )
            yield io.TextIOWrapper(raw, _unicode_form(sample) or encoding or "utf-8-sig", errors="stagelm-mark")
    except StagelmError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise StagelmError(f"Could not read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _unicode_form(sample: bytes) -> str | None:
    if sample.isascii() and b"\0" not in sample:  # it would tell nothing, and chardet's models take 30 MB
        return None
    return chardet.detect(sample, include_encodings=_UNICODE, no_match_encoding=None, compat_names=False)["encoding"]


def _sample(raw: BinaryIO, finds_an_accent: bool) -> bytes:
    """The file's beginning. Or, since ASCII reads alike in most encodings, its first block that has anything else."""
    sample = raw.read(_SAMPLE_BYTES)
    if finds_an_accent and sample.isascii():
        blocks = iter(lambda: raw.read(_SAMPLE_BYTES), b"")
        sample = next((block + raw.read(_SAMPLE_BYTES) for block in blocks if not block.isascii()), sample)
    is_whole = not raw.read(1) and b"\0" not in sample
    raw.seek(0)
    return sample + b"\n" if is_whole else sample  # or an accent at its end would pass for half a character of UTF-8


def encoding_fault(text: str, file: TextIO) -> str | None:
    match = None if text.isascii() else _UNDECODED.search(text)
    if not match:
        return None
    name = codecs.lookup(file.encoding).name.removesuffix("-sig").upper()
    return (
        f"byte 0x{ord(match[0]) - 0xDC00:02X} is not valid {name}; "
        "save the file as UTF-8, or set encoding to the one that it was saved in"
    )


def bounded_lines(file: TextIO) -> Iterator[tuple[int, str | None]]:
    """Each line's number and text, with its newline. A line over the limit is None, and is never held whole."""
    empty = 0
    for number, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if text[0] in _FILLER and not text.strip(_FILLER):
            empty += 1
            if empty > _MOST_EMPTY_LINES + 10 * (number - empty):
                raise ValueError(f"{empty:,} of its first {number:,} lines are empty, which is past the limit")
        if len(text.removesuffix("\n")) <= MAX_ROW_CHARACTERS:
            yield number, text
            continue
        for rest in iter(lambda: file.readline(1 << 20), ""):
            if rest.endswith("\n"):
                break
        yield number, None


def checked_lines(file: TextIO) -> Iterator[tuple[int, str] | Notice]:
    for number, text in bounded_lines(file):
        fault = TOO_LARGE if text is None else encoding_fault(text, file)
        yield Notice(number, "skipped", fault) if fault else (number, text or "")


def read_passages(file: TextIO) -> Iterator[Passage | Notice]:
    """The file as one document, in pieces that end where no token can span the cut."""
    lines: list[str] = []
    size, start, first = 0, 1, True
    for entry in checked_lines(file):
        if isinstance(entry, Notice):
            yield entry
            continue
        number, text = entry
        if size > _PASSAGE_CHARACTERS and (not text[0].isspace() or size > 10 * _PASSAGE_CHARACTERS):
            yield Passage(start, "".join(lines), first, last=False, spans_lines=True)
            lines, size, start, first = [], 0, number, False
        lines.append(text)
        size += len(text)
    if not first or any(line.strip() for line in lines):
        yield Passage(start, "".join(lines), first, last=True, spans_lines=True)
