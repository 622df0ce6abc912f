"""A callback of your own: after each validation, name the hardest rows. They are often mislabelled.

stagelm fit --config tiny --data.train FILE --trainer.callbacks+=hardest.HardestRows
"""

from lightning.pytorch import Callback, Trainer

from stagelm.batch import Batch
from stagelm.lightning_modules import BaseModule


class HardestRows(Callback):
    """For one process. With several, each sees only its share of a batch."""

    def __init__(self, count: int = 3) -> None:
        self.count = count
        self.rows: list[tuple[float, str, int]] = []

    def on_validation_batch_end(
        self, trainer: Trainer, module: BaseModule, outputs: None, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        by_example = module.log_probs(batch).split(batch.label_counts.tolist())
        for example, log_probs in zip(batch.examples, by_example, strict=True):
            self.rows.append((-log_probs.mean().item(), example.file, example.line))

    def on_validation_epoch_end(self, trainer: Trainer, module: BaseModule) -> None:
        for loss, file, line in sorted(self.rows, reverse=True)[: self.count]:
            trainer.print(f"{file}, line {line}: loss {loss:.3f}")
        self.rows = []
