"""A forward and a backward pass as one autograd node, whose kernel calls are replayed as those of a CUDA graph are.

Between two kernels Python finds its caches cold, and all threads but one wait for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagelm.simd.launch import threads
from stagelm.simd.recording import NotReplayableError, Recording, Tensors, Trace

_PLAIN = {type(None), bool, int, float, torch.dtype}
_MOST_RECORDINGS = 512


class AutogradNode:
    """Passes that also compute with PyTorch, or whose inputs are not tensors and numbers in tuples, run in Python.

    Args:
        forward: Takes the inputs, `x`, and a list for what it saves. Its output is like `x`.
        backward: Takes the inputs, the output's gradient and that list. Gives the gradients of `x` and the parameters.
    """

    def __init__(
        self, forward: Callable[[Any, Tensor, list[Any]], Tensor], backward: Callable[[Any, Tensor, list[Any]], Tensors]
    ) -> None:
        self.forward, self.backward = forward, backward
        self._recordings: dict[Any, Recording | None] = {}

    def __call__(self, inputs: Any, x: Tensor, parameters: Tensors) -> Tensor:
        """`parameters` are among the inputs."""
        tensors, signature, recording = list[Tensor](), list[Any](), None
        if _describe((x, inputs), tensors, signature):
            addresses = [tensor.data_ptr() for tensor in tensors]
            aliases = map(addresses.index, addresses)
            key = threads(), torch.is_grad_enabled(), *signature, *aliases
            try:
                recording = self._recordings[key]
            except KeyError:
                if len(self._recordings) >= _MOST_RECORDINGS:
                    self._recordings.clear()
                recording = self._recordings[key] = self._record(inputs, tensors)
        if recording:
            return _Replayed.apply(recording, tensors[1:], x, *parameters)
        return self.in_python(inputs, x, parameters)

    def in_python(self, inputs: Any, x: Tensor, parameters: Tensors) -> Tensor:
        """With no recording, for passes too short to repay one. Their output may have any shape."""
        return _InPython.apply(self, inputs, x, *parameters)

    def _record(self, inputs: Any, tensors: list[Tensor]) -> Recording | None:
        x, saved, gradient = tensors[0], list[Any](), torch.empty_like(tensors[0])
        try:
            forward = Trace(lambda: [self.forward(inputs, x, saved)])
            backward = Trace(lambda: self.backward(inputs, gradient, saved)) if torch.is_grad_enabled() else None
            return Recording([gradient, *tensors], forward, backward)
        except NotReplayableError:
            return None


def _describe(values: tuple[Any, ...], tensors: list[Tensor], signature: list[Any]) -> bool:
    """Returns whether that is all there is to know about them."""
    signature.append(len(values))
    for value in values:
        if type(value) in _PLAIN:
            signature.append(value)
        elif isinstance(value, tuple):
            if not _describe(value, tensors, signature):
                return False
        elif isinstance(value, Tensor):
            tensors.append(value)
            signature.append((value.shape, value.stride(), value.dtype, value.requires_grad))
        else:
            return False
    return True


class _InPython(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: AutogradNode, inputs: Any, x: Tensor, *parameters: Tensor | None) -> Tensor:
        ctx.node, ctx.inputs, saved = node, inputs, list(parameters)  # autograd notices if one of them changes
        output = node.forward(inputs, x, saved)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.node.backward(ctx.inputs, gradient.contiguous(), list(ctx.saved_tensors))


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, inputs: list[Tensor], x: Tensor, *parameters: Tensor | None) -> Any:
        ctx.recording, ctx.inputs, saved = recording, inputs, recording.room_to_save()
        no_gradient = x[:0]
        [output] = recording.forward([saved, no_gradient, x, *inputs])
        ctx.save_for_backward(saved, x, *parameters)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, x, *_ = ctx.saved_tensors
        return None, None, *ctx.recording.backward([saved, gradient.contiguous(), x.contiguous(), *ctx.inputs])
