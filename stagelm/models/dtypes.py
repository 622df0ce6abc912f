"""The types in which frozen weights can be held, and the packing of a model's linear layers into them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, get_args

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from stagelm import hardware, ranks
from stagelm.errors import StagelmError, one_of
from stagelm.kernels import int8, projections
from stagelm.kernels.packed import Float16Linear, Int8Linear, Nf4Linear, PackedLinear, bitsandbytes

log = logging.getLogger(__name__)

FrozenType = Literal["auto", "float32", "bfloat16", "float16", "int8", "nf4"]

_PACKED: dict[str, type[PackedLinear]] = {"float16": Float16Linear, "int8": Int8Linear, "nf4": Nf4Linear}


def check(setting: str, name: str = "dtype") -> None:
    one_of(get_args(FrozenType), **{name: setting})
    if setting == "nf4":
        bitsandbytes()


@dataclass(frozen=True)
class Frozen:
    """How a model's frozen weights are held.

    Args:
        setting: A `FrozenType`. float16, int8 and nf4 are for linear layers; all else is then as with auto.
        in_bf16: Whether the model is to compute in bf16.
        rounds_inputs: With int8, run the matmuls in int8 too, if that is faster.
        has_kernels: Whether the model will run where our kernels do.
        in_float16: Whether it is to compute in float16. Autocast would then keep a copy of each wider weight.
    """

    setting: str
    in_bf16: bool
    rounds_inputs: bool = False
    has_kernels: bool = False
    in_float16: bool = False

    @classmethod
    def for_training(cls, setting: str, in_bf16: bool, device: torch.device, in_float16: bool = False) -> "Frozen":
        return cls(setting, in_bf16, True, device.type == "cpu" and hardware.fast_paths_are_on(), in_float16)

    @classmethod
    def for_decoding(cls, setting: str, device: torch.device) -> "Frozen":
        """Its speed is that of memory, so to round the inputs would lose much and gain little."""
        return cls(setting, hardware.has_native_bf16(device.type))

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights that are not packed."""
        if self.in_float16 and self.setting == "auto":
            return torch.float16
        is_bf16 = self.setting == "bfloat16" or (self.setting != "float32" and self.in_bf16)
        return torch.bfloat16 if is_bf16 else torch.float32

    @property
    def is_packed(self) -> bool:
        return self.setting in _PACKED

    @property
    def name(self) -> str:
        """For the key of whatever is computed with it and cached."""
        return f"{self.dtype} {self.setting}" if self.is_packed else str(self.dtype)

    def convert(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        """A model that is all frozen."""
        for block in blocks:
            self.pack(block)
        self.pack_head(model)
        cast(model, plain_weights(model), self.dtype)

    def merge_and_pack(self, block: nn.Module) -> None:
        """Fold in its LoRA layers, in fp32, of which no more than one layer is held at a time."""
        for parent in list(block.modules()):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, LoraLayer):
                    layer.float().merge()
                    setattr(parent, name, self.converted(layer.get_base_layer()))

    def converted(self, layer: nn.Module) -> nn.Module:
        return self._packed(layer) if self.is_packed and _is_frozen_linear(layer) else layer.to(self.dtype)

    def pack(self, block: nn.Module) -> None:
        """Replace its frozen linear layers, those under an adapter among them."""
        if not self.is_packed:
            return
        for parent, name, layer in list(_frozen_layers(block)):
            setattr(parent, name, self._packed(layer))
            if isinstance(parent, LoraLayer):
                parent.merge = _refuse_to_merge  # type: ignore[method-assign]
            hardware.release_pages(layer.weight)

    def pack_head(self, model: Any) -> None:
        """Only int8 is worth it, for its speed: a head is often the embedding too, which stays."""
        head = model.get_output_embeddings()
        if self.setting == "int8" and _is_frozen_linear(head):
            packed = self._packed(head)
            packed.is_head, packed.is_a_copy = True, head.weight is model.get_input_embeddings().weight
            model.set_output_embeddings(packed)
            hardware.release_pages(head.weight)

    def _packed(self, layer: nn.Module) -> PackedLinear:
        make: Callable[..., PackedLinear] = _PACKED[self.setting]
        packed = make(layer, self.dtype, self._input_type()) if self.setting == "int8" else make(layer, self.dtype)
        if hardware.fast_paths_are_on():
            packed.forward = partial(projections.forward, packed)  # type: ignore[method-assign]
        return packed

    def _input_type(self) -> torch.dtype | None:
        input_type = int8.input_type(self.dtype) if self.rounds_inputs and self.has_kernels else None
        if self.rounds_inputs and not input_type and ranks.is_first():
            _say_that_int8_is_not_faster()
        return input_type


@cache
def _say_that_int8_is_not_faster() -> None:
    log.warning("int8 matmuls are not faster on this device, so the dtype int8 saves memory alone")


def _refuse_to_merge(*_: Any, **__: Any) -> None:
    raise StagelmError("An adapter cannot be merged into packed weights. Use `stagelm export --format merged`.")


def _is_frozen_linear(layer: Any) -> bool:
    return type(layer) in (nn.Linear, Conv1D) and not layer.weight.requires_grad


def _frozen_layers(module: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in module.named_children():
        if _is_frozen_linear(child):
            yield module, name, child
        elif not isinstance(module, LoraLayer):
            yield from _frozen_layers(child)


def cast(model: nn.Module, weights: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Cast stored weights as loading would have: buffers, and weights that the model wants in fp32, stay."""
    wide = tuple(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    exempt = {id(weight) for name, weight in model.named_parameters() if any(part in name for part in wide)}
    for weight in weights:
        if weight.is_floating_point() and weight.dtype != dtype and id(weight) not in exempt:
            weight.data = weight.data.to(dtype)


def plain_weights(module: nn.Module) -> list[nn.Parameter]:
    packed = {id(layer.values) for layer in module.modules() if isinstance(layer, PackedLinear)}
    return [weight for weight in module.parameters() if id(weight) not in packed]


def count_parameters(module: nn.Module) -> int:
    """As if nothing were packed."""
    packed = [layer for layer in module.modules() if isinstance(layer, PackedLinear) and not layer.is_a_copy]
    plain = sum(weight.numel() for weight in plain_weights(module))
    return plain + sum(layer.in_features * layer.out_features for layer in packed)
