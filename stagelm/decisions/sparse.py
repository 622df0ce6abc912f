"""A value for each of many labels, of which few differ from row to row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Sparse(Sequence[T]):
    usual: Sequence[T]  # which all rows share
    others: dict[int, T]  # by their places

    def __len__(self) -> int:
        return len(self.usual)

    def __getitem__(self, place: Any) -> Any:
        return self.others.get(range(len(self))[place], self.usual[place])

    def __iter__(self) -> Iterator[T]:
        values = list(self.usual)
        for place, value in self.others.items():
            values[place] = value
        return iter(values)
