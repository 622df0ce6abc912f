"""A CPU that is treated as a GPU is, to take the GPU's path without one.

Its tensors hold real values. It notes each call for which the host would wait, and refuses to mix its tensors with the
host's. FlexAttention's compiled kernel is replaced by the square that it stands for.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)

_READING = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_OF_UNKNOWN_SIZE = {"nonzero", "unique", "masked_select", "bincount"}
_FROM_DATA = {"tensor", "as_tensor", "new_tensor"}
_MAY_MIX = {"copy_", "to", "__set__", "_has_compatible_shallow_copy_type", "__getitem__", "__setitem__"}


def _is_placed(value: Any) -> bool:
    if isinstance(value, Tensor) and value.is_sparse:  # it has no storage to mark, and ours stay on the host
        return False
    with suppress(NotImplementedError, RuntimeError):  # within vmap a tensor has no storage
        return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "is_on_the_stand_in")
    return True


def _caller() -> str:
    frames = reversed(traceback.extract_stack(limit=8))
    frame = next(frame for frame in frames if frame.filename != __file__ and "/torch/overrides" not in frame.filename)
    return f"{frame.filename}:{frame.lineno}"


class StandIn(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.waits: list[str] = []  # where the host would have waited
        self.shapes: dict[Any, set[Any]] = defaultdict(set)  # of attention, and of the inputs of each linear layer

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_there = bool(tensors) and _is_placed(tensors[0])
        if is_there and attribute in ("device", "is_cpu"):
            return DEVICE if attribute == "device" else False
        if is_there and name == "to" and "clip_grad.py" in _caller():  # it learns a gradient's device in C++
            return args[0]
        named = [
            torch.device(leaf)
            for leaf in leaves
            if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu")
        ]
        goes_there = named[0] == DEVICE if named else any(map(_is_placed, tensors)) and name != "cpu"
        if self._waits(name, args, kwargs, is_there, goes_there):
            self.waits.append(f"{name} at {_caller()}")
        if name not in _MAY_MIX and len({_is_placed(tensor) for tensor in tensors if tensor.ndim}) > 1:
            raise RuntimeError(f"{name} is given tensors of the host and of the device, at {_caller()}")
        if name == "linear" and is_there:
            self.shapes[tuple(args[1].shape)].add(args[0].shape[:-1].numel())
        is_moved = name in ("to", "cpu", "as_tensor") and is_there != goes_there and tensors
        result = function(*((args[0].clone(), *args[1:]) if is_moved else args), **kwargs)
        for leaf in tree_leaves(result) if goes_there and (is_there or name != "copy_") else ():
            with suppress(AttributeError, NotImplementedError, RuntimeError):
                leaf.untyped_storage().is_on_the_stand_in = True
        return result

    def _waits(self, name: str, args: Any, kwargs: Any, is_there: bool, goes_there: bool) -> bool:
        if name in _READING | _OF_UNKNOWN_SIZE:
            return is_there
        if name in ("to", *_FROM_DATA):
            is_from_there = is_there and name != "new_tensor"
            return is_from_there != goes_there and not (goes_there and kwargs.get("non_blocking"))
        if name in ("__getitem__", "__setitem__") and is_there:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            arrays = [index for index in indices if not isinstance(index, int | slice | None) and index is not ...]
            return any(not _is_placed(index) or index.dtype == torch.bool for index in arrays)
        return False

    def flex_attention(
        self, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, **_: Any
    ) -> Tensor:
        self.shapes["attention"].add((query.shape, key.shape))
        queries, keys = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = score_mod(query @ key.mT, 0, 0, 0, 0) if score_mod else query @ key.mT
        is_seen = block_mask.mask_mod(0, 0, queries[:, None], keys)
        return functional.softmax(scores.masked_fill(~is_seen, -torch.inf), -1) @ value


@contextmanager
def standing_in() -> Iterator[StandIn]:
    """Within this, `DEVICE` is such a device."""
    mode = StandIn()
    with ExitStack() as stack:
        stack.enter_context(mock.patch("stagelm.hardware.is_gpu", lambda device: device == DEVICE))
        stack.enter_context(mock.patch("stagelm.attention.flex.kernel", lambda: mode.flex_attention))
        stack.enter_context(mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(mode)
        yield mode
