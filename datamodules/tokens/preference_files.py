"""A tokenised file of preferences, row by row, so that nothing can part a pair."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stagelm.batch import Example
from stagelm.datamodules.tokens.cache import TokenizedFile
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.errors import StagelmError
from stagelm.preferences.batch import Side
from stagelm.reading.rows import Notice


class PreferenceFile(ExampleFile):
    def __init__(self, sides: TokenizedFile, max_length: int, is_unpaired: bool | None) -> None:
        """`is_unpaired` is None for a module of the user's own, which gets the rows as they are."""
        self.path, self.summary, self.longest = sides.path, sides.summary, sides.longest
        self._sides, self._max_length, self._is_unpaired = sides, max_length, is_unpaired
        self._firsts = np.flatnonzero(sides.index["part"] == 0)
        self._sizes = np.diff(self._firsts, append=len(sides))
        self.index = sides.index[self._firsts]
        if len(sides):
            for name in ("length", "labels"):
                self.index[name] = np.add.reduceat(sides.index[name], self._firsts)
        if is_unpaired is False and (self._sizes == 1).any():
            line = self.index["line"][self._sizes == 1][0]
            raise StagelmError(
                f"{self.path}:{line} has one answer with a label, and no pair. For such rows, set model.loss to kto."
            )
        order = np.argsort(self.index["digest"], kind="stable")  # as good as shuffled, and the same in every run
        self._others = np.empty_like(order)
        self._others[order] = np.roll(order, max(len(order) // 2, 1))  # rows with one prompt are neighbours in it

    def __getitem__(self, i: int) -> Side:
        first, *rest = (self._side(i, part) for part in range(self._sizes[i]))
        return replace(first, rejected=rest[0]) if rest else first

    def _side(self, i: int, part: int) -> Side:
        number, other = self._firsts[i] + part, self._others[i]
        side, other_side = self._sides[number], self._firsts[other] + part % self._sizes[other]
        mismatched = self._mismatched(side, other_side) if self._is_unpaired else None
        return Side(**vars(side), is_chosen=not self._sides.index["is_rejected"][number], mismatched=mismatched)

    def _mismatched(self, side: Example, number: int) -> Example:
        other, start = self._sides[number], side.prompt_length
        tokens = np.concatenate([side.tokens[:start], other.tokens[other.prompt_length :]])
        loss_mask = np.concatenate([side.loss_mask[:start], other.loss_mask[other.prompt_length :]])
        return replace(side, tokens=tokens[: self._max_length], loss_mask=loss_mask[: self._max_length])

    @property
    def unpaired(self) -> ExampleFile:
        return self._sides

    def verdicts(self) -> tuple[int, int]:
        """How many of its answers are chosen, and how many rejected."""
        rejected = int(self._sides.index["is_rejected"].sum())
        return len(self._sides) - rejected, rejected

    def notices(self) -> Iterator[Notice]:
        return self._sides.notices()
