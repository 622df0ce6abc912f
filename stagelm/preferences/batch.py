"""A batch of preferences. The two sides of a pair share the nodes of their prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from stagelm.batch import Batch, Example


@dataclass(frozen=True, eq=False)
class Side(Example):
    """A prompt with one answer. A row is its first side, which holds the other."""

    is_chosen: bool = True
    rejected: "Side | None" = None
    mismatched: Example | None = None  # its prompt with another row's answer, if the loss needs that

    @property
    def sides(self) -> tuple["Side", ...]:
        return (self, self.rejected) if self.rejected else (self,)


@dataclass(frozen=True, eq=False)
class PreferenceBatch(Batch):
    """Its examples are the sides of its rows, in order: of pairs, the chosen and the rejected one in turns."""

    made_by: ClassVar[str] = "PreferenceData"

    examples: tuple[Side, ...]
    step_rows: tuple[Side, ...] = ()  # of the whole optimizer step, over all ranks and accumulated batches
    divergence: Callable[[], Tensor] | None = None  # gives what KTO needs of the whole batch

    def to_answer(self) -> list[Example]:
        return [side for side in self.examples if side.is_chosen]

    def units(self) -> list[list[int]]:
        seconds = {i + 1 for i, side in enumerate(self.examples) if side.rejected}
        return [[i, i + 1] if i + 1 in seconds else [i] for i in range(len(self.examples)) if i not in seconds]
