"""What a module makes of one batch, and the means of that over an evaluation."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node
from torchmetrics import Metric

from stagelm.errors import StagelmError
from stagelm.hardware import placed


@dataclass
class Outcome:
    """What `forward` returns. It holds sums, not means, so that batches and ranks can simply be added.

    Args:
        loss: Summed over the batch. Training divides it by the `count` of the whole optimizer step.
        count: How many things the sums are over: labels, examples or pairs. It is 0 on a rank that has no example.
        sums: More sums over the same things, by name. Each is logged as a mean, like the loss.
        details: Anything that the module's own `update_metrics` needs.
    """

    loss: Tensor
    count: int
    sums: dict[str, Tensor] = field(default_factory=dict)
    details: Any = None

    def __post_init__(self) -> None:
        self.count = operator.index(self.count)
        self.sums = {name: placed(value, self.loss.device) for name, value in self.sums.items()}
        for name, value in self.with_loss().items():
            if value.ndim:
                raise StagelmError(f"An Outcome holds sums, but its {name} has the shape {list(value.shape)}.")

    def with_loss(self) -> dict[str, Tensor]:
        return {"loss": self.loss} | self.sums


# FSDP hooks its backward pass onto the tensors that `forward` returns. In PyTorch 2.11 it looks into no dataclass.
register_pytree_node(Outcome, lambda own: ([own.loss], own), lambda parts, own: replace(own, loss=next(iter(parts))))


class _Ratio(Metric):
    """`MeanMetric` either waits for the GPU to look for NaN, or, told not to look, ignores its weights."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, total: Tensor, count: int) -> None:
        self.total += total
        self.count += count

    def compute(self) -> tuple[Tensor, Tensor]:
        return self.total / self.count, self.count


class Evaluation:
    """Weighted means over the batches and ranks of one validation or test. In a tag, {} stands for a metric's name."""

    def __init__(self) -> None:
        self._ratios: dict[str, dict[str, _Ratio]] = defaultdict(dict)

    def add_outcome(self, tags: Sequence[str], outcome: Outcome) -> None:
        for name, total in outcome.with_loss().items():
            self._add(tags, name, total, outcome.count)

    def add_values(self, tags: Sequence[str], name: str, values: Sequence[float], device: torch.device) -> None:
        self._add(tags, name, torch.tensor(float(sum(values)), device=device), len(values))

    def _add(self, tags: Sequence[str], name: str, total: Tensor, count: int) -> None:
        for tag in tags:
            if name not in self._ratios[tag]:
                self._ratios[tag][name] = _Ratio().to(total.device)
            self._ratios[tag][name].update(total, count)

    def compute(self, derive_metrics: Callable[[dict[str, float]], dict[str, float]]) -> dict[str, float]:
        """By their full names. One that had nothing to count, on any rank, is left out."""
        metrics: dict[str, float] = {}
        for tag, ratios in self._ratios.items():
            computed = {name: ratio.compute() for name, ratio in ratios.items()}
            means = {name: float(mean) for name, (mean, count) in computed.items() if count}
            metrics |= {tag.replace("{}", name, 1): value for name, value in derive_metrics(means).items()}
        return metrics
