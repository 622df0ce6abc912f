import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.errors import StagelmError, at_least
from stagelm.training.trainers import peak_lr, plan_of, set_lr


class WarmupCosine(Callback):
    """Within each stage, raise the learning rate linearly to the stage's peak, then lower it along a cosine.

    It follows from the step alone, so there is no state to save. With data that has no stages, the whole fit is one
    stage, and the optimizer's own learning rate is its peak.

    Args:
        min_warmup_steps: The warm-up lasts at least this many optimizer steps.
        warmup_share: Otherwise it lasts this share of the stage's steps, rounded down.
        final_share: The learning rate on the stage's last step, as a share of the peak.
        decay_share: In place of the cosine: hold the peak, then fall linearly over this last share of the steps.
    """

    def __init__(
        self,
        min_warmup_steps: int = 10,
        warmup_share: float = 0.03,
        final_share: float = 0.15,
        decay_share: float | None = None,
    ) -> None:
        at_least(0, min_warmup_steps=min_warmup_steps)
        if not (0 <= warmup_share <= 1 and 0 <= final_share <= 1):
            raise StagelmError(f"warmup_share and final_share are from 0 to 1, but are {warmup_share}, {final_share}.")
        if decay_share is not None and not 0 < decay_share <= 1:
            raise StagelmError(f"decay_share must be above 0 and at most 1, but is {decay_share}.")
        self.decay_share = decay_share
        self.min_warmup_steps, self.warmup_share, self.final_share = min_warmup_steps, warmup_share, final_share
        self._steps_without_plan = 0

    def factor(self, step: int, steps: int) -> float:
        """The share of the peak at `step` of `steps`, counted from 1."""
        warmup = max(self.min_warmup_steps, math.floor(round(self.warmup_share * steps, 9)))
        if step <= warmup:
            return step / warmup
        progress = min((step - warmup) / max(steps - warmup, 1), 1)
        if self.decay_share:
            return self.final_share + (1 - self.final_share) * min((1 - progress) / self.decay_share, 1)
        return self.final_share + (1 - self.final_share) * (1 + math.cos(math.pi * progress)) / 2

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if plan_of(trainer) is None:
            steps = trainer.estimated_stepping_batches
            if not 0 <= steps < math.inf:
                raise StagelmError("WarmupCosine needs to know the run's length. Set max_epochs or max_steps.")
            self._steps_without_plan = int(steps)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        plan = plan_of(trainer)
        if plan:
            stage = plan.stage_at(trainer.current_epoch)
            peak = peak_lr(trainer, stage)
            factor = self.factor(stage.step_at(trainer.current_epoch, batch_idx), stage.steps)
        else:
            peak, factor = None, self.factor(trainer.global_step + 1, self._steps_without_plan)
        for optimizer in trainer.optimizers:
            set_lr(optimizer, peak, factor)
