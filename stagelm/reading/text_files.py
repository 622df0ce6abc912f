"""Open a text file however it was saved: gzipped or not, in UTF-8, -16 or -32, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from stagelm.errors import StagelmError
from stagelm.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Passage, Remark

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"%PDF-": "a PDF"}
_UNDECODED = re.compile("[\udc00-\udcff]")
_PASSAGE_CHARACTERS = 200_000


def _mark_undecoded(error: Any) -> tuple[str, int]:
    """Like `surrogateescape`, but for every codec: one bad byte then spoils its line, not the file."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("stagelm-mark", _mark_undecoded)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """`encoding` is for a file that has no byte-order mark and is not evidently UTF-8."""
    try:
        with path.open("rb") as stored:
            raw: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
            head = raw.read(1 << 20)
            raw.seek(0)
            for start, kind in _BINARY.items():
                if head.startswith(start):
                    raise StagelmError(f"{path} is {kind}, not text. Save it as JSONL or CSV.")
            yield io.TextIOWrapper(raw, _encoding_of(head, encoding), errors="stagelm-mark")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise StagelmError(f"Could not read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given and not _is_utf8(head):
        try:
            "".encode(given)
            return codecs.lookup(given).name
        except LookupError as error:
            raise StagelmError(f"encoding {given} is unknown. Examples: utf-8, cp1252, shift_jis.") from error
    head = head[:400]
    even, odd = head[::2].count(0), head[1::2].count(0)  # UTF-16 has a zero byte in each ASCII character
    if max(even, odd) > len(head) // 16 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_utf8(head: bytes) -> bool:
    """One setting serves all of a run's files. Text in another encoding is hardly ever valid UTF-8 by chance."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(head).isascii()
    except UnicodeDecodeError:
        return False


def encoding_fault(text: str, file: TextIO) -> str | None:
    match = None if text.isascii() else _UNDECODED.search(text)
    if not match:
        return None
    return (
        f"byte 0x{ord(match[0]) - 0xDC00:02X} is not valid {file.encoding.removesuffix('-sig').upper()}; "
        "if the file has another encoding, such as cp1252, set encoding"
    )


def bounded_lines(file: TextIO) -> Iterator[tuple[int, str | None]]:
    """Each line's number and text, with its newline. A line over the limit is None, and is never held whole."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(text.removesuffix("\n")) <= MAX_ROW_CHARACTERS:
            yield number, text
            continue
        for rest in iter(lambda: file.readline(1 << 20), ""):
            if rest.endswith("\n"):
                break
        yield number, None


def checked_lines(file: TextIO) -> Iterator[tuple[int, str] | Remark]:
    for number, text in bounded_lines(file):
        fault = TOO_LARGE if text is None else encoding_fault(text, file)
        yield Remark(number, "skipped", fault) if fault else (number, text or "")


def read_passages(file: TextIO) -> Iterator[Passage | Remark]:
    """The file as one document, in pieces that end where no token can span the cut."""
    lines: list[str] = []
    size, start, first = 0, 1, True
    for entry in checked_lines(file):
        if isinstance(entry, Remark):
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
