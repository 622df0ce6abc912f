"""Tensors that lie in temporary files, so that rank 0 can write a model that it could not hold.

They are mapped, and whoever writes them out sees ordinary tensors. The pages that were read are let go as it goes on.
"""

import ctypes
import mmap
import tempfile
import threading
import time
import weakref
from pathlib import Path

import torch
from torch import Tensor

from stagelm.errors import StagelmError

_SMALLEST = 1 << 20  # bytes
_SWEEP_SECONDS = 0.05

_swept = weakref.WeakSet[torch.UntypedStorage]()
_changing = threading.Lock()


def spilled(value: Tensor, folder: Path | None) -> Tensor:
    """A copy on the CPU. Its file has no name, and is gone with it."""
    value = value.cpu().contiguous()
    if value.nbytes < _SMALLEST or not hasattr(mmap, "MADV_DONTNEED"):  # as on Windows
        return value
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".partial") as file:
            file.write(value.flatten().view(torch.uint8).numpy().data)
            file.flush()
            copy = torch.from_file(file.name, shared=True, size=value.numel(), dtype=value.dtype)
    except OSError as error:
        raise StagelmError(f"Could not gather the model in {folder}: {error.strerror}.") from error
    sweep(copy)
    return copy.view(value.shape)


def sweep(value: Tensor) -> None:
    """For as long as it lives, keep its pages from adding up. It must be mapped from a file, which has all its data."""
    with _changing:
        if not _swept and hasattr(mmap, "MADV_DONTNEED"):
            threading.Thread(target=_keep_sweeping, daemon=True).start()
        _swept.add(value.untyped_storage())


def _keep_sweeping() -> None:
    while _sweep_once():
        time.sleep(_SWEEP_SECONDS)


def _sweep_once() -> bool:
    with _changing:
        storages = list(_swept)
    libc = ctypes.PyDLL(None)
    for storage in storages:
        offset = storage.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(storage.data_ptr() - offset), ctypes.c_size_t(storage.nbytes() + offset)
        libc.madvise(start, size, mmap.MADV_DONTNEED)
    return bool(storages)
