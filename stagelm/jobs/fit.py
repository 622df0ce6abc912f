"""`fit`: decide where a run goes on, train it, and say how it ended."""

import json
import logging
import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from stagelm import migrations, ranks
from stagelm.buckets.mirror import shown
from stagelm.buckets.urls import is_url
from stagelm.callbacks import BeforeAndAfter, BestCheckpoint, SaveResult
from stagelm.encoding.training import KINDS
from stagelm.errors import StagelmError, counted
from stagelm.evaluation.results import Scores
from stagelm.jobs import folds, overlap
from stagelm.jobs.parts import Parts
from stagelm.jobs.session import Session, run_job
from stagelm.lightning_modules import Decider
from stagelm.runs import advice, resuming
from stagelm.runs import config as configs
from stagelm.runs.run import Run
from stagelm.runs.settings import SHAPE, Settings, settings_of
from stagelm.training import checkpoints, handover, trainers
from stagelm.training.history import savings

log = logging.getLogger(__name__)

_WORTH_SAYING = [f"data.{name}" for name in ("epochs", "lr", "batch_size", "max_length", "holdout")]
_WORTH_SAYING += [f"model.{name}" for name in SHAPE]


def fit(config: Parts = None, *, trust_remote_code: bool = False, **settings: Any) -> Run:
    """Train a model, or resume its run. It ends with its `verdict`, and if `data` has a `test`, with that.

    Args:
        config: A recipe's name, a YAML file, a mapping or a `Run`; or a list of those, of which the later win.
        trust_remote_code: Run the code that comes with a run or its base.
        **settings: The config's keys, as in `run_dir="runs/mine", model={"base": NAME}, data={"train": rows}`.
    """
    return run_job("fit", _fit, config, trust_remote_code, settings)


def _fit(session: Session) -> Run:
    train(session)
    say_how_to_use(session)
    return session.run


def say_how_to_use(session: Session) -> None:
    run = session.run
    if session.trainer.is_global_zero and run.model.exists() and not trainers.is_dry_run(session.trainer):
        command = advice.usage(run)
        log.info(f"\n{'Decide with it:' if isinstance(session.model, Decider) else 'Chat with it:  '} {command}")
        log.info(f"See the curves: {advice.program('tensorboard')} --logdir {shlex.quote(shown(run.tensorboard))}")


def train(session: Session) -> None:
    """Begin the session's run, or go on with it."""
    run, data = session.run, session.data
    data.tests_after_fit = True
    folds.spare_the_rows(session)
    if trainers.is_dry_run(session.trainer):  # it writes nothing
        session.trainer.fit(session.model, datamodule=data)
        return
    is_sharded = session.trainer.strategy.restore_checkpoint_after_setup
    if is_sharded and session.trainer.num_nodes > 1 and is_url(str(run)):
        raise StagelmError("Sharded checkpoints need a folder that all nodes share. For a bucket, use plain fsdp.")
    config = configs.absolute(session.config)
    record = ranks.on_first(lambda: run.record() if run.has_work() else None)
    migrations.keep_files(record.reader if record else migrations.READER, data.stage_files)
    settings = ranks.on_first(lambda: settings_of(config, data, session.given, session.request.recipes))
    if record:  # a later command may give the run's config in place of the recipe and the flags
        given = sorted({*record.settings.given, *settings.given})
        settings = replace(settings, given=given, recipes=record.settings.recipes or settings.recipes)
    with ExitStack() as lock:
        ranks.on_first(lambda: lock.enter_context(run.locked()))
        has_only_its_config = bool(session.request.origin) and not any(
            n.startswith(("model", "data")) for n in session.given
        )
        if ranks.on_first(lambda: resuming.has_work_left(run, settings, has_only_its_config)):
            path = ranks.on_first(lambda: resuming.starting_point(run, settings, session.checkpoint, is_sharded))
            ranks.on_first(lambda: run.begin(settings, config))
            _note_added_stages(session, settings)
            _train(session, settings, path and lock.enter_context(handover.on_every_node(session.trainer, path)))
        else:
            log.info(f"The run in {run} has finished. To train again, set another --run_dir.")
            log.info("To train it more, add a stage at the end of data.stages.")
    ranks.largest(0)  # no rank returns before the result is uploaded


def _note_added_stages(session: Session, settings: Settings) -> None:
    done = ranks.on_first(lambda: session.run.finished_stages)
    if done in (0, len(settings.stages)):
        return
    session.data.finished_stages = done
    log.info(f"The run had finished with stage {done}; the stages after it were added")
    earlier = {checksum for stage in settings.stages[:done] for checksum in stage["train"]}
    has_new_files = any(not earlier.issuperset(stage["train"]) for stage in settings.stages[done:])
    if has_new_files and settings.values.get("model.tokenizer") in KINDS:
        log.info("It keeps its tokenizer, which was trained without the added stages' files")


