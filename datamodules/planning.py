"""From stages and their rows to the plan of a fit."""

import logging
from collections.abc import Sequence

from lightning.pytorch import Trainer
from transformers import TokenizersBackend

from stagelm.batch import Example
from stagelm.datamodules.sampler import Split
from stagelm.datamodules.stages import StageFiles
from stagelm.encoding.decoding import decode
from stagelm.errors import StagelmError, at_least
from stagelm.plan import LrSource, Plan, PlannedStage
from stagelm.training import trainers
from stagelm.training.defaults import Profile, are_regular, are_rewordings

log = logging.getLogger(__name__)

_SAMPLED_ANSWERS, _SAMPLED_TOKENS = 200, 256


def profile_of(split: Split, tokenizer: TokenizersBackend) -> Profile:
    members = split.members()
    examples = [e for e in split.pool.examples(split.order(0, 0)[:_SAMPLED_ANSWERS]) if isinstance(e, Example)]
    answers = [decode(tokenizer, e.targets[:_SAMPLED_TOKENS].tolist()) for e in examples]
    prompts = [decode(tokenizer, e.tokens[: e.prompt_length][-_SAMPLED_TOKENS:].tolist()) for e in examples]
    tokens = int(split.pool.column("length")[members].sum())
    return Profile(len(split), tokens, are_regular(answers), are_rewordings(prompts, answers))


def make_plan(trainer: Trainer, stages: Sequence[tuple[StageFiles, int, int]], has_shared_lr: bool) -> Plan:
    """Each stage comes with the number of its batches, and that of its validation examples."""
    limit, accumulation = trainer.limit_train_batches, trainer.accumulate_grad_batches
    at_least(1, accumulate_grad_batches=accumulation)
    interval = trainer.val_check_interval if trainer.check_val_every_n_epoch else None
    planned: list[PlannedStage] = []
    for stage, batches, valid in stages:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if not batches:
            raise StagelmError(f"trainer.limit_train_batches leaves stage {stage.number} no batch.")
        if isinstance(interval, int) and interval > batches:
            raise StagelmError(
                f"trainer.val_check_interval is {interval}, but stage {stage.number} has only {batches} batches "
                "an epoch. Lower it, or set trainer.check_val_every_n_epoch to null to count across epochs."
            )
        first_epoch, from_best = sum(earlier.epochs for earlier in planned), stage.start_from == "best"
        lr_from: LrSource = "stage" if "lr" in stage.given else "data" if has_shared_lr else "default"
        if stage.patience and not valid:
            raise StagelmError(f"Stage {stage.number} has a patience, but nothing to validate on. Set valid.")
        schedule = stage.epochs, batches, accumulation, stage.lr, lr_from
        planned.append(PlannedStage(stage.number, first_epoch, *schedule, from_best, stage.patience, valid))
    return Plan(tuple(planned))


def limit_epochs(trainer: Trainer, plan: Plan, are_given: bool) -> None:
    """A trainer's `max_epochs` stands. So does its want of one, unless the data was given epochs."""
    if trainer.max_epochs == trainers.LIGHTNINGS_MAX_EPOCHS or (trainer.max_epochs == -1 and are_given):
        trainers.limit_epochs(trainer, plan.epochs)


def report_idle_settings(trainer: Trainer, stages: Sequence[StageFiles], idle: set[str], has_shared_lr: bool) -> None:
    for name in sorted(idle):
        log.warning(f"data.{name} has no effect on training, since every stage sets its own")
    module = trainers.module_of(trainer)
    if module is None or module.lr is None:
        return
    if all("lr" in stage.given for stage in stages):
        log.warning("model.lr has no effect on training, since every stage sets its own")
    elif has_shared_lr:
        log.info(f"model.lr, {module.lr:g}, takes the place of data.lr")
