"""What any datamodule makes of one file: numbered examples, and an account of the rows that gave none."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagelm.datamodules.rows import Remark
from stagelm.errors import StagelmError

INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("line", "<i8"),
        ("digest", "<u8"),
        ("length", "<i4"),
        ("labels", "<i4"),
        ("prompt_length", "<i4"),
        ("part", "<i4"),
    ]
)


@dataclass
class Summary:
    shapes: Counter[str] = field(default_factory=Counter)  # usable rows, by shape
    actions: Counter[str] = field(default_factory=Counter)  # remarks, by action
    ignored_keys: Counter[str] = field(default_factory=Counter)
    multi_turn: int = 0  # rows with more than one user turn
    lines: int = 0  # of plain text, where a line is what can be bad
    needed: int = 0  # the `max_length` for the longest conversation
    lost_prompts: int = 0


class ExampleFile:
    path: Path
    index: NDArray[Any]  # one INDEX record for each example
    summary: Summary
    longest: int  # in tokens, with media expanded

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Any:
        raise NotImplementedError

    def remarks(self) -> Iterator[Remark]:
        raise NotImplementedError

    def check(self, max_bad_share: float) -> None:
        """Stop if no row is usable, or too many are bad."""
        bad = self.summary.actions["skipped"]
        rows = max(self.summary.shapes.total(), self.summary.lines) + bad
        if len(self) and bad <= max_bad_share * rows:
            return
        if not bad:
            raise StagelmError(f"{self.path} has no rows.")
        skipped = (remark for remark in self.remarks() if remark.action == "skipped")
        named = "".join(f"\n  {self.path}:{r.line}: {r.cause}" for r, _ in zip(skipped, range(5), strict=False))
        if "max_length" in named:
            named += f"\nThe longest row needs max_length {self.summary.needed}."
        if not len(self):
            raise StagelmError(f"{self.path} has no usable row; {bad:,} are bad, beginning with:{named}")
        raise StagelmError(
            f"{bad:,} of {rows:,} rows in {self.path} are bad, which is more than max_bad_share ({max_bad_share:g}). "
            f"Mend them, or raise max_bad_share to go on without them. They begin with:{named}"
        )
