"""Checkpoint files: written whole, checked before use, and never unpickled beyond tensors and primitives."""

import io
import os
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from peft import PeftModel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from stagelm import files, hardware, migrations, ranks
from stagelm.errors import StagelmError, printable
from stagelm.patching import replaced
from stagelm.training import handover, shards, spilling

STATE = "stagelm"  # the entry of a checkpoint that holds our state
CAN_MAP = os.name != "nt"  # there, a file cannot be replaced while it is mapped
_SHARDED_METADATA = "meta.pt"  # in a sharded checkpoint, Lightning keeps all but the tensors here


class DamagedCheckpointError(StagelmError):
    pass


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning writes through the system's temporary folder, so a full disk can destroy the previous file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with files.atomic(Path(path)) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # closing the archive hides the failed write
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        refuse_if_damaged(path)
        return super().load_checkpoint(path, map_location, weights_only is not False)


def use_atomic_writes(trainer: Trainer) -> None:
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def save(trainer: Trainer, path: Path, keep_as: Path | None = None) -> None:
    """Save on all ranks. What `path` held is replaced, or renamed to `keep_as`, only once the new one is whole."""
    staged = path.with_name(f".{path.name}.new")
    if trainer.is_global_zero:
        for logger in trainer.loggers:  # curves on disk must reach as far as the checkpoint does
            logger.save()
    ranks.on_first(lambda: files.remove(staged))
    try:
        trainer.save_checkpoint(staged, weights_only=False)
    except StagelmError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        raise StagelmError(
            f"Could not save {path}: {error.__cause__.strerror}. The earlier checkpoints are whole; "
            "fix the cause, then run the same command to resume."
        ) from error

    def publish() -> None:
        if staged.is_dir():
            files.seal(staged)
        if keep_as and path.exists():
            files.publish(path, keep_as)
        files.publish(staged, path)

    ranks.on_first(publish)


def read(path: Path, verify: bool = False) -> dict[str, Any]:
    """Open a checkpoint with its tensors left on disk. `verify` reads them all, since PyTorch skips the checksums."""
    if not path.exists():
        raise StagelmError(f"The checkpoint {path} does not exist.")
    file = path / _SHARDED_METADATA if path.is_dir() else path
    try:
        if verify:
            _verify(path, file)
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=CAN_MAP)
        if path.is_dir():
            shards.check(path)
        checkpoint["global_step"]
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive can fail in many ways
        cause = printable(str(error).split(". ")[0], 100)
        raise DamagedCheckpointError(f"{path} is damaged, or is no checkpoint ({cause}).") from error
    return migrations.checkpoint(checkpoint, path)


def _verify(path: Path, archive: Path) -> None:
    def damaged_member() -> str | None:
        with zipfile.ZipFile(archive) as opened:
            return opened.testzip()

    if member := files.until_changed(archive, "damaged member", damaged_member):
        raise zipfile.BadZipFile(f"wrong checksum in {member}")
    if path.is_dir() and files.is_sealed(path) and not files.is_cached(path):
        raise ValueError("wrong checksum in a shard")


def refuse_if_damaged(path: Any) -> None:
    """Before Lightning reads it, which would take wrong numbers in silence."""
    if isinstance(path, str | Path) and zipfile.is_zipfile(path):
        try:
            _verify(Path(path), Path(path))
        except zipfile.BadZipFile as error:
            raise DamagedCheckpointError(f"{path} is damaged ({error}). Use another checkpoint.") from error


def upgraded(path: Any) -> Any:
    """For Lightning, which takes a module's arguments out of the file itself: an earlier release's is rewritten."""
    refuse_if_damaged(path)
    with suppress(Exception):  # Lightning says what is wrong with it
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if checkpoint[STATE]["format"] != migrations.CHECKPOINT_FORMAT:
            torch.save(migrations.checkpoint(checkpoint, path), buffer := io.BytesIO())
            return io.BytesIO(buffer.getbuffer())
    return path


