"""What the command does around the Trainer: decide where a run goes on, and say how it ended."""

import json
import logging
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from stagelm import ranks
from stagelm.callbacks import BestCheckpoint, LastCheckpoint, SaveResult, WarmupCosine
from stagelm.cli import config_files, settings
from stagelm.cli.config_files import CommandLine
from stagelm.cli.results import print_results
from stagelm.cli.run_folder import RunFolder, Settings, differences, stage_count, stage_of, stage_of_checkpoint
from stagelm.datamodules.base import StagedDataModule
from stagelm.errors import StagelmError, counted
from stagelm.lightning_modules import BaseModule
from stagelm.models import folders
from stagelm.tokenization.training import KINDS
from stagelm.training import checkpoints, trainers
from stagelm.training.history import savings

log = logging.getLogger(__name__)


class Job(Callback):
    def __init__(
        self,
        trainer: Trainer,
        model: BaseModule,
        data: LightningDataModule,
        config: dict[str, Any],
        line: CommandLine,
        tensorboard: bool,
    ) -> None:
        if not isinstance(data, StagedDataModule):
            raise StagelmError(
                "data must be a stagelm datamodule, such as SupervisedData. Others need your own Trainer."
            )
        self._trainer, self._model, self._data, self._config = trainer, model, data, config
        self._line, self._tensorboard = line, tensorboard
        self._folder = RunFolder(Path(config["run_dir"]).expanduser())
        self._chosen = Path(config["ckpt_path"]).expanduser() if config["ckpt_path"] else None
        self._settings: Settings = {}

    def fit(self) -> None:
        trainer = self._trainer
        self._data.tests_after_fit = True
        if trainers.is_dry_run(trainer):  # it writes nothing
            trainer.fit(self._model, datamodule=self._data)
            return
        if ranks.on_first(self._folder.is_legacy):
            self._data.resume_legacy_run()
        schedule = next(own for own in trainers.callbacks_of(trainer) if isinstance(own, WarmupCosine))
        self._settings = ranks.on_first(lambda: settings.of_run(self._config, type(self._model), self._data, schedule))
        advice, is_own_config = partial(settings.advice, self._config), not self._line.sets("(model|data).*")
        try:
            if ranks.on_first(lambda: self._folder.claim(self._settings, advice, is_own_config)):
                path = ranks.on_first(self._begin)
                self._prepare_added_stages(ranks.on_first(self._folder.finished_stages))
                self._train(path)
            else:
                log.info(f"The run in {self._folder.path} has finished. To train again, set another --run_dir.")
                log.info("To train it more, add a stage at the end of data.stages.")
        finally:
            self._folder.release()
        if trainer.is_global_zero and (self._folder.path / "model").exists():
            log.info(f"\n{self._next_step()}")
            log.info(f"See the curves: {_program('tensorboard')} --logdir {self._folder.quoted}/tensorboard")

    def _next_step(self) -> str:
        program, run = _program("stagelm"), self._folder.quoted
        record = folders.read_record(self._folder.path / "model")
        if "draft" in record:
            return f"Chat with it:   {program} chat {shlex.quote(record['base'])} --draft {run}"
        if "decider" in record:
            return f"Decide with it: {program} decide {run} --input FILE"
        return f"Chat with it:   {program} chat {run}"

    def _begin(self) -> Path | None:
        """Choose the checkpoint to go on from, if any."""
        path = self._chosen or LastCheckpoint.find(self._folder.path)
        if path:
            checkpoint = checkpoints.read(path, verify=path == self._chosen)
            changed = settings.changed_since(checkpoint, path, self._settings)
            done = self._folder.finished_stages()
            if done and stage_of_checkpoint(checkpoint) <= done:  # it knows nothing of stages that were added since
                changed = {name: line for name, line in changed.items() if stage_of(name) <= done}
            fixed = [line for name, line in changed.items() if not settings.may_change_on_resume(name)]
            if fixed:
                raise StagelmError(f"{path} cannot be resumed with these settings:{''.join(fixed)}")
            if path.is_dir() != self._trainer.strategy.restore_checkpoint_after_setup:
                raise StagelmError(
                    f"To resume from {path}, FSDP2Strategy's sharded_checkpoints must be {path.is_dir()}."
                )
            log.info(f"Resuming from {path}, after step {checkpoint['global_step']:,}")
            if self._folder.is_legacy():
                log.warning(
                    "An earlier release began this run. From here on, its rows are read as this one reads them."
                )
            if changed:
                log.warning(f"Your settings apply from here on, not the checkpoint's:{''.join(changed.values())}")
        elif self._folder.finished_stages() not in (0, stage_count(self._settings)):
            raise StagelmError(
                f"{self._folder.path} has no checkpoint for the added stages to go on from. To train its result "
                f"further, begin a new run with --config lora --model.base {self._folder.quoted}."
            )
        self._folder.begin(self._settings, config_files.for_run_folder(self._config))
        return path

    def _prepare_added_stages(self, done: int) -> None:
        if done in (0, stage_count(self._settings)):
            return
        self._data.finished_stages = done
        for callback in trainers.callbacks_of(self._trainer):
            if isinstance(callback, SaveResult):
                callback.keeps_earlier = (self._folder.path / "model").exists()
        log.info(f"The run had finished with stage {done}; the stages after it were added")
        if self._settings.get("model.tokenizer") in KINDS and settings.has_new_files(self._settings, done):
            log.info("It keeps its tokenizer, which was trained without the added stages' files")

    def _train(self, path: Path | None) -> None:
        trainer, first_step = self._trainer, 0
        if path:
            checkpoint = checkpoints.read(path)
            self._model.restore(checkpoint)
            first_step = checkpoint.pop("global_step") + 1
            del checkpoint
        if self._tensorboard:  # what an earlier process logged past its last checkpoint is done again, so it goes
            trainer.logger = TensorBoardLogger(
                self._folder.path, "tensorboard", "", default_hp_metric=False, purge_step=first_step
            )
        trainers.callbacks_of(trainer).insert(0, self)
        trainer.fit(self._model, datamodule=self._data, ckpt_path=path, weights_only=True)
        self._log_savings()
        assert self._data.plan
        if self._model.history.epoch >= self._data.plan.epochs:
            ranks.on_first(self._folder.finish)
            self._log_hyperparameters(len(self._data.plan.stages))
        elif trainer.is_global_zero:
            stop = "Stopped early, at" if trainer.global_step >= first_step else "No step was taken. The run is at"
            log.info(f"{stop} step {trainer.global_step:,} of {self._data.plan.steps:,}; {self._how_to_go_on()}")
        if self._config["data"].get("init_args", {}).get("test"):
            self._print(trainer.test(self._model, datamodule=self._data, verbose=False))

    def _how_to_go_on(self) -> str:
        trainer, limits = self._trainer, self._config["trainer"]
        is_reached = {
            "max_steps=-1": 0 <= trainer.max_steps <= trainer.global_step,
            "max_epochs=-1": limits["max_epochs"] is not None
            and 0 <= limits["max_epochs"] <= self._model.history.epoch,
        }
        lifted = [f"trainer.{flag}" for flag in is_reached if is_reached[flag]]
        causes = " and ".join(
            f"{name} is {limits[name.partition('.')[2]]}" for name in (f.partition("=")[0] for f in lifted)
        )
        timer = trainers.timer_of(trainer)
        if timer and (timer.time_remaining() or 0) <= 0 and not lifted:
            return "trainer.max_time is over. It can be resumed, for as long again, by the same command"
        command = " --".join([f"{_program('stagelm')} fit --config {self._folder.quoted}/config.yaml", *lifted])
        return f"{causes}{', and ' * bool(causes)}it can be resumed:\n  {command}"

    def _log_savings(self) -> None:
        history = self._model.history
        if self._model.capabilities.tree_batches and self._trainer.is_global_zero:
            processed = sum(epoch.processed_tokens for epoch in history.totals)
            padding, prefixes = savings(history.padded_tokens, processed, history.computed_tokens).values()
            log.info(
                f"Computed {history.computed_tokens:,} tokens where padded rows hold {history.padded_tokens:,}: "
                f"{padding:.0%} saved on padding, {prefixes:.0%} on shared prefixes"
            )

    def _log_hyperparameters(self, last_stage: int) -> None:
        """TensorBoard's HParams tab needs a result to show beside them, and so gets them only now."""
        keeper = BestCheckpoint.of(self._trainer)
        best = keeper.best(last_stage) if keeper else None
        if not (self._tensorboard and self._trainer.is_global_zero and keeper and best):
            return
        given = {
            name: value for name, value in {**self._model.hparams, **self._data.hparams}.items() if value is not None
        }
        plain = {n: v if isinstance(v, int | float | str) else json.dumps(v, default=str) for n, v in given.items()}
        for logger in trainers.tensorboards_of(self._trainer):
            logger.experiment.add_hparams(plain, {f"best/{keeper.monitor}": best.value}, run_name="hparams")

    def evaluate(self, command: str) -> None:
        """With the weights of `--ckpt_path`, or else the run's result."""
        model = self._model
        own = settings.of_model(self._config, type(model), left_out=["tokenizer", *self._checked_elsewhere()])
        if self._chosen:
            checkpoint = checkpoints.read(self._chosen, verify=self._trainer.is_global_zero)
            changed = settings.changed_since(checkpoint, self._chosen, own)
            kind = checkpoint[checkpoints.STATE]["module"]
        else:
            changed = differences({name: self._folder.settings().get(name) for name in own}, own)
            kind = folders.read_record(folders.model_folder(self._folder.path)).get("module")
        if kind == model.kind:  # a model may be measured by another loss than it was trained with
            changed.pop("model", None)
        lines = [line for name, line in changed.items() if name in own]
        if lines:
            to_use_its_own = f"\nTo use its own: stagelm {command} {self._folder.quoted}" * self._line.sets("model.*")
            advice = settings.advice(self._config, changed.keys() & own.keys())
            raise StagelmError(f"The model was trained with other settings:{''.join(lines)}{advice}{to_use_its_own}")
        if self._chosen:
            model.restore(checkpoint)
        else:
            model.backbone.read_result(folders.model_folder(self._folder.path))
        method = self._trainer.test if command == "test" else self._trainer.validate
        self._print(method(model, datamodule=self._data, ckpt_path=self._chosen, verbose=False, weights_only=True))

    def _checked_elsewhere(self) -> list[str]:
        """An adapter finds and checks its own base, and a whole model needs none."""
        if self._chosen or not (self._folder.path / "model").exists():
            return []
        folder = folders.model_folder(self._folder.path)
        record = folders.read_record(folder)
        if folders.has_lora(folder):
            return ["base"] if record.get("base_fingerprint") else []
        return [] if "draft" in record or self._line.sets("model.base") else ["base"]

    def _print(self, results: Sequence[Mapping[str, float]]) -> None:
        if self._trainer.is_global_zero:
            print_results(results, self._model.answers)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A time limit that has run out begins anew, or the run could never go on."""
        timer = trainers.timer_of(trainer)
        if timer and (timer.time_remaining() or 0) <= 0:
            timer.load_state_dict({})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            device = trainer.strategy.root_device.type
            size = sum(weight.numel() for weight in pl_module.parameters() if weight.requires_grad)
            threads = f" with {counted(torch.get_num_threads(), 'thread')}" if device == "cpu" else ""
            log.info(
                f"Training {size:,} parameters in {trainer.precision}, on {trainer.world_size} x {device}{threads}"
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[settings.IN_CHECKPOINT] = self._settings


def _program(name: str) -> str:
    """How to call a program of this environment, which need not be on the PATH."""
    beside_python = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(beside_python) or not beside_python.exists():
        return name
    here = Path.cwd()
    return shlex.quote(str(beside_python.relative_to(here) if beside_python.is_relative_to(here) else beside_python))
