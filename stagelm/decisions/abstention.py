"""What a Decider keeps so as to know when to pass: clusters of its training rows, and how it did on held-out ones."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from stagelm.decisions import scope
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.promise import Promise, promise
from stagelm.errors import StagelmError, printable

ABSTENTION_FILE = "abstention.safetensors"


class Reading(NamedTuple):
    """What the model makes of one record."""

    record: EncodedRecord
    vector: Tensor  # of length 1, on the CPU
    probabilities: list[list[float]]  # for each question

    @property
    def confidence(self) -> float:
        return max(self.probabilities[0]) if len(self.probabilities) == 1 else math.nan

    @property
    def chooses_out_of_scope(self) -> bool:
        """Where that is one of its classes."""
        (asked, _), row = self.record.asked[0], self.probabilities[0]
        return len(self.probabilities) == 1 and scope.is_out_of_scope(asked.question.keys[row.index(max(row))])


def readings_of(records: Sequence[EncodedRecord], states: Tensor, probabilities: list[list[float]]) -> list[Reading]:
    """`states` has a row for each record, or else for each question."""
    counts, rows = [len(record.asked) for record in records], iter(probabilities)
    parts = states.float().cpu().split(1 if len(states) == len(records) else counts) if records else ()
    vectors = (functional.normalize(part.mean(0), dim=0) for part in parts)
    return [
        Reading(record, vector, [next(rows) for _ in record.asked])
        for record, vector in zip(records, vectors, strict=True)
    ]


class Outcome(NamedTuple):
    """Of a held-out row. One with several questions counts by one of them, so that outcomes are independent."""

    distance: float
    probabilities: list[float]
    label: int  # -1 if the model has no option that is right
    is_single: bool  # the row has one question
    is_in_scope: bool
    chooses_out_of_scope: bool


def outcomes_of(readings: Sequence[Reading], clusters: Tensor) -> list[Outcome]:
    if not readings:
        return []
    distances = scope.distances(torch.stack([reading.vector for reading in readings]), clusters).tolist()
    outcomes = []
    for reading, distance in zip(readings, distances, strict=True):
        record = reading.record
        place = random.Random(record.state.tobytes()).randrange(len(record.asked))
        row = reading.probabilities[place], record.asked[place][0].label, len(record.asked) == 1
        outcomes.append(Outcome(distance, *row, record.is_in_scope, reading.chooses_out_of_scope))
    return outcomes


@dataclass(frozen=True)
class HeldOut:
    """Each is [rows]."""

    distance: Tensor
    confidence: Tensor
    is_right: Tensor
    is_single: Tensor
    is_in_scope: Tensor
    chooses_out_of_scope: Tensor

    @classmethod
    def of(cls, outcomes: Sequence[tuple[Outcome, float]]) -> Self:
        """Each comes with the power that takes its probabilities to the temperature that is wanted."""
        rows = []
        for outcome, power in outcomes:
            probabilities = (torch.tensor(outcome.probabilities, dtype=torch.float64).log() * power).softmax(0)
            confidence, choice = probabilities.max(0)
            rows.append([outcome.distance, float(confidence), int(choice) == outcome.label, *outcome[3:]])
        return cls.of_table(torch.tensor(sorted(rows), dtype=torch.float64))

    @classmethod
    def of_table(cls, table: Tensor) -> Self:
        distance, confidence, *flags = table.view(-1, len(fields(cls))).T
        return cls(distance, confidence, *(flag > 0 for flag in flags))

    def table(self) -> Tensor:
        return torch.stack([getattr(self, field.name).double() for field in fields(self)], 1)

    def signs(self) -> Tensor:
        return scope.signs(self.distance, self.confidence.where(self.is_single, math.nan))


@dataclass(frozen=True)
class Abstention:
    clusters: Tensor
    held_out: HeldOut

    def save(self, folder: Path) -> None:
        save_file({"clusters": self.clusters, "held_out": self.held_out.table()}, folder / ABSTENTION_FILE)

    @classmethod
    def load(cls, folder: Path) -> "Abstention":
        path = folder / ABSTENTION_FILE
        if not path.exists():
            return NOTHING_KEPT
        try:
            stored = load_file(path)
            return cls(stored["clusters"], HeldOut.of_table(stored["held_out"]))
        except (OSError, RuntimeError, LookupError, SafetensorError) as error:
            raise StagelmError(f"Could not load {path}: {printable(str(error), 200)}") from error

    @cached_property
    def limit(self) -> scope.Limit | None:
        return scope.Limit.of(self.held_out.signs()[self.held_out.is_in_scope]) if len(self.clusters) else None

    def flags(self, readings: Sequence[Reading]) -> list[bool | None]:
        """Whether each is out of scope. None if the model cannot tell."""
        if not (self.limit and readings):
            return [None] * len(readings)
        distance = scope.distances(torch.stack([reading.vector for reading in readings]), self.clusters)
        confidence = torch.tensor([reading.confidence for reading in readings], dtype=torch.float64)
        flags = self.limit.flags(scope.signs(distance, confidence)).tolist()
        return [reading.chooses_out_of_scope or flag for reading, flag in zip(readings, flags, strict=True)]

    def is_free(self, rows: HeldOut) -> Tensor:
        """Whether each is not flagged, and so may be answered."""
        return ~(rows.chooses_out_of_scope | self.limit.flags(rows.signs())) if self.limit else rows.confidence >= 0

    def promise(self, max_error: float) -> Promise:
        held, is_free = self.held_out, self.is_free(self.held_out)
        return promise(max_error, held.confidence[is_free].numpy(), held.is_right[is_free].numpy(), len(is_free))


NOTHING_KEPT = Abstention(torch.zeros(0, 0), HeldOut.of([]))
