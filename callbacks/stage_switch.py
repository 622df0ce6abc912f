import logging
from copy import deepcopy
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.errors import StagelmError
from stagelm.training import checkpoints
from stagelm.training.trainers import LIGHTNINGS_MAX_EPOCHS, limit_epochs, peak_lr, plan_of, set_lr

log = logging.getLogger(__name__)


class StageSwitch(Callback):
    """Run all of the datamodule's stages in one `fit`, each with its own data, learning rate and fresh optimizer state.

    The plan sets the number of epochs. A smaller `max_epochs` or `max_steps` stops early and changes nothing else.
    """

    def __init__(self) -> None:
        self._fresh_states: list[dict[Any, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        plan = plan_of(trainer)
        if plan is None:
            raise StagelmError("StageSwitch needs a datamodule with stages, such as SupervisedData.")
        if any(stage.start_from_best for stage in plan.stages) and not BestCheckpoint.of(trainer):
            raise StagelmError("A stage is to start from the best weights, which needs the callback BestCheckpoint.")
        limit = trainer.max_epochs
        is_open = limit is None or limit in (-1, LIGHTNINGS_MAX_EPOCHS)
        limit_epochs(trainer, plan.epochs if is_open else min(limit or 0, plan.epochs))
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
        lr = peak_lr(trainer, stage)
        for optimizer, fresh in zip(trainer.optimizers, self._fresh_states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(_copy(fresh))
            set_lr(optimizer, lr)
        keeper = BestCheckpoint.of(trainer)
        if stage.start_from_best and keeper:
            best = keeper.best(stage.number - 1)
            if best:
                checkpoints.load_weights(trainer, best.path)
            elif trainer.is_global_zero:
                log.warning(
                    f"Stage {stage.number - 1} has no best checkpoint; stage {stage.number} goes on from its last"
                )


def _copy(state: dict[Any, Any]) -> dict[Any, Any]:
    return {weight: deepcopy(entry) for weight, entry in state.items()}
