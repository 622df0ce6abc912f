"""Data in text files: what a .txt really holds, fastText's lines, and a folder of texts for each class."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TextIO

from stagelm.errors import StagelmError, printable
from stagelm.reading.finding import kind_of
from stagelm.reading.messages import if_structured
from stagelm.reading.rows import MAX_ROW_CHARACTERS, Notice, Row
from stagelm.reading.text_files import checked_lines, encoding_fault, open_text

Content = Literal["text", "json", "csv", "fasttext", "tagged"]

_SNIFFED = 1 << 16  # characters
_FEWEST_LINES = 3
_NEARLY_ALL = 0.9
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: ,(?= ))?")
_A_TAG = re.compile(r"O|[BIESLU]-\S+|[A-Z]{2,5}\$?|_")


def content_of(file: TextIO) -> Content:
    """By its first lines."""
    lines = [line for line in file.read(_SNIFFED).split("\n")[:500] if line.strip() and not line.startswith("# ")]
    lines = lines[:-1] if file.read(1) else lines
    file.seek(0)

    def nearly_all(count: int) -> bool:
        return count >= max(_NEARLY_ALL * len(lines), 1)

    if nearly_all(sum("__label__" in line for line in lines)):
        return "fasttext"
    if nearly_all(sum(isinstance(if_structured(line), dict) for line in lines)):
        return "json"
    if len(lines) < _FEWEST_LINES:
        return "text"
    cells = [line.split("\t") if "\t" in line else line.split() for line in lines]
    [(width, count)] = Counter(map(len, cells)).most_common(1)
    is_tagged = [any(map(_A_TAG.fullmatch, row[1:])) and not any(" " in cell.strip() for cell in row) for row in cells]
    if width > 1 and nearly_all(count) and nearly_all(sum(is_tagged)):
        return "tagged"
    return "csv" if nearly_all(sum("\t" in line.strip() for line in lines)) and nearly_all(count) else "text"


def read_fasttext(file: TextIO) -> Iterator[Row | Notice]:
    for line in checked_lines(file):
        if isinstance(line, Notice):
            yield line
        elif line[1].strip():
            labels = [label.rstrip(",") for label in FASTTEXT_LABEL.findall(line[1])]
            text = FASTTEXT_LABEL.sub("", line[1]).strip()
            yield Row(line[0], {"text": text, "label": labels[0] if len(labels) == 1 else labels})


def in_class_folders(folder: Path) -> list[Path]:
    """Its text files, if they all lie in two or more folders, and there is no other data."""
    files = [path for path in sorted(folder.glob("*/**/*")) if path.is_file()]
    files = [path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    is_mixed = any(kind_of(path) not in ("text", None) for path in folder.glob("*"))
    if is_mixed or len({path.parent for path in files}) < 2 or any(p.suffix.lower() not in (".txt", "") for p in files):
        return []
    for path in (path for path in files if path.parent.parent != folder):
        raise StagelmError(
            f"{folder} has texts in {printable(str(path.parent))}, which is a folder within another. Name the folder "
            f"that has one folder for each class, such as {printable(str(path.parent.parent))}."
        )
    return files


def as_row(path: Path, encoding: str | None) -> dict[str, str]:
    with open_text(path, encoding) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
        fault = encoding_fault(text, file)
    if fault:
        raise StagelmError(f"{path}: {fault}.")
    return {"text": text.strip(), "label": path.parent.name, "file": path.name}
