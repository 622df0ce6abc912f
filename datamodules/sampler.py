"""Which examples make up each batch. All of it follows from the seed, the epoch and the batch's index."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagelm.batch import Ids
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.plan import derive_seed


class Pool:
    """The examples of several files, numbered through."""

    def __init__(self, files: Sequence[ExampleFile]) -> None:
        self.files = files
        self.starts = np.cumsum([0, *map(len, files)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([file.index[name] for file in self.files])

    def examples(self, numbers: Ids) -> list[Any]:
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        return [self.files[owner][i] for owner, i in zip(owners, numbers - self.starts[owners], strict=True)]


@dataclass(frozen=True)
class Split:
    """Some examples of a pool, in groups that can be weighted against one another."""

    pool: Pool
    groups: list[Ids]
    weights: list[float] | None = None
    name: str = ""

    @classmethod
    def of(cls, entries: list[list[ExampleFile]], weights: list[float] | None = None, name: str = "") -> "Split":
        pool = Pool([file for entry in entries for file in entry])
        ends = np.cumsum([sum(map(len, entry)) for entry in entries])
        return cls(pool, np.split(np.arange(len(pool)), ends[:-1]), weights, name)

    def __len__(self) -> int:
        return sum(self.quotas())

    def members(self) -> Ids:
        return np.concatenate(self.groups)

    def row_keys(self) -> NDArray[np.uint64]:
        members = self.members()
        return self.pool.column("key")[members[self.pool.column("part")[members] == 0]]

    def quotas(self) -> list[int]:
        """How many examples each group gives to an epoch."""
        sizes = [len(group) for group in self.groups]
        if not self.weights:
            return sizes
        shares = [weight / sum(self.weights) for weight in self.weights]
        return [size and max(round(share * sum(sizes)), 1) for share, size in zip(shares, sizes, strict=True)]

    def select(self, is_wanted: NDArray[np.bool_]) -> "Split":
        """By a flag for each example of the pool."""
        return replace(self, groups=[group[is_wanted[group]] for group in self.groups])

    def order(self, seed: int, epoch: int) -> Ids:
        """One epoch. A group is drawn in whole shuffled passes, so none of its rows repeats before all were seen."""
        drawn = [np.zeros(0, np.int64)]
        for i, (group, quota) in enumerate(zip(self.groups, self.quotas(), strict=True)):
            if quota:
                first_pass, offset = divmod(epoch * quota, len(group))
                passes = range(first_pass, first_pass + math.ceil((offset + quota) / len(group)))
                shuffled = np.concatenate([_shuffled(group, seed, i, number) for number in passes])
                drawn.append(shuffled[offset : offset + quota])
        return _shuffled(np.concatenate(drawn), seed, "epoch", epoch)


def _shuffled(numbers: Ids, *seed: int | str) -> Ids:
    return np.random.default_rng(derive_seed(*seed)).permutation(numbers)


@dataclass
class Batches:
    """One rank's share of each global batch. All ranks get the same number of batches, even if some are empty."""

    split: Split
    batch_size: int
    rank: int
    world_size: int
    collate: Callable[[list[Any], int, int | None], Any]  # from examples, the step's labels, and in training its seed
    accumulation: int = 1
    limit: int | None = None  # the batches that the trainer will take, if not all
    resume: Callable[[], tuple[Ids, int, int]] | None = None  # the epoch's order, the first batch to give, and a seed
    fills_shares: bool = False  # with a row of another rank, as `DistributedSampler` would: few modules take no rows

    @property
    def name(self) -> str:
        return self.split.name

    def __len__(self) -> int:
        return math.ceil(len(self.split) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls iter() before it has settled where the epoch stands, but next() after.
        order, first, seed = self.resume() if self.resume else (self.split.members(), 0, None)
        order = order[: (self.limit or len(self)) * self.batch_size]
        labels = self.split.pool.column("labels")[order]
        step_size = self.batch_size * self.accumulation
        for start in range(first * self.batch_size, len(order), self.batch_size):
            share = order[start : start + self.batch_size][self.rank :: self.world_size]
            if self.fills_shares and not len(share):
                share = order[start : start + 1]
            step_start = start - start % step_size
            step_labels = int(labels[step_start : step_start + step_size].sum())
            step_seed = None if seed is None else derive_seed(seed, step_start)
            yield self.batch_of(share, order[step_start : step_start + step_size], step_labels, step_seed)

    def batch_of(self, share: Ids, step: Ids, step_labels: int, seed: int | None) -> Any:
        """`step` has the examples of the whole optimizer step, for a loss that needs more of them than their labels."""
        return self.collate(self.split.pool.examples(share), step_labels, seed)

    # These tell Lightning that the loader can resume. Its position is the trainer's, so it stores nothing.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
