"""The memory of one layer's attention, forward and backward, with the heads of an 8B Llama in 16 bits."""

import weakref
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stagelm.attention import TreeMask, attend_visible
from stagelm.batch import Batch, Example
from stagelm.hardware import has_native_bf16

_HEADS = ((32, 128), (8, 128), (8, 128))


class _Peak(TorchDispatchMode):
    """Of the tensors that operators return, for as long as they live. FlexAttention and its backward are one each."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self._live = 0, weakref.WeakSet[Any]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self._live |= {leaf.untyped_storage() for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)}
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._live))
        return result


def _attend(visibility: Any, length: int, device: torch.device, dtype: torch.dtype) -> None:
    options: dict[str, Any] = {"dtype": dtype, "device": device, "requires_grad": True}
    query, key, value = inputs = [torch.zeros(length, *shape, **options) for shape in _HEADS]
    mixed = attend_visible(query, key, value, visibility)
    torch.autograd.grad(mixed, inputs, torch.ones_like(mixed))


def attention_bytes(length: int, device: torch.device) -> int:
    """For one row, with its queries, keys and values and their gradients. Without CUDA, from fake tensors."""
    batch = Batch.from_examples([Example(np.zeros(length + 1, np.int64), np.ones(length + 1, bool))])
    if device.type == "cuda":
        dtype = torch.bfloat16 if has_native_bf16("cuda") else torch.float16
        for _ in range(2):  # the first time, it is compiled
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            _attend(TreeMask(batch.to(device), dtype).visibility(None), length, device, dtype)
        return torch.cuda.max_memory_allocated(device) - before
    visibility, peak = TreeMask(batch, torch.bfloat16).visibility(None), _Peak()
    assert visibility.block_mask  # from real numbers
    with ExitStack() as stack:
        for name in ("stagelm.hardware.is_gpu", "stagelm.attention.methods._flex_works"):
            stack.enter_context(mock.patch(name, return_value=True))
        stack.enter_context(mock.patch("stagelm.attention.flex.kernel", lambda: flex_attention))
        module = "torch.nn.attention.flex_attention"
        stack.enter_context(
            mock.patch.multiple(module, _validate_device=mock.DEFAULT, _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True)
        )
        with FakeTensorMode(allow_non_fake_inputs=True), peak:
            _attend(visibility, length, torch.device("cpu"), torch.bfloat16)
    return peak.bytes
