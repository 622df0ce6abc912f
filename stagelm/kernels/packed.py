"""Frozen linear layers whose weights are held in fewer bits than the model computes in."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from stagelm.errors import StagelmError
from stagelm.hardware import compute_dtype, placed
from stagelm.kernels import int8
from stagelm.patching import replaced
from stagelm.simd.vectors import ACTIVATION_TYPES, HADAMARD_BLOCK


class PackedLinear(nn.Module):
    """It unpacks its weights for each matmul, and keeps no copy for the backward pass.

    Args:
        layer: An `nn.Linear`, or a `Conv1D` of Transformers.
        dtype: That in which the model's other weights are.
    """

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._is_transposed, self._dtype = isinstance(layer, Conv1D), dtype
        weight = (layer.weight.T if self._is_transposed else layer.weight).detach().contiguous()
        self.out_features, self.in_features = weight.shape
        values, scales = self.pack(weight)
        self.values = nn.Parameter(values, requires_grad=False)  # so that FSDP shards them
        self.scales = nn.Buffer(scales, persistent=False)
        self.bias = layer.bias
        self.is_head = False
        self.is_a_copy = False  # of weights that the model still holds, as a tied head is

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def unpack(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """[out features, in features]."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """For code that reads it, as PEFT's DoRA does."""
        return self.weight_of(self.values)

    def weight_of(self, values: Tensor) -> Tensor:
        """As the layer that it replaces held it."""
        weight = self.unpack(values, self._dtype)
        return weight.T if self._is_transposed else weight

    def unpacked_like(self) -> Tensor:
        """Of the shape and type of `weight`, with no data."""
        weight = torch.empty(self.out_features, self.in_features, dtype=self._dtype, device="meta")
        return weight.T if self._is_transposed else weight

    def forward(self, x: Tensor) -> Tensor:
        dtype = compute_dtype(x.device.type, self._dtype)
        output = _Unpacking.apply(x.to(dtype), self)
        return output if self.bias is None else output + self.bias.to(dtype)


class _Unpacking(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer, ctx.values = layer, layer.values
        return functional.linear(x, layer.unpack(layer.values, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.layer.unpack(ctx.values, gradient.dtype), None


class Float16Linear(PackedLinear):
    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        values = weight.to(torch.float16, copy=True)
        if not values.isfinite().all():
            raise StagelmError("The model has weights too large for float16. Set dtype to bfloat16.")
        return values, weight.new_empty(0)

    def unpack(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.to(dtype)


class Nf4Linear(PackedLinear):
    """QLoRA's 4-bit normal floats (Dettmers et al., 2023), with a scale for each 64 weights."""

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        values, state = bitsandbytes().quantize_4bit(weight.float(), blocksize=64, quant_type="nf4")
        return values, state.absmax

    def unpack(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        library, shape = bitsandbytes(), torch.Size((self.out_features, self.in_features))
        state = library.QuantState(self.scales.float(), shape, blocksize=64, quant_type="nf4", dtype=dtype)
        return library.dequantize_4bit(values, state).view(shape)


def bitsandbytes() -> ModuleType:
    import_bitsandbytes()
    try:
        return import_module("bitsandbytes.functional")
    except ImportError as error:
        raise StagelmError("The dtype nf4 needs another package: pip install bitsandbytes") from error


def import_bitsandbytes() -> None:
    """If it is installed; and before PEFT does. Left alone, its import downloads code from the hub, and runs it."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hub_kernels = import_module("kernels") if find_spec("kernels") else SimpleNamespace(get_kernel=None)
    with replaced(hub_kernels, "get_kernel", None):  # its failure to call that is caught, and leaves it with PyTorch's
        import_module("bitsandbytes")


class Int8Linear(PackedLinear):
    """Rotated, with a scale for each row. With an `input_type`, inputs are rounded too, for a matmul in int8."""

    def __init__(self, layer: Any, dtype: torch.dtype, input_type: torch.dtype | None = None) -> None:
        self.input_type = input_type
        super().__init__(layer, dtype)

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        source = weight.cpu() if weight.dtype in ACTIVATION_TYPES else weight.cpu().float()
        values, scales = int8.rounded(source, rotates=True, levels=int8.weight_levels(self.input_type))
        return values.to(weight.device), scales.to(weight.device)

    def unpack(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if values.is_cpu and dtype in ACTIVATION_TYPES:
            out = torch.empty_like(values, dtype=dtype)
            return int8.restore(values, self.scales, out, rotates=True, factors=None, adds=False)
        return _rotated(values * self.scales[:, None].float()).to(dtype)


def _rotated(x: Tensor) -> Tensor:
    """As `simd.hadamard` does it, on any device."""
    whole, rest = x.tensor_split([x.shape[1] - x.shape[1] % HADAMARD_BLOCK], dim=1)
    with torch.autocast(x.device.type, enabled=False):
        return torch.cat([(whole.reshape(-1, HADAMARD_BLOCK) @ _hadamard(x.device)).view_as(whole), rest], dim=1)


@cache
def _hadamard(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix, pair = torch.full((1, 1), HADAMARD_BLOCK**-0.5), torch.tensor([[1, 1], [1, -1]])
        while len(matrix) < HADAMARD_BLOCK:
            matrix = torch.kron(pair, matrix)
        return placed(matrix.float(), device)
