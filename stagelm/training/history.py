"""How far a run has come. All numbers are totals over the ranks, so they hold on any number of devices."""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class EpochTotals:
    stage: int
    epoch: int  # from 1, counted over the whole run
    loss_sum: float = 0.0
    valid_loss: float | None = None
    seconds: float = 0.0
    examples: int = 0
    processed_tokens: int = 0
    loss_tokens: int = 0

    def record(self) -> dict[str, Any]:
        """The entry in `history.json`."""
        return {
            "stage": self.stage,
            "epoch": self.epoch,
            "train_loss": self.loss_sum / self.loss_tokens if self.loss_tokens else None,
            "valid_loss": self.valid_loss,
            "seconds": round(self.seconds, 3),
            "examples": self.examples,
            "processed_tokens": self.processed_tokens,
            "loss_tokens": self.loss_tokens,
        }


@dataclass
class History:
    epoch: int = 0  # the epoch under way, from 0
    batch: int = 0  # its batches that are done
    totals: list[EpochTotals] = field(default_factory=list)  # the last may be of an unfinished epoch
    step: int = 0  # optimizer steps that are done
    validated_step: int | None = None
    padded_tokens: int = 0  # what plain padded rows would have held
    computed_tokens: int = 0  # the nodes of the trees

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "totals": [EpochTotals(**totals) for totals in stored["totals"]]})

    def current(self, stage: int) -> EpochTotals:
        if not self.totals or self.totals[-1].epoch <= self.epoch:
            self.totals.append(EpochTotals(stage, self.epoch + 1))
        return self.totals[-1]

    def valid_loss_at(self, step: int) -> float | None:
        """If that step's validation was the latest."""
        return self.totals[-1].valid_loss if self.validated_step == step else None

    def describe(self, step: int, valid_loss: float | None) -> dict[str, Any]:
        """For the record of the weights of that step."""
        return {
            "weights": {"stage": self.totals[-1].stage if self.totals else 1, "step": step, "valid_loss": valid_loss},
            "processed_tokens": sum(epoch.processed_tokens for epoch in self.totals),
            "loss_tokens": sum(epoch.loss_tokens for epoch in self.totals),
        }

    def close_epoch(self, epoch: int) -> None:
        """It may be a later one than was begun, if a stage has run out of patience."""
        self.epoch, self.batch = epoch + 1, 0


def savings(padded: float, processed: float, computed: float) -> dict[str, float]:
    """As shares of padded rows. What is not shared but skipped, such as each example's last token, counts as prefix."""
    return {
        "padding_saved": (padded - processed) / max(padded, 1),
        "prefixes_saved": (processed - computed) / max(padded, 1),
    }
