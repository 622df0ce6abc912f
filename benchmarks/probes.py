"""Callbacks that measure a real `stagelm fit` from inside."""

import json
import statistics
import time
import timeit
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.harness import report
from stagelm.kernels import gemm
from stagelm.lightning_modules import BaseModule
from stagelm.simd.recording import Pass, Trace


class _Timed(Callback):
    """Reports when each step ended, and how long its large matmuls would take at this machine's best rate."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._operations = [Counter[torch.dtype]()]  # of each step

    def on_fit_start(self, *_: Any) -> None:
        launch, trace, prepare, replay = gemm._gemm, Trace.__init__, Pass.__init__, Pass.__call__

        def counting(tasks: int, out: torch.Tensor, a: torch.Tensor, *rest: Any) -> None:
            self._operations[-1][a.dtype] += 2 * a.numel() * out.shape[1]
            launch(tasks, out, a, *rest)

        def tracing(traced: Any, *arguments: Any) -> None:
            self._operations.append(Counter())
            try:
                trace(traced, *arguments)
            finally:
                traced.operations = self._operations.pop()

        def preparing(prepared: Any, traced: Any, *rest: Any) -> None:
            prepare(prepared, traced, *rest)
            prepared.operations = traced.operations

        def replaying(prepared: Any, *arguments: Any) -> Any:
            self._operations[-1].update(prepared.operations)
            return replay(prepared, *arguments)

        gemm._gemm, Trace.__init__, Pass.__init__, Pass.__call__ = counting, tracing, preparing, replaying
        self._began = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self._times.append(time.perf_counter())
        self._operations.append(Counter())

    def _report(self, **more: Any) -> None:
        steps = self._operations[:-1]
        peaks = {dtype: _matmul_peak(dtype) for dtype in set().union(*steps)}
        ideal = [sum(count / peaks[dtype] for dtype, count in step.items()) for step in steps]
        report(times=self._times, seconds=self._times[-1] - self._began, matmul_seconds=ideal, **more)


class Training(_Timed):
    """Its seconds run from when the model is loaded to the end of the last step."""

    def on_train_end(self, *_: Any) -> None:
        self._report()


class Steps(_Timed):
    """Keeps the batches and the model's config for the baseline to use."""

    def __init__(self, keep_in: str) -> None:
        super().__init__()
        self._folder = Path(keep_in)
        self._losses: list[float] = []
        self._batches: list[Any] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, _: int
    ) -> None:
        super().on_train_batch_end()
        self._losses.append(float(outputs["loss"]))
        self._batches.append(batch)

    def on_train_end(self, trainer: Trainer, pl_module: BaseModule) -> None:
        rows = [[(e.tokens.tolist(), e.loss_mask.tolist()) for e in batch.examples] for batch in self._batches]
        (self._folder / "batches.json").write_text(json.dumps(rows))
        pl_module.network.config.save_pretrained(self._folder)
        self._report(losses=self._losses)


class Clock(_Timed):
    """For a module that learns from rollouts."""

    def __init__(self) -> None:
        super().__init__()
        self._rewards: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        super().on_train_batch_end()
        self._rewards.append(float(trainer.callback_metrics["train/reward"]))

    def on_train_end(self, *_: Any) -> None:
        self._report(reward=statistics.mean(self._rewards))


def _matmul_peak(dtype: torch.dtype) -> float:
    """The best rate of a large matmul, in operations a second."""
    a, out = torch.ones(1536, 1536, dtype=dtype), torch.empty(1536, 1536)
    b = a.to(torch.int8) if dtype == torch.uint8 else a
    return 2 * 1536**3 / min(timeit.repeat(lambda: gemm.gemm(out, a, b), number=1, repeat=20))


class Ready(Callback):
    """The seconds from the end of the imports to the first step."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        report(seconds=time.perf_counter() - self._began)
