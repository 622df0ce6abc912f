"""`test` and `validate`: a run's metrics, as its module computes them. Neither writes anything."""

import os
from typing import Any

from stagelm.errors import StagelmError
from stagelm.evaluation.results import Scores
from stagelm.jobs import folds, overlap
from stagelm.jobs.parts import Parts, as_list
from stagelm.jobs.session import Session, run_job
from stagelm.models import folders
from stagelm.runs import resuming
from stagelm.runs.config import absolute
from stagelm.runs.run import Run
from stagelm.runs.settings import advice, settings_of
from stagelm.training import checkpoints


def test(
    run: str | os.PathLike[str] | None = None, *, config: Parts = None, trust_remote_code: bool = False, **settings: Any
) -> Scores:
    """Measure a run on `data={"test": ...}`, or else on the test data that it was given.

    Args:
        run: A `Run` or its folder, whose config gives all other settings.
        config: As for `fit`: in place of `run`, the config that trained it.
        trust_remote_code: Run the code that comes with the run or its base.
        **settings: As for `fit`. With `ckpt_path`, that checkpoint is measured in place of the result.
    """
    return run_job("test", _measure, [run and Run(run), *as_list(config)], trust_remote_code, settings)


def validate(
    run: str | os.PathLike[str] | None = None, *, config: Parts = None, trust_remote_code: bool = False, **settings: Any
) -> Scores:
    """Measure a run on its validation data, or on `data={"valid": ...}`. The arguments are those of `test`."""
    return run_job("validate", _measure, [run and Run(run), *as_list(config)], trust_remote_code, settings)


def _measure(session: Session) -> Scores:
    has_rows = session.checkpoint or session.config.get("data.valid") or session.config.get("data.holdout")
    if session.command == "validate" and not has_rows and session.run.folds_file.exists():
        return folds.stored_scores(session.run)
    return scores_of(session, session.command)


def scores_of(session: Session, command: str) -> Scores:
    model, run, path = session.model, session.run, session.checkpoint
    unchecked = ("model.tokenizer", "model.base") if _needs_no_base(session) else ("model.tokenizer",)
    config = {name: value for name, value in absolute(session.config).items() if name not in unchecked}
    settings = settings_of(config, None, session.given, [])
    if path:
        checkpoint = checkpoints.read(path, verify=session.trainer.is_global_zero)
        changes, kind = resuming.changes_since(checkpoint, path, settings), checkpoint[checkpoints.STATE]["module"]
    else:
        record = Run(run).record()
        changes = record.settings.changes(settings) if record else []
        kind = folders.read_record(folders.model_folder(run.path)).get("module")
    # A model may be measured by another loss than it was trained with.
    compared = {name for name in config if name.startswith("model." if kind == model.kind else "model")}
    changes = [change for change in changes if change.name in compared]
    if changes:
        remedy = f"\nTo use those of the run: stagelm {command} {run.quoted}" if session.given & compared else ""
        raise StagelmError(
            f"The model was trained with other settings:{resuming.listed(changes)}{advice(config, changes)}{remedy}"
        )
    if path:
        model.restore(checkpoint)
    else:
        model.backbone.read_result(folders.model_folder(run.path))
    method = session.trainer.test if command == "test" else session.trainer.validate
    data, is_a_test = session.data, command == "test"
    results = method(model, datamodule=data, ckpt_path=path, verbose=False, weights_only=True)
    # A validation has read the run's own data, and knows which of its rows were held out.
    data.trained_before = overlap.trained_prompts(run if is_a_test else session.config.get("model.base"))
    return Scores.of(results, model.collected, data.rows_trained_on("test" if is_a_test else "valid"))


def _needs_no_base(session: Session) -> bool:
    """An adapter finds and checks its base by itself, and a whole model needs none."""
    if session.checkpoint or not session.run.model.exists():
        return False
    folder = folders.model_folder(session.run.path)
    record = folders.read_record(folder)
    if folders.has_lora(folder):
        return bool(record.get("base_fingerprint"))
    return "draft" not in record and "model.base" not in session.given
