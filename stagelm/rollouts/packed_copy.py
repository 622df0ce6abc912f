"""A copy of the policy to sample with: its adapter merged, and its weights in fewer bits."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from stagelm import kernels
from stagelm.backbones import BackboneAdapter
from stagelm.models import dtypes
from stagelm.rollouts.weights import merged_weights


@torch.no_grad()
def packed_copy(policy: Any, adapter: BackboneAdapter, frozen: dtypes.Frozen) -> Any:
    """Whole on each rank. All ranks call this together, with their weights resharded."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        copy = type(policy)(deepcopy(policy.config))
    weights = dict(merged_weights(policy))
    tied = {id(own): weights[name] for name, own in copy.named_parameters(remove_duplicate=False) if name in weights}
    made = {key: nn.Parameter(weight, requires_grad=False) for key, weight in tied.items()}
    for name, own in list(copy.named_parameters(remove_duplicate=False)):
        _put(copy, name, made[id(own)])
    for name, _ in list(copy.named_buffers()):
        _put(copy, name, policy.get_buffer(name))
    frozen.convert(copy, adapter.blocks(copy))
    kernels.speed_up_linear_layers(copy)
    return copy.eval()


def _put(model: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)
