import logging
from copy import deepcopy
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import checkpoints
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.contracts import plan_of
from stagelm.errors import StagelmError

log = logging.getLogger(__name__)

_NO_LIMIT = (None, -1, 1000)  # Lightning puts in 1000 where `max_epochs` was left out


class StageSwitch(Callback):
    """Run all of the datamodule's stages in one `fit`, each with its own data, rate and fresh optimizer state.

    The plan sets the number of epochs. A smaller `max_epochs` or `max_steps` stops early and changes nothing else.
    """

    def __init__(self) -> None:
        self._fresh_states: list[dict[Any, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if (plan := plan_of(trainer)) is None:
            raise StagelmError("StageSwitch needs a datamodule with stages, such as SupervisedData.")
        if any(stage.start_from_best for stage in plan.stages) and not BestCheckpoint.of(trainer):
            raise StagelmError("A stage is to start from the best weights, which needs the callback BestCheckpoint.")
        limit = trainer.max_epochs
        trainer.fit_loop.max_epochs = plan.epochs if limit is None or limit in _NO_LIMIT else min(limit, plan.epochs)
        trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # No checkpoint has been loaded into them yet. Most start empty, but Adagrad, for one, does not.
        self._fresh_states = [_copy(optimizer.state) for optimizer in trainer.optimizers]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        plan = plan_of(trainer)
        assert plan
        stage = plan.stage_at(trainer.current_epoch)
        if trainer.current_epoch != stage.first_epoch:
            return
        for optimizer, fresh in zip(trainer.optimizers, self._fresh_states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(_copy(fresh))
            for group in optimizer.param_groups:
                group["lr"] = stage.lr
        if stage.start_from_best and (keeper := BestCheckpoint.of(trainer)):
            if best := keeper.best(stage.number - 1):
                checkpoints.load_weights(trainer, best.path)
            elif trainer.is_global_zero:
                log.warning(
                    f"Stage {stage.number - 1} has no best checkpoint; stage {stage.number} goes on from its last"
                )


def _copy(state: dict[Any, Any]) -> dict[Any, Any]:
    return {weight: deepcopy(entry) for weight, entry in state.items()}
