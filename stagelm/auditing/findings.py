"""What the checks find."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stagelm.auditing.rows import AuditedRow

Fix = Literal["relabel", "remove"]


class Kind(NamedTuple):
    title: str
    one: str
    several: str


KINDS = {
    "label": Kind("Wrong label", "label that is probably wrong", "labels that are probably wrong"),
    "mismatch": Kind(
        "Mismatched answer", "answer that does not fit its prompt", "answers that do not fit their prompts"
    ),
    "conflict": Kind("Conflict", "duplicate that conflicts", "duplicates that conflict"),
    "leak": Kind(
        "Test row in training", "test row that is in the training data", "test rows that are in the training data"
    ),
    "unusable": Kind("Unusable row", "row that fit would leave out", "rows that fit would leave out"),
    "empty": Kind("Empty answer", "empty answer", "empty answers"),
    "looping": Kind("Loop", "answer that loops", "answers that loop"),
    "cut_off": Kind("Cut off", "answer that is cut off", "answers that are cut off"),
    "length_only": Kind("Same but for length", "pair that differs only in length", "pairs that differ only in length"),
    "duplicate": Kind("Duplicate", "duplicate", "duplicates"),
    "outlier": Kind("Outlier", "row that is unlike all others", "rows that are unlike all others"),
    "small_class": Kind("Small class", "class that is too small", "classes that are too small"),
    "alike_classes": Kind("Alike classes", "pair of classes that are too alike", "pairs of classes that are too alike"),
}


@dataclass(frozen=True)
class Finding:
    """One thing that is probably wrong.

    Attributes:
        file: As it was given.
        line: Where the row starts. For a class, it is that of its first row.
        kind: Such as `label`, `duplicate` or `leak`.
        score: From 0 to 1. For `label` and `mismatch`, it is the estimated chance that the row is wrong.
        reason: In a sentence.
        fix: What accepting it does: `relabel`, `remove`, or None if it is for you to mend.
        label: The row's label, if it has one.
        suggested: The likelier label.
        item: The row's place, from 1, if its line has several.
        checksum: Of the row, so that a fix is never applied to another.
    """

    file: str
    line: int
    kind: str
    score: float
    reason: str
    fix: Fix | None = None
    label: str | None = None
    suggested: str | None = None
    item: int | None = None
    checksum: str | None = None
    row: AuditedRow | None = field(default=None, repr=False, compare=False)
    other: AuditedRow | None = field(default=None, repr=False, compare=False)  # that the reason speaks of

    @classmethod
    def of(cls, row: AuditedRow, kind: str, score: float, reason: str, fix: Fix | None, **more: Any) -> "Finding":
        fix = None if row.stored.value is None else fix
        own: dict[str, Any] = {"label": row.label or None, "item": row.item, "checksum": row.checksum, "row": row}
        return cls(str(row.source.path), row.stored.line, kind, round(float(score), 6), reason, fix, **own | more)

    def as_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if not isinstance(value, AuditedRow | None)}
        return plain | {"fix": self.fix}
