"""Under mixed precision, autograd keeps each weight's 16-bit copy for the backward pass: a whole model on each rank.

FSDP's own remedy gathers a block in 16 bits, which rounds its norms and its residual stream too, unlike any other
strategy. So the copy is dropped instead, and made again from the weight, which FSDP has by then gathered anew.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class _Cast(NamedTuple):
    weight: Tensor
    dtype: torch.dtype
    view: tuple[torch.Size, tuple[int, ...], int]


def recasting_weights() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(saved: Tensor) -> Tensor | _Cast:
    whole = saved if saved._base is None else saved._base
    node = whole.grad_fn
    weight = getattr(node.next_functions[0][0], "variable", None) if node and node.name() == "ToCopyBackward0" else None
    if isinstance(weight, nn.Parameter) and weight.device == saved.device and weight.stride() == whole.stride():
        return _Cast(weight, saved.dtype, (saved.shape, saved.stride(), int(saved.storage_offset())))
    return saved.detach()


def _unpack(packed: Tensor | _Cast) -> Tensor:
    return packed.weight.detach().to(packed.dtype).as_strided(*packed.view) if isinstance(packed, _Cast) else packed
