"""A module's one optimizer: AdamW, the user's own, or Muon beside AdamW."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import AdamW, Muon, Optimizer

from stagelm.errors import StagelmError
from stagelm.training.checkpoints import shard_like
from stagelm.training.trainers import scales_gradients

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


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


class MuonBesideAdamW(Optimizer):
    """Two optimizers behind one list of groups and one state, so that stages and checkpoints need not know."""

    def __init__(self, muon: Optimizer, adamw: AdamW | None) -> None:
        for group in muon.param_groups:  # so that one learning rate suits both
            group["adjust_lr_fn"] = group["adjust_lr_fn"] or "match_rms_adamw"
        super().__init__([*muon.param_groups, *(adamw.param_groups if adamw else ())], {})
        self._muon, self._adamw, self._of_muon = muon, adamw, len(muon.param_groups)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        # Loading a checkpoint replaces the groups, and the state.
        hidden, rest = self.param_groups[: self._of_muon], self.param_groups[self._of_muon :]
        if self._adamw:
            self._adamw.param_groups, self._adamw.state = rest, self.state
            self._adamw.step()
        if isinstance(hidden[0]["params"][0], DTensor):
            for group in hidden:
                for weight in group["params"]:
                    self._step_sharded(weight, group)
        else:
            self._muon.param_groups, self._muon.state = hidden, self.state
            self._muon.step()
        return loss

    @torch.no_grad()
    def _step_sharded(self, weight: Any, group: dict[str, Any]) -> None:
        """Muon orthogonalises a matrix as a whole, so each is gathered for the length of its own update."""
        if weight.grad is None:
            return
        momentum = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
        whole, whole_momentum = weight.full_tensor(), momentum.full_tensor()
        whole.grad = weight.grad.full_tensor()
        self._muon.param_groups = [group | {"params": [whole]}]
        self._muon.state = defaultdict(dict, {whole: {"momentum_buffer": whole_momentum}})
        self._muon.step()
        weight.copy_(shard_like(whole, weight))
        momentum.copy_(shard_like(whole_momentum, weight))
