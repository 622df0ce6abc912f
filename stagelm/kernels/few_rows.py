"""Linear layers on two to four rows, as when a draft's guesses are checked.

On AMD's processors MKL takes over twice as long for those as for one row, unless the factors change places.
"""

import torch
from torch import Tensor, nn

from stagelm.kernels.replacing import Kernel, replace_forward


def is_needed() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def speed_up(model: nn.Module) -> None:
    replace_forward(model, Kernel("linear layer", _fits, _forward, _probe))


def _fits(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _probe(layer: nn.Linear) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(3, layer.in_features, requires_grad=True)
    return x, layer(x), _forward(layer, x)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if not 2 <= x.shape[:-1].numel() <= 4:
        return nn.Linear.forward(layer, x)
    output = (layer.weight @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return output if layer.bias is None else output + layer.bias
