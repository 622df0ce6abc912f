import logging
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from stagelm import ranks
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.errors import StagelmError, counted
from stagelm.plan import PlannedStage
from stagelm.training import checkpoints, trainers
from stagelm.training.interfaces import VALID_LOSS
from stagelm.training.trainers import LIGHTNINGS_MAX_EPOCHS, limit_epochs, peak_lr, plan_of, set_lr

log = logging.getLogger(__name__)


@dataclass
class _Waiting:
    """For a stage's metric to improve."""

    stage: int
    best: float  # the lower the better
    step: int  # of the latest validation
    validations: int = 0  # since the best


class StageSwitch(Callback):
    """Run all of the datamodule's stages in one `fit`, each with its own data, learning rate and fresh optimizer state.

    The plan sets the number of epochs. A smaller `max_epochs` or `max_steps` stops early and changes nothing else.
    A stage's `patience` goes by the metric that `BestCheckpoint` monitors, or else by `valid/loss`.
    """

    def __init__(self) -> None:
        self._fresh_states: list[dict[Any, Any]] = []
        self._waiting: _Waiting | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        plan = plan_of(trainer)
        if plan is None:
            raise StagelmError("StageSwitch needs a datamodule with stages, such as SupervisedData.")
        if any(stage.start_from_best for stage in plan.stages) and not BestCheckpoint.of(trainer):
            raise StagelmError("A stage is to start from the best weights, which needs the callback BestCheckpoint.")
        if trainers.callbacks_of(trainer, EarlyStopping) and len(plan.stages) > 1 and trainer.is_global_zero:
            log.warning("EarlyStopping abandons all later stages. To go on with the next, give a stage a patience")
        self._waiting = None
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
            elif trainer.is_global_zero and not keeper.kept(stage.number - 1):
                log.warning(
                    f"Stage {stage.number - 1} has no best checkpoint; stage {stage.number} goes on from its last"
                )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stage, keeper = _stage(trainer), BestCheckpoint.of(trainer)
        if not (stage and stage.patience and trainers.is_fitting(trainer)) or trainer.should_stop:
            return
        monitor, mode = (keeper.monitor, keeper.mode) if keeper else (VALID_LOSS, "min")
        if monitor not in trainer.callback_metrics:
            raise StagelmError(f"A stage's patience goes by {monitor}, but the module does not log that.")
        score = ranks.gather(float(trainer.callback_metrics[monitor]))[0] * (1 if mode == "min" else -1)
        waiting = self._waiting
        if waiting is None or waiting.stage != stage.number or score < waiting.best:
            self._waiting = _Waiting(stage.number, score, trainer.global_step)
        elif trainer.global_step > waiting.step:
            waiting.validations, waiting.step = waiting.validations + 1, trainer.global_step
        self._end_epoch_if_due(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._end_epoch_if_due(trainer)  # the validation may have fallen between two accumulated batches

    def _is_out_of_patience(self, trainer: Trainer) -> bool:
        stage, waiting = _stage(trainer), self._waiting
        if not (stage and stage.patience and waiting):
            return False
        return (waiting.stage, waiting.validations) >= (stage.number, stage.patience)

    def _end_epoch_if_due(self, trainer: Trainer) -> None:
        is_step_whole = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if is_step_whole and self._is_out_of_patience(trainer):
            trainers.end_epoch(trainer)
            module = trainers.module_of(trainer)
            if module:  # so that a checkpoint from here on resumes at the epoch's end
                module.history.batch = int(trainer.num_training_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stage = _stage(trainer)
        is_whole = trainer.is_last_batch or trainer.fit_loop.batch_idx + 1 >= trainer.num_training_batches
        if stage and is_whole and self._is_out_of_patience(trainer):
            if trainer.is_global_zero:
                waited = counted(stage.patience or 0, "validation")
                log.info(
                    f"Stage {stage.number} ends at step {trainer.global_step:,}, after {waited} without improvement"
                )
            trainers.skip_epochs(trainer, stage.end_epoch - 1 - trainer.current_epoch)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._waiting) if self._waiting else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._waiting = _Waiting(**state_dict)


def _stage(trainer: Trainer) -> PlannedStage | None:
    plan = plan_of(trainer)
    return plan.stage_at(trainer.current_epoch) if plan else None


def _copy(state: dict[Any, Any]) -> dict[Any, Any]:
    return {weight: deepcopy(entry) for weight, entry in state.items()}
