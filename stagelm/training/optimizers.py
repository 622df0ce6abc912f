"""A module's one optimizer: AdamW, the user's own, or Muon beside AdamW."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from stagelm.errors import StagelmError
from stagelm.training.muon import MuonBesideAdamW
from stagelm.training.trainers import scales_gradients

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]

CLIP_NORM = 1.0  # of the gradients, unless the trainer sets gradient_clip_val


def make_optimizer(
    module: nn.Module,
    hidden: Collection[nn.Parameter],
    lr_factors: Mapping[nn.Parameter, float],
    factory: OptimizerFactory | None,
    adamw: dict[str, Any],
) -> Optimizer:
    """`hidden` are the weights inside the blocks, and `adamw` the arguments for AdamW, with the first learning rate."""
    trained = [(name, weight) for name, weight in module.named_parameters() if weight.requires_grad]

    def groups(named: list[tuple[str, nn.Parameter]]) -> list[dict[str, Any]]:
        alike = defaultdict(list)
        for name, weight in named:
            alike[lr_factors.get(weight, 1), weight.ndim <= 1].append((name, weight))
        return [
            {"params": alike[factor, is_flat], "lr": adamw["lr"] * factor}
            | ({"weight_decay": 0.0} if is_flat else {})
            | ({"lr_factor": factor} if factor != 1 else {})
            for factor, is_flat in sorted(alike)
        ]

    if factory is None:
        return AdamW(groups(trained), **adamw)
    try:
        if not isinstance(factory([{"params": [nn.Parameter(torch.zeros(1, 1))], "lr": adamw["lr"]}]), Muon):
            return factory(groups(trained))
        for_muon = {weight for weight in hidden if weight.ndim == 2}
        rest = groups([(name, weight) for name, weight in trained if weight not in for_muon])
        muon = factory(groups([(name, weight) for name, weight in trained if weight in for_muon]))
        return MuonBesideAdamW(muon, AdamW(rest, **adamw) if rest else None)
    except ValueError as error:
        raise StagelmError(f"optimizer: {error}") from error


def usual_lr(optimizer: Optimizer) -> float:
    return min(optimizer.param_groups, key=lambda group: "lr_factor" in group)["lr"]


def can_fuse(trainer: Trainer) -> bool:
    """With a gradient scaler, a fused optimizer would be handed gradients that are still scaled."""
    return trainer.strategy.root_device.type in ("cpu", "cuda") and not scales_gradients(trainer)


def _with_gradients(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def gradient_norm(optimizer: Optimizer) -> Tensor:
    gradients = [weight.grad for weight in _with_gradients(optimizer)]
    return nn.utils.get_total_norm(gradients, foreach=not any(gradient.is_mps for gradient in gradients[:1]))


def scale_gradients(optimizer: Optimizer, factor: float) -> None:
    for weight in _with_gradients(optimizer) if factor != 1 else ():
        weight.grad.mul_(factor)


def clip_gradients(optimizer: Optimizer, limit: float, algorithm: str | None, norm: Tensor) -> None:
    """Lightning's own clipping refuses fused optimizers. A limit of 0 is none."""
    if limit and algorithm == "value":
        nn.utils.clip_grad_value_(_with_gradients(optimizer), limit)
    elif limit:
        nn.utils.clip_grads_with_norm_(_with_gradients(optimizer), limit, norm)
