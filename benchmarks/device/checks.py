"""Whether the device's path computes what plain Transformers does on a CPU, and without waiting."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from benchmarks.device import stand_in
from benchmarks.device.fits import fit
from stagelm.callbacks import LastCheckpoint

STEPS = 4
SAMPLING = ("GRPO", "Distiller")  # each token that they sample is waited for

Make = Callable[[], tuple[Any, Any]]


@contextmanager
def counting_waits(device: torch.device) -> Iterator[list[Any]]:
    """Yields a list that grows whenever the host waits for the device."""
    with ExitStack() as stack:
        if device == stand_in.DEVICE:
            yield stack.enter_context(stand_in.standing_in()).waits
            return
        noted = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("ignore")
        if device.type == "cuda":
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield noted


class _Watch(Callback):
    """Step 2, when no adapter is 0 any more, and the validation after it; and the waits of step 3, an unlogged one."""

    def __init__(self, waits: list[Any]) -> None:
        self._noted, self.waits = waits, list[Any]()

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        if trainer.global_step == 1:
            self.gradients = torch.cat(
                [weight.grad.flatten() for weight in module.parameters() if weight.grad is not None]
            ).cpu()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        if trainer.global_step == 2:
            self.loss = outputs["loss"].cpu()
        if trainer.global_step == 3:
            self.waits = list(self._noted)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step == 2:
            self.validated = trainer.callback_metrics[module.monitor[0]].cpu()

    def on_train_batch_start(self, *_: Any) -> None:
        self._noted.clear()


def _gap(actual: Tensor, expected: Tensor, least: float = 0.0) -> float:
    return float((actual - expected).norm() / max(expected.norm(), least))


@dataclass(frozen=True)
class Compared:
    loss: float  # the relative gap
    gradients: float
    validation: float
    waits: list[Any]


def against_the_plain_path(make: Make, device: torch.device, precisions: list[str]) -> list[Compared]:
    """That is padded rows through Transformers and PEFT as they are, in fp32 on the CPU."""
    plain, compared = _Watch([]), []
    with mock.patch.dict(os.environ, STAGELM_FAST_PATHS="0"):
        fit(make, torch.device("cpu"), plain, max_steps=2, val_check_interval=2)
    for precision in precisions:
        with counting_waits(device) as waits:
            watch = _Watch(waits)
            fit(make, device, watch, precision=precision, val_check_interval=2)
        # The loss of a policy is near 0.
        gaps = _gap(watch.loss, plain.loss, 0.1), _gap(watch.gradients, plain.gradients)
        compared.append(Compared(*gaps, _gap(watch.validated, plain.validated, 0.1), watch.waits))
    return compared


def resuming_gap(make: Make, device: torch.device, folder: Path, precision: str) -> float:
    """Between the trained weights of a run that was stopped halfway, and those of one that was not."""

    def weights(**options: Any) -> Tensor:
        saving = {"enable_checkpointing": True, "default_root_dir": folder, "precision": precision}
        module = fit(make, device, LastCheckpoint(), **saving, **options).lightning_module
        return torch.cat([weight.detach().flatten().cpu() for weight in module.parameters() if weight.requires_grad])

    with counting_waits(device):
        unbroken, _ = weights(), weights(max_steps=STEPS // 2)
        return _gap(weights(resumed=folder / "checkpoints/last.ckpt"), unbroken)


def kernel_shapes(make: Make) -> tuple[int, int]:
    """On the GPU's path: the distinct shapes of attention, and the most that any linear layer sees."""

    class Forget(Callback):
        def on_train_start(self, *_: Any) -> None:
            mode.shapes.clear()

    with stand_in.standing_in() as mode, mock.patch("stagelm.attention.methods._flex_works", return_value=True):
        fit(make, stand_in.DEVICE, Forget(), limit_val_batches=0)
    return len(mode.shapes.pop("attention")), max(map(len, mode.shapes.values()))
