import logging
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import files, ranks
from stagelm.buckets.mirror import shown
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.callbacks.bucket_sync import BucketSync
from stagelm.callbacks.trainer_config import config_of
from stagelm.errors import StagelmError
from stagelm.runs.run import Run
from stagelm.runs.settings import IN_CHECKPOINT, Settings, settings_of
from stagelm.training import checkpoints
from stagelm.training.history import History
from stagelm.training.interfaces import Module
from stagelm.training.trainers import data_of, is_dry_run, module_of, plan_of

log = logging.getLogger(__name__)


class SaveResult(Callback):
    """Make the trainer's `default_root_dir` a run: its settings at the start, its history as it goes, and `model/`.

    The model, in the folder and in memory, gets the last stage's best weights. If there are none, or if the run was
    stopped early on weights that were never validated, it keeps the latest.
    """

    settings: Settings | None = None  # `stagelm.fit` has recorded these; otherwise they are read off the trainer
    _recorded: Settings | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        BucketSync.add_to(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _module(trainer)
        data, run = data_of(trainer), Run.of(trainer)
        if is_dry_run(trainer):
            return
        self._recorded = self.settings
        if data:
            ranks.on_first(lambda: data.write_skipped(run.skipped_file))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now has Lightning accepted the checkpoint. Until then, an earlier run's record must stay."""
        if not is_dry_run(trainer):
            self._recorded = self.settings or ranks.on_first(lambda: _record(trainer, Run.of(trainer)))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._recorded:
            checkpoint[IN_CHECKPOINT] = asdict(self._recorded)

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
        run = Run.of(trainer)
        has_added_stages = self.settings and ranks.on_first(lambda: run.model.exists() and run.finished_stages)
        if has_added_stages and not has_finished:
            if trainer.is_global_zero:
                log.info("The earlier result stays until the added stages have finished")
            return
        best = (
            keeper.best(stage) if keeper and (history.validated_step == trainer.global_step or has_finished) else None
        )
        step = best.step if best else trainer.global_step
        if best and step != trainer.global_step:
            history = History.from_dict(checkpoints.load_weights(trainer, best.path)[checkpoints.STATE]["ledger"])
        module.save_model(run.model, step, history.valid_loss_at(step))
        if has_finished:
            ranks.on_first(run.finish)
        if trainer.is_global_zero:
            kind = "best" if best else "latest"
            log.info(f"Saved the {kind} weights of stage {stage} (step {step:,}) in {shown(run.model)}")


def _module(trainer: Trainer) -> Module:
    module = module_of(trainer)
    if module is None:
        raise StagelmError(
            "SaveResult needs a stagelm module, such as a subclass of BaseModule. For a plain LightningModule, "
            "BestCheckpoint keeps the best weights."
        )
    return module


def _record(trainer: Trainer, run: Run) -> Settings | None:
    """In a Trainer of the user's, whose folder may hold files of those names for another purpose."""
    try:
        if run.config_file.exists() and not run.record():
            raise StagelmError(f"It has a {run.config_file.name} of its own.")
        config = config_of(trainer, run)
        settings = settings_of(config, data_of(trainer), list(config), [])
        if "optimizer" not in config:  # no command can make it again, and so none may resume the run
            settings.checksums["optimizer"] = "a function"
        run.begin(settings, config)
    except StagelmError as error:
        log.warning(f"The settings are not recorded in {run}, so `stagelm test` will not take it. {error}")
        return None
    return settings


def _write_history(trainer: Trainer) -> None:
    if not is_dry_run(trainer):
        records = [totals.record() for totals in _module(trainer).history.totals]
        ranks.on_first(lambda: files.write_json(Run.of(trainer).history_file, records))
