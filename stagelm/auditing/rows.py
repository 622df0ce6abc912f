"""A row as the checks see it, whichever reader it came from."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

from stagelm import files
from stagelm.decisions.columns import Columns
from stagelm.decisions.records import TABLE_QUESTION
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source

_PUNCTUATION = re.compile(r"""[.,!?;:](?!\d)|["'`‘’“”。，！？]|\s""")


@dataclass(frozen=True, eq=False, slots=True)
class AuditedRow:
    source: Source
    stored: Row  # of plain text, it has no value
    text: str  # a table's text, a conversation's last prompt, or a passage
    context: str = ""  # what else a model would see: a system prompt, earlier turns, tools and media
    answer: str | None = None  # of a pair, the chosen one
    rejected: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)  # by question; of several to a row, those that apply
    is_soft: bool = False  # its labels have weights
    item: int | None = None  # its place from 1, if its line has several rows

    @property
    def place(self) -> str:
        return f"line {self.stored.line}" + (f", row {self.item}" if self.item else "")

    @property
    def is_to_classify(self) -> bool:
        return isinstance(self.source.keys, Columns)

    @property
    def label(self) -> str:
        """Of a table's row, its one label or its several."""
        if self.labels.keys() == {TABLE_QUESTION}:
            return self.labels[TABLE_QUESTION]
        return ", ".join(name if key == "true" else f"{name}: {key}" for name, key in sorted(self.labels.items()))

    @property
    def key(self) -> tuple[str, str]:
        """The same for duplicates. In the prompt of a conversation, punctuation and letter case may be the task."""
        return self.context, folded(self.text) if self.is_to_classify else " ".join(self.text.split())

    @property
    def checksum(self) -> str:
        return files.digest(self.texts())[:12]

    def texts(self) -> list[tuple[str, str | None]]:
        """Each with its name."""
        named = [("text" if self.answer is None else "prompt", self.text), ("label", self.label or None)]
        return [*named, ("answer" if self.rejected is None else "chosen", self.answer), ("rejected", self.rejected)]


def folded(text: str) -> str:
    """Without letter case, white space, and the punctuation of prose."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return _PUNCTUATION.sub("", text) or text.strip()
