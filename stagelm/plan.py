"""The plan of a run: which stage an epoch belongs to, and where a step stands in its stage."""

import hashlib
import math
import os
from dataclasses import dataclass
from typing import Literal

LrSource = Literal["stage", "data", "default"]


def global_seed() -> int:
    """The seed given to `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def derive_seed(*parts: int | str) -> int:
    """An independent seed for each combination of `parts`, so that no random state has to be saved."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class PlannedStage:
    number: int  # from 1
    first_epoch: int  # from 0, counted over the whole run
    epochs: int
    batches: int  # in one epoch
    accumulation: int
    lr: float
    lr_from: LrSource  # the setting that gave it
    start_from_best: bool
    patience: int | None = None
    valid_examples: int = 0

    @property
    def end_epoch(self) -> int:
        return self.first_epoch + self.epochs

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches / self.accumulation)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def step_at(self, epoch: int, batch: int) -> int:
        """The optimizer step that a batch belongs to, counted from 1 within the stage."""
        return (epoch - self.first_epoch) * self.steps_per_epoch + batch // self.accumulation + 1


@dataclass(frozen=True)
class Plan:
    stages: tuple[PlannedStage, ...]

    @property
    def epochs(self) -> int:
        return sum(stage.epochs for stage in self.stages)

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def stage_at(self, epoch: int) -> PlannedStage:
        """Epochs past the end belong to the last stage."""
        return next(stage for stage in reversed(self.stages) if stage.first_epoch <= epoch)