def shard(module: nn.Module, mesh: DeviceMesh) -> None:
    """PyTorch 2.11 first makes each shard a parameter that wants a gradient, which one of integers cannot be."""
    with replaced(nn.Parameter.__new__, "__defaults__", (None, False)):
        fully_shard(module, mesh=mesh)


def reshard(module: nn.Module) -> None:
    """After a forward pass with no backward pass, as in validation, FSDP leaves the root's weights gathered."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def is_sharded(weight: torch.Tensor) -> bool:
    return isinstance(weight, DTensor)


def full_state(module: nn.Module) -> dict[str, Any]:
    """A module's weights, whole and on the CPU. All ranks must call it; of sharded weights only rank 0 keeps any."""
    reshard(module)
    state = module.state_dict(keep_vars=True)
    whole = {id(value): value for value in state.values()}  # tied weights are gathered, and stored, once
    whole = {key: to_whole(value.detach(), getattr(module, "_trainer", None)) for key, value in whole.items()}
    return {name: whole[id(value)] for name, value in state.items()}


def unsharded(value: torch.Tensor) -> torch.Tensor:
    return value.full_tensor() if isinstance(value, DTensor) else value


def to_whole(value: Any, trainer: Trainer | None) -> Any:
    """What was sharded goes to the trainer's disk, since its whole need not fit in rank 0's memory."""
    if not isinstance(value, DTensor):
        return value.cpu() if isinstance(value, torch.Tensor) else value
    value = value.full_tensor()
    if not ranks.is_first():
        return torch.empty(0)
    folder = Path(trainer.default_root_dir) if trainer else None
    return spilling.spilled(value, folder if folder and folder.is_dir() else None)


def shard_like(value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """This rank's share of a whole tensor that every rank has read for itself."""
    if not isinstance(weight, DTensor):
        return value
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def load_share(value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The same for a checkpoint's tensor, of whose file only that share is read, and nothing stays in memory."""
    share = shard_like(value, weight).clone()
    hardware.release_pages(value)
    return share


def names_in_base(module: nn.Module, state: Iterable[str]) -> set[str]:
    """Of the names in a module's state, those that an adapter's base holds, and that no checkpoint therefore needs."""
    if not isinstance(dict(module.named_children()).get("network"), PeftModel):
        return set()
    trained = {name for name, weight in module.named_parameters(remove_duplicate=False) if weight.requires_grad}
    return {name for name in state if name.startswith("network.")} - trained


def load_weights(trainer: Trainer, path: Path) -> dict[str, Any]:
    """Put a checkpoint's weights into the live model, and leave all else as it is. Returns the checkpoint."""
    with handover.on_every_node(trainer, path) as path:
        checkpoint = read(path, verify=trainer.is_global_zero)
        if path.is_dir():
            from torch.distributed.checkpoint.state_dict import get_model_state_dict
            from torch.distributed.checkpoint.state_dict_loader import load

            reshard(trainer.lightning_module)
            load({"state_dict": get_model_state_dict(trainer.lightning_module)}, checkpoint_id=path)
        else:
            trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
    return checkpoint


def place_loops(checkpoint: dict[str, Any], epoch: int, batch: int) -> None:
    """Rewrite Lightning's loop counters to say: `epoch` whole epochs are done, and `batch` batches of the next.

    As saved, the counters depend on the hook that happened to save, and some of those states resume wrongly: they
    skip the rest of an epoch, or ask for the data of the epoch before.
    """
    loop = checkpoint["loops"]["fit_loop"]
    begun = epoch + (batch > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": dict(epochs), "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(epochs, loop["epoch_loop.batch_progress"]["total"]["processed"]),
        "current": dict.fromkeys(epochs, batch),
        "is_last_batch": False,
    }
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": dict.fromkeys(epochs, 0),
        "current": dict.fromkeys(epochs, 0),
        "is_last_batch": False,
    }
