"""A copy of the policy to sample with: its adapter merged, and its weights in fewer bits."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from stagelm import kernels
from stagelm.models import dtypes
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.rollouts.weights import merged_weights


@contextmanager
def packed_copy(policy: Any, adapter: BackboneAdapter, frozen: dtypes.Frozen) -> Iterator[Any]:
    """Whole on each rank. All ranks call this together, with their weights resharded."""
    copy = _copy(policy, adapter, frozen)
    try:
        yield copy
    finally:  # a layer and its replaced `forward` refer to each other, so the weights would wait for the collector
        copy.to_empty(device="meta")


@torch.no_grad()
def _copy(policy: Any, adapter: BackboneAdapter, frozen: dtypes.Frozen) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        copy = type(policy)(deepcopy(policy.config))
    names = defaultdict(list)  # tied weights have several
    for name, parameter in copy.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    aliases = {name: tied for tied in names.values() for name in tied}
    for name, merged in merged_weights(policy):
        weight = nn.Parameter(merged.to(frozen.dtype), requires_grad=False)
        for alias in aliases.get(name, ()):
            _put(copy, alias, weight)
    for name, _ in list(copy.named_buffers()):
        _put(copy, name, policy.get_buffer(name))
    frozen.convert(copy, adapter.blocks(copy))
    kernels.speed_up_linear_layers(copy)
    return copy.eval()


def _put(model: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)
