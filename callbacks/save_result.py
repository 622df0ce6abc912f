import logging
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import files, ranks
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.errors import StagelmError
from stagelm.training import checkpoints
from stagelm.training.history import History
from stagelm.training.interfaces import Module
from stagelm.training.trainers import data_of, is_dry_run, module_of, plan_of

log = logging.getLogger(__name__)


class SaveResult(Callback):
    """Write `history.json` and `skipped.jsonl` as the run goes, and `model/` at its end.

    The model, in the folder and in memory, gets the last stage's best weights. If there are none, or if the run was
    stopped early on weights that were never validated, it keeps the latest.
    """

    keeps_earlier = False  # a run that is stopped early leaves a result that is there as it is

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _module(trainer)
        data = data_of(trainer)
        if data and not is_dry_run(trainer):
            ranks.on_first(lambda: data.write_skipped(Path(trainer.default_root_dir) / "skipped.jsonl"))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _write_history(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not `on_train_end`, which Lightning skips when it resumes a run that has no step left."""
        module, plan = _module(trainer), plan_of(trainer)
        history = module.history
        if is_dry_run(trainer) or not history.totals:
            return
        _write_history(trainer)
        stage, keeper = history.totals[-1].stage, BestCheckpoint.of(trainer)
        has_finished = history.epoch >= plan.epochs if plan else history.epoch == trainer.max_epochs
        if self.keeps_earlier and not has_finished:
            if trainer.is_global_zero:
                log.info("The earlier result stays until the added stages have finished")
            return
        best = (
            keeper.best(stage) if keeper and (history.validated_step == trainer.global_step or has_finished) else None
        )
        step = best.step if best else trainer.global_step
        if best and step != trainer.global_step:
            history = History.from_dict(checkpoints.load_weights(trainer, best.path)[checkpoints.STATE]["ledger"])
        folder = Path(trainer.default_root_dir) / "model"
        module.save_model(folder, step, history.valid_loss_at(step))
        if trainer.is_global_zero:
            log.info(f"Saved the {'best' if best else 'latest'} weights of stage {stage} (step {step:,}) in {folder}")


def _module(trainer: Trainer) -> Module:
    module = module_of(trainer)
    if module is None:
        raise StagelmError(
            "SaveResult needs a stagelm module, such as a subclass of BaseModule. For a plain LightningModule, "
            "BestCheckpoint keeps the best weights."
        )
    return module


def _write_history(trainer: Trainer) -> None:
    if not is_dry_run(trainer):
        records = [totals.record() for totals in _module(trainer).history.totals]
        ranks.on_first(lambda: files.write_json(Path(trainer.default_root_dir) / "history.json", records))
