"""Faster ways to train a stock model on a CPU, where PyTorch fuses nothing and each pass over memory counts.

They replace the `forward` of existing modules, and only for batches on a CPU. Weights, names and results stay as they
are. Forward hooks on a replaced block's inner modules do not fire.
"""

from functools import partial

from torch import nn

from stagelm.kernels import block, projections


def speed_up(model: nn.Module) -> None:
    for module in model.modules():
        if block.fits(module):
            module.forward = partial(block.forward, module)
        elif projections.is_plain_lora(module):
            module.forward = partial(projections.lora_forward, module)
