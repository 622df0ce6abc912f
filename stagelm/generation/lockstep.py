"""Generating under FSDP, where a forward pass needs every rank."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from stagelm import ranks


@contextmanager
def in_step_with_other_ranks(network: PreTrainedModel) -> Iterator[None]:
    """Ranks that have finished keep making idle passes."""
    if not any(isinstance(module, FSDPModule) for module in network.modules()):
        yield
        return

    def announce(*_: object) -> None:
        ranks.largest(True)

    with network.register_forward_pre_hook(announce):
        yield
    while ranks.largest(False):
        network(input_ids=torch.zeros(1, 1, dtype=torch.long, device=network.device), use_cache=False)
