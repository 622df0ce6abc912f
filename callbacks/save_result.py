import logging
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import checkpoints, files, ranks
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.contracts import ResultModule, data_of, is_dry_run
from stagelm.errors import StagelmError

log = logging.getLogger(__name__)


class SaveResult(Callback):
    """Write `history.json` and `skipped.jsonl` as the run goes, and `model/` at its end.

    The model, in the folder and in memory, gets the last stage's best weights. If there are none, or if the run was
    stopped early on weights that were never validated, it keeps the latest.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = data_of(trainer)
        if data is None or not isinstance(pl_module, ResultModule):
            raise StagelmError("SaveResult needs a stagelm module and datamodule.")
        if not is_dry_run(trainer):
            ranks.on_first(lambda: data.write_skipped(Path(trainer.default_root_dir) / "skipped.jsonl"))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, ResultModule) and not is_dry_run(trainer):
            history = [totals.record() for totals in pl_module.ledger.totals]
            ranks.on_first(lambda: files.write_json(Path(trainer.default_root_dir) / "history.json", history))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not `on_train_end`, which Lightning skips when it resumes a run that has no step left."""
        data = data_of(trainer)
        if not (data and data.plan and isinstance(pl_module, ResultModule)) or is_dry_run(trainer):
            return
        ledger = pl_module.ledger
        if not ledger.totals:
            return
        self.on_train_epoch_end(trainer, pl_module)
        stage, keeper = ledger.totals[-1].stage, BestCheckpoint.of(trainer)
        is_validated = ledger.validated_step == trainer.global_step
        best = keeper.best(stage) if keeper and (is_validated or ledger.epoch >= data.plan.epochs) else None
        if best and best.step != trainer.global_step:
            checkpoints.load_weights(trainer, best.path)
        step = best.step if best else trainer.global_step
        loss = best.loss if best else ledger.totals[-1].valid_loss if is_validated else None
        folder = Path(trainer.default_root_dir) / "model"
        pl_module.save_model(folder, step, loss)
        if trainer.is_global_zero:
            log.info(f"Saved the {'best' if best else 'latest'} weights of stage {stage} (step {step:,}) in {folder}")
