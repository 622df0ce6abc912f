"""An optimizer step: from the sums that each batch yields on each rank to its gradients, metrics and history."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.errors import StagelmError
from stagelm.plan import derive_seed, global_seed
from stagelm.training import checkpoints, optimizers, trainers
from stagelm.training.history import savings
from stagelm.training.interfaces import VALID_LOSS
from stagelm.training.micro_batches import MicroBatches, is_additive
from stagelm.training.outcome import Outcome, with_router_loss


class NotFiniteError(StagelmError):
    """Training has diverged."""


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
        if not self.divisor:  # the count of batches that are yet to come is a guess, which `_normalize` makes up for
            planned = batch.step_labels if parts > 1 else 0
            self.divisor = max(planned or _over_ranks(outcome.count) * parts, 1)
        self.examples += batch.examples
        lengths = [len(example.tokens) for example in batch.examples]
        computed = batch.size + sum(len(example.tokens) for example in batch.examples if example.media)
        self.sizes.update(count=outcome.count, examples=len(lengths), tokens=sum(lengths), computed=computed)
        self.sizes.update(padded=len(lengths) * width)
        for name, value in outcome.with_loss().items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()


@dataclass(frozen=True)
class _Totals:
    """A step's numbers over all ranks."""

    sums: dict[str, float]
    sizes: dict[str, int]
    grad_norm: float


