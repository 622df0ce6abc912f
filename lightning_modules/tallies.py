"""From the sums that each batch yields on each rank to the figures of a step, an epoch and a validation."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.errors import StagelmError


@dataclass
class Outcome:
    """What a module makes of one batch. All are sums, so that batches and ranks can simply be added."""

    loss: Tensor
    count: int  # what the sums are over: labels, for a language model
    sums: dict[str, Tensor] = field(default_factory=dict)  # logged as means, like the loss
    details: Any = None  # for a module that tallies its evaluations itself


@dataclass
class Step:
    """One optimizer step. Until `StepQueue.drain` has seen it, its sums are this rank's, and on the device."""

    number: int = 0
    lr: float = 0.0
    examples: list[Example] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)
    sizes: Counter[str] = field(default_factory=Counter)
    grad_norm: Tensor | float = 0.0
    totals: dict[str, float] = field(default_factory=dict)  # over all ranks

    def add(self, batch: Batch, outcome: Outcome) -> None:
        self.examples += batch.examples
        lengths = [len(example.tokens) for example in batch.examples]
        computed = batch.size + sum(len(example.tokens) for example in batch.examples if example.media)
        self.sizes.update(count=outcome.count, examples=len(lengths), tokens=sum(lengths), computed=computed)
        self.sizes.update(padded=len(lengths) * max(lengths, default=0))
        for name, value in ({"loss": outcome.loss} | outcome.sums).items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()

    def means(self) -> dict[str, float]:
        return {name: self.totals[name] / max(self.totals["count"], 1) for name in self.sums}


class StepQueue:
    """Holds finished steps, so that a GPU need not be waited for after each of them."""

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def append(self, step: Step) -> None:
        self._steps.append(step)

    def drain(self, overflow_expected: bool) -> list[Step]:
        """Total the waiting steps over the ranks, and stop the run if one of them was not finite."""
        steps, self._steps = self._steps, []
        if not steps:
            return []
        on_device = torch.stack([torch.stack([*s.sums.values(), torch.as_tensor(s.grad_norm)]) for s in steps])
        values = on_device.cpu().double()
        counts = [list(step.sizes.values()) for step in steps]
        totals = ranks.total(torch.cat([values[:, :-1], torch.tensor(counts, dtype=torch.float64)], dim=1))
        for step, row, norm in zip(steps, totals.tolist(), values[:, -1].tolist(), strict=True):
            step.totals = dict(zip([*step.sums, *step.sizes], row, strict=True))
            step.grad_norm = norm
            if not math.isfinite(step.totals["loss"]):
                raise _not_finite("loss", step)
            if not math.isfinite(norm) and not overflow_expected:
                raise _not_finite("gradient", step)
        return steps


def _not_finite(what: str, step: Step) -> StagelmError:
    lines: dict[str, set[int]] = defaultdict(set)
    for share in ranks.gather([(example.file, example.line) for example in step.examples]):
        for file, line in share:
            lines[file].add(line)
    sources = "".join(f"\n  {file}: lines {', '.join(map(str, sorted(found)))}" for file, found in lines.items())
    return StagelmError(
        f"The {what} is not finite at step {step.number}, with the learning rate at {step.lr:.3g}. Nothing was saved "
        f"since the last checkpoint. Try a lower rate, or look at the step's rows:{sources}"
    )


class Stopwatch:
    def __init__(self) -> None:
        self._last = time.perf_counter()

    def lap(self) -> float:
        previous, self._last = self._last, time.perf_counter()
        return self._last - previous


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


class Means:
    """Weighted means over the batches and ranks of one evaluation."""

    def __init__(self) -> None:
        self._metrics: dict[str, _Ratio] = {}

    def add(self, name: str, total: Tensor, count: int) -> None:
        if name not in self._metrics:
            self._metrics[name] = _Ratio().to(total.device)
        self._metrics[name].update(total, count)

    def add_outcome(self, outcome: Outcome) -> None:
        for name, total in ({"loss": outcome.loss} | outcome.sums).items():
            self.add(name, total, outcome.count)

    def compute(self) -> dict[str, float]:
        """A name that had nothing to count, on any rank, is left out."""
        ratios = {name: metric.compute() for name, metric in self._metrics.items()}
        return {name: float(mean) for name, (mean, count) in ratios.items() if count}
