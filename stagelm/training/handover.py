"""Rank 0's checkpoint, for nodes that share no folder with it."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from stagelm import files, ranks

_CHUNK = 1 << 24


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


@contextmanager
def on_every_node(trainer: Trainer, path: Path) -> Iterator[Path]:
    """Yield where this rank can read what rank 0 has at its `path`. All ranks call this together."""
    path, identity, is_sharded = ranks.on_first(lambda: (path, _identity(path), path.is_dir()))
    lacking = {node for node, seen in ranks.gather((trainer.node_rank, _identity(path))) if seen != identity}
    if is_sharded or identity is None or not lacking:
        yield path
        return
    key = files.digest([str(path), socket.gethostname(), trainer.node_rank])
    copy = files.make_private(files.default_cache_dir() / "received") / key
    receives = trainer.node_rank in lacking and trainer.local_rank == 0
    try:
        _send(path, identity[0], copy if receives else None)
        ranks.largest(0)
        yield copy if trainer.node_rank in lacking else path
        ranks.largest(0)
    finally:
        if receives:
            copy.unlink(missing_ok=True)


def _send(path: Path, size: int, copy: Path | None) -> None:
    buffer = torch.empty(_CHUNK, dtype=torch.uint8)
    with ExitStack() as stack:
        source = stack.enter_context(path.open("rb")) if ranks.is_first() else None
        target = stack.enter_context(copy.open("wb")) if copy else None
        for start in range(0, size, _CHUNK):
            chunk = buffer[: size - start]
            if source:
                source.readinto(chunk.numpy().data)
            ranks.broadcast(chunk)
            if target:
                target.write(chunk.numpy().data)
