"""FSDP2 as a Lightning strategy, on CPUs and GPUs. Lightning's own "fsdp" is FSDP1, and refuses a CPU."""

from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from stagelm import hardware
from stagelm.callbacks import FullOptimizerState
from stagelm.errors import StagelmError
from stagelm.training import checkpoints, trainers
from stagelm.training.recasting import recasting_weights

__all__ = ["FSDP2Strategy"]


class FSDP2Strategy(ModelParallelStrategy):
    """Shard parameters, gradients and optimizer state over all ranks.

    Our modules shard themselves. Any other must call `fully_shard` in its `configure_model`, on
    `self.device_mesh["data_parallel"]`.

    Args:
        sharded_checkpoints: Save folders in which each rank writes its own share, for a model too big to gather.
            They resume only with this setting. Otherwise a checkpoint is one file that resumes under any strategy.
        process_group_backend: Left out: nccl on GPUs, gloo on CPUs.
        timeout: For collective operations.
    """

    def __init__(
        self,
        sharded_checkpoints: bool = False,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__("auto", 1, sharded_checkpoints, process_group_backend, timeout)
        self._sharded = sharded_checkpoints

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()
        hardware.return_freed_memory()
        trainer = self._module.trainer
        if not trainers.callbacks_of(trainer, FullOptimizerState):
            trainers.all_callbacks(trainer).insert(0, FullOptimizerState())
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # FSDP writes into its buffers
        checkpoints.use_atomic_writes(trainer)

    def setup(self, trainer: Trainer) -> None:
        if not any(isinstance(module, FSDPModule) for module in self._module.modules()):
            raise StagelmError("FSDP2Strategy needs a module that calls fully_shard in its configure_model.")
        checkpoints.reshard(self._module)
        super().setup(trainer)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with recasting_weights() if trainers.fast_dtype(self._module.trainer) else nullcontext():
            return super().training_step(*args, **kwargs)

    # With whole checkpoints the strategy behaves like any other, and `FullOptimizerState` does the rest.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return self._sharded

    @property
    def lightning_restore_optimizer(self) -> bool:
        return not self._sharded

    def lightning_module_state_dict(self) -> dict[str, Any]:
        checkpoints.reshard(self._module)
        return super().lightning_module_state_dict() if self._sharded else checkpoints.full_state(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return super().optimizer_state(optimizer) if self._sharded else optimizer.state_dict()

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        if Path(checkpoint_path).is_dir() != self._sharded:
            raise StagelmError(f"To resume from {checkpoint_path}, sharded_checkpoints must be {not self._sharded}.")
        if self._sharded:
            if weights_only is not False:
                checkpoints.read(Path(checkpoint_path))
            return super().load_checkpoint(checkpoint_path, weights_only is not False)
        if isinstance(self.checkpoint_io, checkpoints.AtomicCheckpointIO) and Path(checkpoint_path).is_file():
            checkpoints.refuse_if_damaged(checkpoint_path)
            options: dict[str, Any] = {"weights_only": weights_only is not False, "mmap": checkpoints.CAN_MAP}
            return torch.load(checkpoint_path, map_location="cpu", **options)
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._sharded:  # `load_checkpoint` has loaded them in place
            return
        checkpoints.reshard(self._module)
        live = self._module.state_dict()
        state = {k: checkpoints.load_share(v, live.get(k, v)) for k, v in checkpoint["state_dict"].items()}
        self._module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        Strategy.load_optimizer_state_dict(self, checkpoint)
