"""Muon for the matrices within the blocks, beside AdamW for all else."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import AdamW, Muon, Optimizer
from torch.optim._muon import _adjust_lr

from stagelm.hardware import fast_paths_are_on, has_native_bf16
from stagelm.training.checkpoints import shard_like

_SMALL = 1 << 18  # values in a matrix; PyTorch takes such ones singly, and spends longer on the calls than in them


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
        elif type(self._muon) is Muon and fast_paths_are_on() and all(_are_small(group) for group in hidden):
            for group in hidden:
                alike = defaultdict(list)
                for weight in (weight for weight in group["params"] if weight.grad is not None):
                    alike[weight.shape].append(weight)
                for weights in alike.values():
                    self._step_stacked(weights, group)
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

    @torch.no_grad()
    def _step_stacked(self, weights: list[Any], group: dict[str, Any]) -> None:
        """PyTorch's update, for matrices of one shape at once."""
        updates = []
        for weight in weights:
            momentum = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - group["momentum"])
            updates.append(weight.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum)
        lr = _adjust_lr(group["lr"], group["adjust_lr_fn"], weights[0].shape)
        for weight, update in zip(weights, _orthogonalized(torch.stack(updates), group), strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-lr)


def _are_small(group: dict[str, Any]) -> bool:
    return all(weight.numel() <= _SMALL for weight in group["params"])


def _orthogonalized(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """By Newton-Schulz iterations: in bf16, unless that would have to be emulated."""
    (a, b, c), is_tall = group["ns_coefficients"], matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if is_tall else matrices).contiguous()
    x = x.bfloat16() if has_native_bf16(x.device.type) else x
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float()
