"""What a processor made of media, kept so that no file need be decoded twice. It would not fit in memory."""

import io
import shutil
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

from cachetools import LRUCache
from safetensors.torch import load, save
from torch import Tensor

_MOST_BYTES = 10_000_000_000
_SHARE_OF_FREE_DISK = 0.1
_BYTES_IN_MEMORY = 1 << 28


class Spool:
    """A temporary file without a name, which goes with the process. Once it is full, only the latest few are kept."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._room = min(_MOST_BYTES, _SHARE_OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free)
        self._latest = LRUCache[Hashable, bytes](_BYTES_IN_MEMORY, lambda stored: min(len(stored), _BYTES_IN_MEMORY))

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=0)

    def get(self, key: Hashable, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if key in self._latest:
            return load(self._latest[key])
        if key in self._places:
            start, size = self._places[key]
            self._file.seek(start)
            return load(self._file.read(size))
        tensors = compute()
        self._keep(key, save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}))
        return tensors

    def _keep(self, key: Hashable, stored: bytes) -> None:
        self._room -= len(stored)
        with suppress(OSError):  # a disk that has filled up meanwhile
            start = self._file.seek(0, io.SEEK_END)
            if self._room >= 0 and self._file.write(stored) == len(stored):
                self._places[key] = start, len(stored)
                return
        self._latest[key] = stored
