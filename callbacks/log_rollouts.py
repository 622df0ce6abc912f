import logging
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import ranks
from stagelm.errors import at_least, printable
from stagelm.rollouts import Sample, write_samples
from stagelm.rollouts.prompts import PromptBatch
from stagelm.runs.run import Run
from stagelm.training.interfaces import RolloutModule
from stagelm.training.trainers import is_dry_run, is_logged, tensorboards_of

log = logging.getLogger(__name__)

_SHOWN_SAMPLES = 4


class LogRollouts(Callback):
    """Show a group of samples on TensorBoard's Text tab at each logged step, and save rollouts if asked.

    Args:
        save_every: Write every n-th rollout to `rollouts/step-N.jsonl`. By default, none is written.
    """

    def __init__(self, save_every: int | None = None) -> None:
        at_least(1, save_every=save_every)
        self.save_every = save_every

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not isinstance(pl_module, RolloutModule) and trainer.is_global_zero:
            log.warning("LogRollouts shows and saves nothing, since it needs a module with rollouts: GRPO or Distiller")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not isinstance(batch, PromptBatch) or batch.part + 1 < len(batch.shares) or is_dry_run(trainer):
            return
        rollout, step = pl_module.rollout if isinstance(pl_module, RolloutModule) else None, trainer.global_step
        if rollout is None:
            return
        if self.save_every and batch.update == 0 and (step - 1) // batch.updates % self.save_every == 0:
            path = Run.of(trainer).rollouts / f"step-{step:06}.jsonl"
            ranks.on_first(lambda: write_samples(path, rollout.samples))
        if trainer.is_global_zero and is_logged(trainer, step):
            for logger in tensorboards_of(trainer):
                logger.experiment.add_text("train/samples", _markdown(rollout.groups[0]), step)


def _markdown(group: list[Sample]) -> str:
    """As a code block, where neither Markdown nor HTML means anything."""
    lines = [f"prompt: {str(group[0].prompt)[-600:]}", f"label:  {group[0].label}"]
    lines += [f"{sample.status}, reward {sample.reward}: {sample.response}" for sample in group[:_SHOWN_SAMPLES]]
    return "\n".join(f"    {printable(line, 700)}" for line in lines)
