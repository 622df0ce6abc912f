"""What a processor made of media, kept so that no file need be decoded twice. It would not fit in memory."""

import io
import shutil
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

from safetensors.torch import load, save
from torch import Tensor

_MOST_BYTES = 10_000_000_000
_SHARE_OF_FREE_DISK = 0.1


class Spool:
    """A temporary file without a name, which goes with the process. Once it is full, it begins anew."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._limit = min(_MOST_BYTES, _SHARE_OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def get(self, key: Hashable, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if key in self._places:
            start, size = self._places[key]
            self._file.seek(start)
            return load(self._file.read(size))
        tensors = compute()
        with suppress(OSError):  # with a full disk, it is computed again
            self._keep(key, save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}))
        return tensors

    def _keep(self, key: Hashable, stored: bytes) -> None:
        if self._file.seek(0, io.SEEK_END) + len(stored) > self._limit:
            self._places.clear()
            self._file.truncate(self._file.seek(0))
        start = self._file.tell()
        self._file.write(stored)
        self._file.flush()
        self._places[key] = start, len(stored)
