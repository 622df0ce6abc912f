"""Faster ways to run a stock model on a CPU, where PyTorch fuses nothing and each pass over memory counts.

They replace the `forward` of existing modules, and only for inputs on a CPU. Weights, names and results stay as they
are. Forward hooks on a replaced block's inner modules do not fire.
"""

from torch import nn

from stagelm.kernels import block, projections
from stagelm.kernels.replacing import replace_forward


def speed_up(model: nn.Module) -> None:
    replace_forward(model, block.KERNEL)
    replace_forward(model, projections.LORA_KERNEL)
    speed_up_linear_layers(model)


def speed_up_linear_layers(model: nn.Module) -> None:
    """All that a model needs which is given no prefix trees."""
    replace_forward(model, projections.LINEAR_KERNEL)
