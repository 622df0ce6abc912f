"""Whether a command may go on with the run in a folder, and from which checkpoint."""

import logging
from pathlib import Path
from typing import Any

from stagelm.buckets.mirror import shown
from stagelm.errors import StagelmError
from stagelm.runs.run import Run
from stagelm.runs.settings import IN_CHECKPOINT, Change, Settings, advice
from stagelm.training import checkpoints

log = logging.getLogger(__name__)


def has_work_left(run: Run, settings: Settings, has_only_its_config: bool) -> bool:
    """Refuses settings that differ from the run's. Until an added stage has a checkpoint, it may still differ."""
    record = run.record()
    if record is None or not run.has_work():
        return True
    changes, done = record.settings.changes(settings), record.finished_stages
    newest = run.newest_checkpoint() if done and not record.finished else None
    if record.finished or (newest and _stage_of(checkpoints.read(newest)) <= done):
        changes = [change for change in changes if change.stage <= done]
    if changes and not record.finished and min(change.stage for change in changes) > len(record.settings.stages):
        raise StagelmError(
            "Stages can be added to a run once it has finished. "
            f"First resume it as it was: stagelm {run.resume_command}"
        )
    if changes:
        undo = (
            "put back what has changed."
            if has_only_its_config
            else f"resume it as it was: stagelm {run.resume_command}"
        )
        raise StagelmError(
            f"{run} holds {'a finished' if record.finished else 'an unfinished'} run that differs:{listed(changes)}"
            f"{advice(settings.values, changes)}\nNothing was changed. Set another --run_dir, or remove this one"
            + ("." if record.finished else f", or {undo}")
        )
    return len(settings.stages) > done or not record.finished or not run.model.exists()  # that can be written again


def starting_point(run: Run, settings: Settings, chosen: Path | None, is_sharded: bool) -> Path | None:
    """The checkpoint to go on from, if any."""
    path, done = chosen or run.newest_checkpoint(), run.finished_stages
    if path is None:
        if done not in (0, len(settings.stages)):
            raise StagelmError(
                f"{run} has no checkpoint for the added stages to go on from. To train its result further, begin a "
                f"new run with --config lora --model.base {run.quoted}."
            )
        return None
    checkpoint = checkpoints.read(path, verify=path == chosen)
    changes = changes_since(checkpoint, path, settings)
    if done and _stage_of(checkpoint) <= done:  # it knows nothing of stages that were added since
        changes = [change for change in changes if change.stage <= done]
    fatal = [change for change in changes if not change.keeps_a_checkpoint_valid]
    if fatal:
        raise StagelmError(f"{path} cannot be resumed with these settings:{listed(fatal)}")
    if path.is_dir() != is_sharded:
        raise StagelmError(f"To resume from {path}, FSDP2Strategy's sharded_checkpoints must be {path.is_dir()}.")
    log.info(f"Resuming from {shown(path)}, after step {checkpoint['global_step']:,}")
    if changes:
        log.warning(f"Your settings apply from here on, not the checkpoint's:{listed(changes)}")
    return path


def changes_since(checkpoint: dict[str, Any], path: Path, settings: Settings) -> list[Change]:
    if checkpoints.STATE not in checkpoint:
        raise StagelmError(f"{path} was not saved by a stagelm module.")
    if IN_CHECKPOINT in checkpoint:
        return Settings(**checkpoint[IN_CHECKPOINT]).changes(settings)
    # Without SaveResult, a Trainer keeps only the module's hyperparameters, in which a folder goes by its path.
    values = {f"model.{name}": value for name, value in checkpoint.get("hyper_parameters", {}).items()}
    changes = Settings(values, {}, []).changes(settings, only="model.")
    return [
        change
        for change in changes
        if change.name in values.keys() & settings.values.keys() - settings.checksums.keys()
    ]


def listed(changes: list[Change]) -> str:
    return "".join(map(str, changes))


def _stage_of(checkpoint: dict[str, Any]) -> int:
    return max((epoch["stage"] for epoch in checkpoint[checkpoints.STATE]["ledger"]["totals"]), default=1)
