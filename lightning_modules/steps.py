"""From the sums that each batch yields on each rank to an optimizer step's metrics, and the run's history."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.errors import StagelmError
from stagelm.lightning_modules.metrics import Outcome
from stagelm.plan import derive_seed, global_seed
from stagelm.training import trainers
from stagelm.training.history import History, savings


@dataclass
class Step:
    """One optimizer step. Until it is logged, its sums are this rank's, and on the device."""

    divisor: int = 0  # of each of its batches' losses
    examples: list[Example] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)
    sizes: Counter[str] = field(default_factory=Counter)
    number: int = 0
    lr: float = 0.0
    grad_norm: Tensor = field(default_factory=lambda: torch.zeros(()))

    def add(self, batch: Batch, outcome: Outcome, parts: int, width: int) -> None:
        """The step has about that many `parts`, whose padded rows would be that wide. All ranks call this together."""
        if not self.divisor:  # the count of batches that are yet to come is a guess, which `correct` makes up for
            planned = batch.step_labels if parts > 1 else 0
            self.divisor = max(planned or _over_ranks(outcome.count) * parts, 1)
        self.examples += batch.examples
        lengths = [len(example.tokens) for example in batch.examples]
        computed = batch.size + sum(len(example.tokens) for example in batch.examples if example.media)
        self.sizes.update(count=outcome.count, examples=len(lengths), tokens=sum(lengths), computed=computed)
        self.sizes.update(padded=len(lengths) * width)
        for name, value in outcome.with_loss().items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()

    def correct(self) -> float:
        """Take the count of the whole step, now that it is known. Returns the factor for the gradients so far."""
        guess, self.divisor = self.divisor, _over_ranks(self.sizes["count"]) or self.divisor
        return guess / self.divisor if guess else 1


@dataclass(frozen=True)
class _Totals:
    """A step's numbers over all ranks."""

    sums: dict[str, float]
    sizes: dict[str, int]
    grad_norm: float


class StepLog:
    """Holds finished steps until they are logged, so that a GPU need not be waited for after each of them."""

    def __init__(self, derive_metrics: Callable[[dict[str, float]], dict[str, float]], on_trees: bool) -> None:
        self._derive_metrics, self._on_trees = derive_metrics, on_trees
        self._waiting: list[Step] = []
        self._clock = time.perf_counter()
        self._unlogged_tokens, self._unlogged_seconds = 0.0, 0.0

    def append(self, step: Step) -> None:
        self._waiting.append(step)

    def lap(self) -> float:
        """The seconds since it was last called."""
        previous, self._clock = self._clock, time.perf_counter()
        return self._clock - previous

    def flush(self, trainer: Trainer, history: History, more: dict[str, float]) -> None:
        """Add the waiting steps to the history and log the last, with `more`. One that was not finite stops the run."""
        steps, self._waiting = self._waiting, []
        if not steps:
            return
        every = _totals(steps)
        epoch, seconds = history.current(trainers.stage_number(trainer)), self.lap()
        epoch.seconds += seconds
        self._unlogged_seconds += seconds
        for step, totals in zip(steps, every, strict=True):
            _check_finite(trainer, step, totals)
            epoch.loss_sum += totals.sums["loss"]
            epoch.loss_tokens += totals.sizes["count"]
            epoch.examples += totals.sizes["examples"]
            epoch.processed_tokens += totals.sizes["tokens"]
            history.padded_tokens += totals.sizes["padded"]
            history.computed_tokens += totals.sizes["computed"]
            self._unlogged_tokens += totals.sizes["tokens"]
        self._log(trainer, steps[-1], every[-1], {"stage": epoch.stage} | more)

    def _log(self, trainer: Trainer, step: Step, totals: _Totals, more: dict[str, float]) -> None:
        means = {name: total / max(totals.sizes["count"], 1) for name, total in totals.sums.items()}
        metrics = self._derive_metrics(means) | {"lr": step.lr, "grad_norm": totals.grad_norm} | more
        if self._on_trees:
            metrics |= savings(totals.sizes["padded"], totals.sizes["tokens"], totals.sizes["computed"])
        metrics["tokens_per_second"] = self._unlogged_tokens / self._unlogged_seconds
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        trainer.progress_bar_metrics["train/loss"] = means["loss"]
        if trainers.is_logged(trainer, step.number):
            self._unlogged_tokens, self._unlogged_seconds = 0.0, 0.0
            trainers.write_metrics(trainer, metrics, step.number)


def seed_batch(trainer: Trainer, batch_idx: int) -> None:
    """So that no random state has to be saved."""
    seed = derive_seed(global_seed(), "batch", trainer.current_epoch, batch_idx, trainer.global_rank)
    torch.default_generator.manual_seed(seed)
    if trainer.strategy.root_device.type != "cpu":
        torch.get_device_module(trainer.strategy.root_device).manual_seed(seed)


def _over_ranks(count: int) -> int:
    return int(ranks.total(torch.tensor(count))) if ranks.is_distributed() else count


def _totals(steps: list[Step]) -> list[_Totals]:
    """With one wait for the device, and one exchange between the ranks."""
    on_device = torch.stack([value for step in steps for value in (step.grad_norm, *step.sums.values())])
    sizes = torch.tensor([size for step in steps for size in step.sizes.values()], dtype=torch.float64)
    own = on_device.cpu().double()
    summed = ranks.total(torch.cat([own, sizes])).tolist()
    values, counts = zip(own.tolist(), summed, strict=False), iter(summed[len(own) :])
    every = []
    for step in steps:
        grad_norm, _ = next(values)  # equal on all ranks already
        sums = {name: next(values)[1] for name in step.sums}
        every.append(_Totals(sums, {name: int(next(counts)) for name in step.sizes}, grad_norm))
    return every


def _check_finite(trainer: Trainer, step: Step, totals: _Totals) -> None:
    """A gradient scaler expects some gradients to overflow, and `lr_find` goes on until the loss does."""
    is_loss = not math.isfinite(totals.sums["loss"])
    is_gradient = not math.isfinite(totals.grad_norm) and not trainers.scales_gradients(trainer)
    if not (is_loss or is_gradient) or trainers.is_finding_lr(trainer):
        return
    lines: dict[str, set[int]] = defaultdict(set)
    for share in ranks.gather([(example.file, example.line) for example in step.examples]):
        for file, line in share:
            lines[file].add(line)
    sources = "".join(f"\n  {file}: lines {', '.join(map(str, sorted(found)))}" for file, found in lines.items())
    raise StagelmError(
        f"The {'loss' if is_loss else 'gradient'} is not finite at step {step.number}, with the learning rate at "
        f"{step.lr:.3g}. Nothing was saved since the last checkpoint. Try a lower learning rate, or look at the "
        f"step's rows:{sources}"
    )
