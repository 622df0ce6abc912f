"""Memory for activations, which one step leaves to the next.

On the heap, a batch that is larger than the earlier ones fits none of the gaps that they left, and takes as much again.
"""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

_HEADROOM = 3  # a page costs memory only once it is touched

_spare = defaultdict[str, list[mmap.mmap]](list)


def take(size: int, purpose: str) -> Tensor:
    """That many bytes, which are spare for the same purpose once nothing refers to them."""
    pages, spare = None, _spare[purpose]
    with suppress(IndexError):
        pages = spare.pop()
    if pages is None or len(pages) < size:
        try:
            pages = mmap.mmap(-1, _HEADROOM * size, access=mmap.ACCESS_COPY)
        except OSError:  # the address space is limited
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        with suppress(AttributeError, OSError):  # only Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(pages)[:size]
    weakref.finalize(view, spare.append, pages)
    return torch.frombuffer(view, dtype=torch.uint8)


def release() -> None:
    """Give back to the system what is spare."""
    _spare.clear()
