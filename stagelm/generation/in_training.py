"""Decoding with a model that is being trained: in the trainer's precision, and in step with the other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from stagelm import hardware, ranks


@contextmanager
def decoding_in_training(model: PreTrainedModel, fast_dtype: torch.dtype | None) -> Iterator[None]:
    """A GPU computes in the trainer's type; a CPU as `stagelm generate` does, by its own kernels.

    Under FSDP a forward pass needs every rank, so ranks that have finished keep making idle passes. And no cast weight
    is kept, since each rank would come to hold them all.
    """
    is_fast = hardware.is_gpu(model.device) and fast_dtype is not None
    is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())

    def announce(*_: object) -> None:
        ranks.largest(True)

    hook = model.register_forward_pre_hook(announce) if is_sharded else nullcontext()
    with hook, torch.autocast(model.device.type, fast_dtype, enabled=is_fast, cache_enabled=False):
        yield
    while is_sharded and ranks.largest(False):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
