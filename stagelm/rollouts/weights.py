"""Write the live weights as a Transformers folder for a server to load, gathering a bounded amount at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from stagelm import files, ranks
from stagelm.errors import StagelmError
from stagelm.kernels.packed import PackedLinear

BUCKET_BYTES = 512 << 20

_ADAPTER_WEIGHTS = re.compile(r"\.lora_|\.trainable_tokens_")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")


@dataclass(frozen=True)
class WeightInfo:
    name: str  # as in the model without its adapter
    source: str  # its name in the live model
    dtype: torch.dtype
    size: int  # in bytes


def manifest(model: Any, bucket_bytes: int) -> list[list[WeightInfo]]:
    """Every weight, tied ones once, in buckets. One that is too large for a bucket gets a bucket to itself."""
    buckets: list[list[WeightInfo]] = []
    seen, used = set(), 0
    for source, weight in model.state_dict(keep_vars=True).items():
        packed = _packed_layer(model, source)
        if id(weight) in seen or _ADAPTER_WEIGHTS.search(source) or (packed and packed.is_a_copy):
            continue
        seen.add(id(weight))
        name = source
        if packed:
            weight, name = packed.unpacked_like(), source.removesuffix("values") + "weight"
        size = weight.numel() * weight.element_size()
        if not buckets or used + size > bucket_bytes:
            buckets.append([])
            used = 0
        used += size
        buckets[-1].append(WeightInfo(_WRAPPERS.sub("", name), source, weight.dtype, size))
    return buckets


def _packed_layer(model: Any, source: str) -> PackedLinear | None:
    layer = model.get_submodule(source.rpartition(".")[0])
    return layer if isinstance(layer, PackedLinear) and source.endswith(".values") else None


def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Each one whole, on every rank. All ranks must call it, with their weights resharded."""
    state = model.state_dict()
    return ((info.name, _merged(model, state, info)) for bucket in manifest(model, BUCKET_BYTES) for info in bucket)


@torch.no_grad()
def write_weights(model: Any, folder: Path, bucket_bytes: int) -> None:
    """All ranks must call it, with their weights resharded. They write buckets in turn, with any adapter merged."""
    buckets, state, places = manifest(model, bucket_bytes), model.state_dict(), dict[str, str]()
    ranks.on_first(lambda: _begin(model, folder))
    for number, bucket in enumerate(buckets, 1):
        tensors = {}
        for info in bucket:
            weight = _merged(model, state, info)
            if (number - 1) % ranks.count() == ranks.rank():
                tensors[info.name] = weight.to("cpu", info.dtype)
        if tensors:
            name = f"model-{number:05}-of-{len(buckets):05}.safetensors"
            tensors = {key: value.contiguous() for key, value in revert_weight_conversion(model, tensors).items()}
            try:
                save_file(tensors, folder / name, {"format": "pt"})
            except SafetensorError as error:
                raise StagelmError(f"Could not write {folder / name}: {error}") from error
            places |= dict.fromkeys(tensors, name)
    index = {
        "metadata": {"total_size": sum(info.size for bucket in buckets for info in bucket)},
        "weight_map": {key: name for share in ranks.gather(places) for key, name in share.items()},
    }
    ranks.on_first(lambda: files.write_json(folder / "model.safetensors.index.json", index))


def _begin(model: Any, folder: Path) -> None:
    files.remove(folder)
    model.config.save_pretrained(folder)


def _merged(model: Any, state: dict[str, Tensor], info: WeightInfo) -> Tensor:
    weight, packed = _whole(state[info.source]), _packed_layer(model, info.source)
    weight = packed.weight_of(weight) if packed else weight
    if info.source.endswith((".base_layer.weight", ".base_layer.values")):
        return _folded(model.get_submodule(info.source.rsplit(".", 2)[0]), weight)
    return weight


def _whole(weight: Tensor) -> Tensor:
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def _folded(layer: Any, weight: Tensor) -> Tensor:
    if isinstance(layer, TrainableTokensLayer):
        rows = torch.tensor(layer.token_indices["default"], device=weight.device)
        return weight.index_copy(0, rows, _whole(layer.trainable_tokens_delta["default"]).to(weight.dtype))
    is_lora = isinstance(layer, LoraLayer) and "default" in layer.lora_A
    if not is_lora or (layer.lora_variant and not layer.use_dora["default"]):
        raise StagelmError(f"Only LoRA and DoRA can be merged for a sampler, not the base's {type(layer).__name__}.")
    lora: Any = layer
    change = _whole(lora.lora_B["default"].weight) @ _whole(lora.lora_A["default"].weight) * lora.scaling["default"]
    merged = (weight.T if lora.fan_in_fan_out else weight).float() + change
    if lora.use_dora["default"]:
        merged = merged * (_whole(lora.lora_magnitude_vector["default"].weight) / merged.norm(dim=1))[:, None]
    return merged.T if lora.fan_in_fan_out else merged
