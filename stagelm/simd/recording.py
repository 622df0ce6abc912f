"""The kernel calls of a function, and where each of their tensors lies, so that others can take their place."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stagelm.simd import rooms
from stagelm.simd.launch import Bound, recorded
from stagelm.simd.program import Calls, tensors_of

Tensors = Sequence[Tensor | None]
_Place = tuple[int, int]  # the number of a tensor, and the bytes from its start

_ALLOCATING = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)
_CACHE_LINE = 64


class NotReplayableError(Exception):
    """A function computes with PyTorch, uses a tensor from elsewhere, or returns one that is not new."""


class Trace(TorchDispatchMode):
    """What a function allocates, calls and returns. No kernel is run, and no random number drawn."""

    def __init__(self, function: Callable[[], Tensors]) -> None:
        super().__init__()
        self.calls, self.buffers = list[Bound](), list[Tensor]()
        token = recorded.set(self.calls)
        try:
            with torch.no_grad(), self:
                self.results = function()
        finally:
            recorded.reset(token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_allocating = func.overloadpacket in _ALLOCATING
        if not (is_allocating or func.is_view):
            raise NotReplayableError
        result = func(*args, **kwargs or {})
        if is_allocating:
            self.buffers.append(result)
        return result


class Recording:
    """Each pass is given `room_to_save` as its tensor 0, and then tensors like the `arguments`. It holds none."""

    def __init__(self, arguments: list[Tensor], forward: Trace, backward: Trace | None) -> None:
        owners = _Owners([*arguments, *forward.buffers, *(backward.buffers if backward else ())])
        places, self._saved_bytes = {number: (1 + number, 0) for number in range(len(arguments))}, 0
        for _, owner, _ in owners.uses(backward) if backward else ():
            if owner not in places and owner < len(arguments) + len(forward.buffers):
                places[owner], self._saved_bytes = (0, self._saved_bytes), self._saved_bytes + owners.sizes[owner]
        self.forward = Pass(forward, owners, places, 1 + len(arguments))
        self.backward = backward and Pass(backward, owners, places, 1 + len(arguments))

    def room_to_save(self) -> Tensor:
        return rooms.take(self._saved_bytes or 1, "saved")


class _Owners:
    """The tensors of which all others are views."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.sizes = tensors, [x.nbytes + -x.nbytes % _CACHE_LINE for x in tensors]
        self._starts = np.array([x.data_ptr() for x in tensors])
        self._stops = self._starts + [x.nbytes if x.is_contiguous() else 0 for x in tensors]

    def find(self, x: Tensor) -> _Place:
        [holding] = np.nonzero((self._starts <= x.data_ptr()) & (x.data_ptr() < self._stops))
        if len(set(self._starts[holding])) != 1:
            raise NotReplayableError
        return int(holding[0]), x.data_ptr() - int(self._starts[holding[0]])

    def uses(self, trace: Trace) -> list[tuple[int, int, int]]:
        """For each tensor of each call: which word holds its address, and its `_Place`."""
        return [(word, *self.find(x)) for word, x in tensors_of(trace.calls) if x.numel()]


class Pass:
    """It is given `count` tensors, in which some owners have their `places`.

    Tensor number `count` is for the buffers that do not outlive it, which take turns there. Its results come next.
    """

    def __init__(self, trace: Trace, owners: _Owners, places: dict[int, _Place], count: int) -> None:
        places = dict(places)
        self._results = [None if x is None else (x.shape, x.dtype) for x in trace.results]
        for number, result in enumerate((x for x in trace.results if x is not None), count + 1):
            owner, _ = owners.find(result)
            if owner in places or result.nbytes != owners.tensors[owner].nbytes or not result.is_contiguous():
                raise NotReplayableError
            places[owner] = number, 0
        self._calls, self._lock, uses = Calls(trace.calls), Lock(), owners.uses(trace)
        others = [(self._calls.call_at(at), owner) for at, owner, _ in uses if owner not in places]
        offsets, self._bytes = _laid_out(others, owners.sizes)
        places |= {owner: (count, offset) for owner, offset in offsets.items()}
        table = [(at, places[owner][0], places[owner][1] + offset) for at, owner, offset in uses]
        self._words, self._owners, self._offsets = np.array(table).T

    def __call__(self, given: list[Tensor]) -> Tensors:
        results = [like and torch.empty(like[0], dtype=like[1], device="cpu") for like in self._results]
        owners = [*given, rooms.take(self._bytes or 1, "scratch"), *results]
        addresses = np.array([x.data_ptr() for x in owners if x is not None])
        with self._lock:
            self._calls.words[self._words] = addresses[self._owners] + self._offsets
            self._calls.run()
        return results


def _laid_out(uses: list[tuple[int, int]], sizes: list[int]) -> tuple[dict[int, int], int]:
    """`uses` are of a call and a buffer, in order. Returns each buffer's offset, the lowest then free, and the end."""
    last, offsets = {buffer: call for call, buffer in uses}, dict[int, int]()
    for call, buffer in uses:
        if buffer not in offsets:
            offset = 0
            for start, other in sorted((start, other) for other, start in offsets.items() if last[other] >= call):
                if offset + sizes[buffer] > start:
                    offset = start + sizes[other]
            offsets[buffer] = offset
    return offsets, max((offset + sizes[buffer] for buffer, offset in offsets.items()), default=0)