def _train(session: Session, settings: Settings, path: Path | None) -> None:
    trainer, model, data, run, first_step = session.trainer, session.model, session.data, session.run, 0
    if path:
        checkpoint = checkpoints.read(path)
        model.restore(checkpoint)
        first_step = checkpoint.pop("global_step") + 1
        del checkpoint
    if session.wants_tensorboard:  # what an earlier process logged past its last checkpoint is done again, so it goes
        trainer.logger = TensorBoardLogger(run.tensorboard, "", "", default_hp_metric=False, purge_step=first_step)
    data.trained_before = overlap.trained_prompts(session.config.get("model.base"))
    cross_validation = folds.CrossValidation(session)
    trainers.all_callbacks(trainer)[:0] = _Start(session, settings), cross_validation
    trainer.fit(model, datamodule=data, ckpt_path=path, weights_only=True)
    verdicts = [grader.verdict for grader in trainers.callbacks_of(trainer, BeforeAndAfter) if grader.verdict]
    if trainer.is_global_zero and (run.finished or not run.finished_stages):  # or the earlier result has stayed
        run.write_verdict(cross_validation.verdict(verdicts[0]) if verdicts else None)
    history = model.history
    if model.backbone.capabilities.tree_batches and trainer.is_global_zero:
        processed = sum(epoch.processed_tokens for epoch in history.totals)
        padding, prefixes = savings(history.padded_tokens, processed, history.computed_tokens).values()
        log.info(
            f"Computed {history.computed_tokens:,} tokens where padded rows hold {history.padded_tokens:,}: "
            f"{padding:.0%} saved on padding, {prefixes:.0%} on shared prefixes"
        )
    assert data.plan
    if trainer.is_global_zero and history.epoch < data.plan.epochs:
        stop = "Stopped early, at" if trainer.global_step >= first_step else "No step was taken. The run is at"
        log.info(f"{stop} step {trainer.global_step:,} of {data.plan.steps:,}; {_how_to_go_on(session)}")
    elif trainer.is_global_zero and session.wants_tensorboard and session.command == "fit":  # tune has its trials there
        _log_hyperparameters(session, len(data.plan.stages))
    if session.config.get("data.test"):
        results = trainer.test(model, datamodule=data, verbose=False)
        run.test_scores = Scores.of(results, model.collected, data.rows_trained_on("test"))


class _Start(Callback):
    def __init__(self, session: Session, settings: Settings) -> None:
        self._session, self._settings = session, settings

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The run gets the values that have followed from the data."""
        session = self._session
        folds.folds_to_train(session)
        decided = [name for name in session.complete_config() if name in _WORTH_SAYING]
        decided += (
            ["model.dtype"]
            if session.config.get("model.dtype") == "int8" and "model.dtype" not in session.given
            else []
        )
        if decided and trainer.is_global_zero:
            log.info(f"Suited to the model and the data: {', '.join(f'{n} {session.config[n]}' for n in decided)}")
        config = configs.absolute(session.config)
        settings = self._settings.with_decided(config, session.data)
        ranks.on_first(lambda: session.run.begin(settings, config))
        for saver in trainers.callbacks_of(trainer, SaveResult):
            saver.settings = settings
        timer = trainers.timer_of(trainer)
        if timer and (timer.time_remaining() or 0) <= 0:  # it begins anew, or the run could never go on
            timer.load_state_dict({})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            device = trainer.strategy.root_device.type
            size = sum(weight.numel() for weight in pl_module.parameters() if weight.requires_grad)
            threads = f" with {counted(torch.get_num_threads(), 'thread')}" if device == "cpu" else ""
            log.info(
                f"Training {size:,} parameters in {trainer.precision}, on {trainer.world_size} x {device}{threads}"
            )


def _how_to_go_on(session: Session) -> str:
    done = {"trainer.max_steps": session.trainer.global_step, "trainer.max_epochs": session.model.history.epoch}
    limits = {name: session.config[name] for name in done if session.config[name] is not None}
    reached = {name: limit for name, limit in limits.items() if 0 <= limit <= done[name]}
    timer = trainers.timer_of(session.trainer)
    if timer and (timer.time_remaining() or 0) <= 0 and not reached:
        return "trainer.max_time is over. It can be resumed, for as long again, by the same command"
    causes = "".join(f"{name} is {limit}, and " for name, limit in reached.items())
    lifted = "".join(f" --{name}=-1" for name in reached)
    return f"{causes}it can be resumed:\n  {advice.program('stagelm')} {session.run.resume_command}{lifted}"


def _log_hyperparameters(session: Session, last_stage: int) -> None:
    """TensorBoard's HParams tab needs a result to show beside them, and so gets them only now."""
    keeper = BestCheckpoint.of(session.trainer)
    best = keeper.kept(last_stage) if keeper else None
    given = {
        name: value for name, value in {**session.model.hparams, **session.data.hparams}.items() if value is not None
    }
    plain = {n: v if isinstance(v, int | float | str) else json.dumps(v, default=str) for n, v in given.items()}
    if keeper and best:
        for logger in trainers.tensorboards_of(session.trainer):
            logger.experiment.add_hparams(plain, {f"best/{keeper.monitor}": best.value}, run_name="hparams")
