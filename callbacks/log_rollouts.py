from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import ranks
from stagelm.contracts import boards_of, is_dry_run
from stagelm.errors import at_least, printable
from stagelm.rollouts import Sample, write_samples
from stagelm.rollouts.prompts import PromptBatch

_SHOWN_SAMPLES = 4


class LogRollouts(Callback):
    """Show a group of samples on TensorBoard's Text tab at each logged step, and save rollouts if asked.

    Args:
        save_every: Write every n-th rollout to `rollouts/step-N.jsonl`. Left out: none.
    """

    def __init__(self, save_every: int | None = None) -> None:
        at_least(1, save_every=save_every)
        self._save_every = save_every

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not isinstance(batch, PromptBatch) or batch.part + 1 < len(batch.shares) or is_dry_run(trainer):
            return
        module: Any = pl_module
        rollout, step = module.rollout, trainer.global_step
        if self._save_every and batch.update == 0 and (step - 1) // batch.updates % self._save_every == 0:
            path = Path(trainer.default_root_dir, "rollouts", f"step-{step:06}.jsonl")
            ranks.on_first(lambda: write_samples(path, rollout.samples))
        if trainer.is_global_zero and module.is_logged(step):
            for board in boards_of(trainer):
                board.experiment.add_text("train/samples", _markdown(rollout.groups[0]), step)


def _markdown(group: list[Sample]) -> str:
    """As a code block, where neither Markdown nor HTML means anything."""
    lines = [f"prompt: {str(group[0].prompt)[-600:]}", f"label:  {group[0].label}"]
    lines += [f"{sample.status}, reward {sample.reward}: {sample.response}" for sample in group[:_SHOWN_SAMPLES]]
    return "\n".join(f"    {printable(line, 700)}" for line in lines)
