"""Put a kernel in place of a module's `forward`, once it has shown that it computes the same."""

import logging
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stagelm import ranks
from stagelm.errors import counted, printable
from stagelm.hardware import fast_paths_are_on

log = logging.getLogger(__name__)

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Kernel:
    name: str
    fits: Callable[[Any], bool]  # whether it is meant for a module
    forward: Callable[..., Tensor]  # takes the module first
    # Gives an input, the module's output for it, and the kernel's. None for a module of PyTorch's own.
    probe: Callable[[Any], tuple[Tensor, Tensor, Tensor]] | None


def replace_forward(model: nn.Module, kernel: Kernel) -> None:
    """Of modules that are built alike, one is probed for all."""
    if not fast_paths_are_on():
        return
    alike: dict[tuple[Any, ...], list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if kernel.fits(module) and "forward" not in vars(module):  # or somebody has replaced it already
            alike[_structure(module)].append(module)
    refused, cause = 0, None
    for modules in alike.values():
        fault = _fault(modules[0], kernel)
        if fault:
            refused, cause = refused + len(modules), fault
            continue
        for module in modules:
            module.forward = partial(kernel.forward, module)
    if refused and ranks.is_first():
        log.warning(f"The fast {kernel.name} is not used for {counted(refused, 'layer')}: {cause}")


def _structure(module: nn.Module) -> tuple[Any, ...]:
    """Whatever could make one layer compute otherwise than the next."""
    parts = [
        (type(part), vars(part).get("forward"), *part._forward_hooks, *part._forward_pre_hooks)
        for part in module.modules()
    ]
    return *parts, *(weight.shape for weight in module.parameters())


def _fault(module: nn.Module, kernel: Kernel) -> str | None:
    """On a copy in fp32 whose small weights are all disturbed, so that no norm is 1 and no adapter 0."""
    if kernel.probe is None:
        return None
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            copy = deepcopy(module).to("cpu", torch.float32).eval().requires_grad_(False)
            for weight in copy.parameters():
                if weight.ndim == 1 or not weight.any():
                    weight.add_(0.1 * torch.randn_like(weight))
            with torch.autocast("cpu", enabled=False):
                x, expected, actual = kernel.probe(copy)
            direction = torch.randn_like(expected)
            gradients = [torch.autograd.grad(output, x, direction)[0] for output in (expected, actual)]
        except Exception as error:  # another version of a library can fail it in any way
            return f"it fails with {printable(repr(error), 100)}"
    for what, (wanted, got) in {"output": (expected, actual), "gradient": gradients}.items():
        if not (got - wanted).norm() <= _TOLERANCE * wanted.norm():
            return f"its {what} differs from that of {type(module).__name__}"
    return None
