"""PyTorch unpickles parts of a sharded checkpoint without any check. So those parts are first read with one."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

_OF_PYTORCH = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_a_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        is_a_path = module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath")
        if not (is_a_dtype or is_a_path or name in _OF_PYTORCH.get(module, "").split()):
            raise pickle.UnpicklingError(f"its metadata would run {module}.{name}")
        return super().find_class(module, name)


def check(folder: Path) -> None:
    """Raises if the checkpoint holds anything but tensors and primitives."""
    for path in {folder / ".metadata", *folder.glob("*.metadata")}:
        metadata = _MetadataOnly(io.BytesIO(path.read_bytes())).load()
        for index, place in metadata.storage_data.items():
            if place.transform_descriptors:
                raise pickle.UnpicklingError("its shards are compressed or encoded")
            if type(metadata.state_dict_metadata[index.fqn]) is not TensorStorageMetadata:
                with (folder / place.relative_path).open("rb") as shard:
                    shard.seek(place.offset)
                    torch.load(io.BytesIO(shard.read(place.length)), map_location="cpu", weights_only=True)