class StepRunner:
    """Takes a `BaseModule` through its optimizer steps, and the evaluations between them.

    Finished steps wait here until they are logged, so that a GPU need not be waited for after each of them.
    """

    def __init__(self, module: Any, tokens_per_pass: int | None) -> None:
        self._module, self._limit = module, tokens_per_pass if is_additive(type(module)) else math.inf
        self.metrics: dict[str, float] = {}  # to log with the step, beside the means of its outcomes
        self.has_gradients = False  # of the micro-batches before a batch's last
        self._step, self._grad_norm, self._waiting = Step(), torch.zeros(()), list[Step]()
        self._clock, self._unlogged_tokens, self._unlogged_seconds = time.perf_counter(), 0.0, 0.0

    @cached_property
    def micro_batches(self) -> MicroBatches:
        module, backbone = self._module, self._module.backbone
        activations = backbone.activations_per_token(module.network)
        return MicroBatches(module.trainer, activations, self._limit, backbone.capabilities.tree_batches)

    def loss(self, batch: Batch, batch_idx: int, *by_label: Any) -> Tensor:
        """This batch's part of the step's mean loss. `by_label` goes to `forward`, cut to size by its method `at`.

        Lightning runs the backward pass of the last micro-batch, which also reduces the gradients over the ranks.
        """
        module, trainer, step = self._module, self._module.trainer, self._step
        _seed_batch(trainer, batch_idx)
        accumulation, groups = trainer.accumulate_grad_batches, self.micro_batches.split(batch)
        self.has_gradients = len(groups) > 1
        if self.has_gradients and not step.divisor:  # Lightning would do it after this hook
            module.zero_grad()
        # Lightning averages over accumulated batches, and the strategies over ranks. We want the plain sum.
        earlier, width = torch.zeros(()), max((len(example.tokens) for example in batch.examples), default=0)
        for number, group in enumerate(groups, 1):
            part, values = batch, by_label
            if len(groups) > 1:
                part, values = batch.select(group), tuple(whole.at(batch.labels_of(group)) for whole in by_label)
            with self.micro_batches.recomputing_if_needed(module.causal_lm, part):
                outcome = with_router_loss(partial(self._forward, part, *values), part, module.backbone.router_loss)
            step.add(part, outcome, accumulation * len(groups), width)
            if number < len(groups):
                trainers.backward(trainer, outcome.loss * (trainer.world_size / step.divisor))
                earlier = earlier + outcome.loss.detach()
        if self.has_gradients and accumulation == 1:
            self._normalize(trainer.optimizers[0])
        return (outcome.loss + earlier) * (accumulation * trainer.world_size / step.divisor)

    def _forward(self, *arguments: Any) -> Outcome:
        outcome, name = self._module(*arguments), type(self._module).__name__
        if not isinstance(outcome, Outcome):
            raise StagelmError(f"{name}.forward must return Outcome(loss=THE_SUM, count=ITS_TERMS).")
        return outcome

    def backward(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Run Lightning's closure, which holds the step's last batch."""
        loss = closure()
        if self._module.trainer.accumulate_grad_batches > 1:
            self._normalize(optimizer)
        return loss

    def _normalize(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the count of the whole step, now that it is known, in place of its guess."""
        step = self._step
        guess, step.divisor = step.divisor, _over_ranks(step.sizes["count"]) or step.divisor
        optimizers.scale_gradients(optimizer, guess / step.divisor if guess else 1)

    def finish(self, optimizer: Optimizer) -> None:
        """The step is logged and checked here, while a gradient that is not finite has yet to reach the weights."""
        trainer, step, self._step = self._module.trainer, self._step, Step()
        self._grad_norm = optimizers.gradient_norm(optimizer)
        step.number, step.lr = trainer.global_step + 1, optimizers.usual_lr(optimizer)
        step.grad_norm = checkpoints.unsharded(self._grad_norm).float()
        self._waiting.append(step)
        self._module.history.batch, self._module.history.step = trainer.fit_loop.batch_idx + 1, step.number
        is_last = trainer.is_last_batch or step.number == trainer.max_steps
        if step.grad_norm.is_cpu or trainers.is_logged(trainer, step.number) or is_last:
            self.flush()

    def clip(self, optimizer: Optimizer, limit: float, algorithm: str | None) -> None:
        if self._step.sums:
            raise StagelmError(f"{type(self._module).__name__}.on_before_optimizer_step must call that of super().")
        optimizers.clip_gradients(optimizer, limit, algorithm, self._grad_norm)

    def evaluate(self, batch: Any, tags: list[str]) -> None:
        """Hand a batch to the module's `update_metrics`; a tree that is too large, in micro-batches."""
        is_sharded = isinstance(self._module, FSDPModule)
        groups = self.micro_batches.split(batch, in_step=is_sharded) if isinstance(batch, Batch) else []
        for part in map(batch.select, groups) if len(groups) > 1 else [batch]:
            self._module.update_metrics(part, tags)

    def log_evaluation(self, metrics: dict[str, float]) -> None:
        """Each of the metrics is equal on all ranks."""
        module, trainer = self._module, self._module.trainer
        shown = [module.monitor[0], *(tag for tag in module.collected.counted if tag.count("/") == 1)]
        logger = False if trainer.state.fn == "fit" else None
        for name, value in metrics.items():
            module.log(name, value, prog_bar=name in shown, logger=logger, sync_dist=True, reduce_fx="max")
        if trainers.is_fitting(trainer):
            trainers.write_metrics(trainer, metrics, trainer.global_step)
            epoch = module.history.current(trainers.stage_number(trainer))
            epoch.valid_loss, module.history.validated_step = metrics.get(VALID_LOSS), trainer.global_step
            epoch.seconds += self.lap()

    def lap(self) -> float:
        """The seconds since it was last called."""
        previous, self._clock = self._clock, time.perf_counter()
        return self._clock - previous

    def flush(self) -> None:
        """Add the waiting steps to the history and log the last. One that was not finite stops the run."""
        steps, self._waiting = self._waiting, []
        if not steps:
            return
        trainer, history, every = self._module.trainer, self._module.history, _totals(steps)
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
        self._log(trainer, steps[-1], every[-1], {"stage": epoch.stage} | self.metrics)

    def _log(self, trainer: Trainer, step: Step, totals: _Totals, more: dict[str, float]) -> None:
        means = {name: total / max(totals.sizes["count"], 1) for name, total in totals.sums.items()}
        metrics = self._module.derive_metrics(means) | {"lr": step.lr, "grad_norm": totals.grad_norm} | more
        if self._module.backbone.capabilities.tree_batches:
            metrics |= savings(totals.sizes["padded"], totals.sizes["tokens"], totals.sizes["computed"])
        metrics["tokens_per_second"] = self._unlogged_tokens / self._unlogged_seconds
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        trainer.progress_bar_metrics["train/loss"] = means["loss"]
        if trainers.is_logged(trainer, step.number):
            self._unlogged_tokens, self._unlogged_seconds = 0.0, 0.0
            trainers.write_metrics(trainer, metrics, step.number)


def _seed_batch(trainer: Trainer, batch_idx: int) -> None:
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
    local = on_device.cpu().double()
    summed = ranks.total(torch.cat([local, sizes])).tolist()
    values, counts = zip(local.tolist(), summed, strict=False), iter(summed[len(local) :])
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
    raise NotFiniteError(
        f"The {'loss' if is_loss else 'gradient'} is not finite at step {step.number}, with the learning rate at "
        f"{step.lr:.3g}. Nothing was saved since the last checkpoint. Try a lower learning rate, or look at the "
        f"step's rows:{sources}"
    )
