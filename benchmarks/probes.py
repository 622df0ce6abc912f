"""Callbacks that measure a real `stagelm fit` from inside."""

import json
import statistics
import time
import timeit
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.harness import report
from stagelm import ranks
from stagelm.kernels.matmul import matmul
from stagelm.kernels.packed import PackedLinear
from stagelm.lightning_modules import BaseModule


class Steps(Callback):
    """Time the steps, and keep their batches and the model's config for the baseline to use."""

    def __init__(self, keep_in: str) -> None:
        self._folder = Path(keep_in)
        self._times: list[float] = []
        self._losses: list[float] = []
        self._batches: list[Any] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, _: int
    ) -> None:
        self._times.append(time.perf_counter())
        self._losses.append(float(outputs["loss"]))
        self._batches.append(batch)

    def on_train_end(self, trainer: Trainer, pl_module: BaseModule) -> None:
        rows = [[(e.tokens.tolist(), e.loss_mask.tolist()) for e in batch.examples] for batch in self._batches]
        (self._folder / "batches.json").write_text(json.dumps(rows))
        pl_module.network.config.save_pretrained(self._folder)
        # Linear layers only. A frozen matrix takes part in two matmuls a step, and a trained one in three.
        head = pl_module.network.get_output_embeddings()
        layers = [module for module in pl_module.modules() if isinstance(module, torch.nn.Linear | PackedLinear)]
        work = {layer: layer.in_features * layer.out_features * (6 if _is_trained(layer) else 4) for layer in layers}
        timed = self._batches[max(len(self._batches) // 4, 1) :]
        for_labels = work.pop(head)
        flops = statistics.mean(batch.size * sum(work.values()) + batch.label_count * for_labels for batch in timed)
        peak = _matmul_peak(torch.bfloat16 if "bf16" in trainer.precision else torch.float32)
        report(times=self._times, losses=self._losses, matmul_seconds=flops / peak)


class Clock(Callback):
    """Time the steps of a module that learns from rollouts."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._rewards: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._times.append(time.perf_counter())
        self._rewards.append(float(trainer.callback_metrics["train/reward"]))

    def on_train_end(self, *_: Any) -> None:
        report(times=self._times, reward=statistics.mean(self._rewards))


def _is_trained(layer: torch.nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters())


def _matmul_peak(dtype: torch.dtype) -> float:
    """The best rate of a large matmul, in operations a second."""
    a, b = torch.randn(2, 2048, 2048, dtype=dtype)
    return 2 * 2048**3 / min(timeit.repeat(lambda: matmul(a, b), number=1, repeat=12))


class HeldBytes(Callback):
    """The bytes of parameters and optimizer state that each rank holds after a step."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        def held(tensors: Any) -> int:
            return sum((t.to_local() if hasattr(t, "to_local") else t).untyped_storage().nbytes() for t in tensors)

        state = [tensor for entry in trainer.optimizers[0].state.values() for tensor in entry.values()]
        shares = ranks.gather([held(pl_module.parameters()), held(state)])
        if trainer.is_global_zero:
            report(shares=shares, parameters=sum(weight.numel() for weight in pl_module.parameters()))


class Ready(Callback):
    """The seconds from the end of the imports to the first step."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        report(seconds=time.perf_counter() - self._began)


class Training(Callback):
    """The seconds from when the model is loaded to the end of the last step."""

    def on_fit_start(self, *_: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        report(seconds=time.perf_counter() - self._began)
