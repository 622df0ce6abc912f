"""Cross-validation, which calibrates a Decider whose rows are too few to spare any."""

import logging
import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import files, ranks
from stagelm.callbacks import BeforeAndAfter
from stagelm.datamodules.holdout import Digests, Fold
from stagelm.decisions.abstention import HeldOut
from stagelm.decisions.calibration import FEWEST_ROWS, Scored, Validation, metrics_of
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.results import Scores
from stagelm.evaluation.verdict import Grades, Verdict, changes_of
from stagelm.jobs.boundary import quiet
from stagelm.jobs.session import Session
from stagelm.lightning_modules import Decider
from stagelm.runs.run import Run
from stagelm.training import trainers

log = logging.getLogger(__name__)

_USUAL_FOLDS = 5
MOST_ROWS = 4000  # from here on, the usual holdout has enough rows
_ENOUGH_SCORED = 600  # rows; further folds are not trained
_NEED_VALIDATION = ("best_checkpoint.monitor", "score_answers.metrics", "trainer.val_check_interval")


def spare_the_rows(session: Session) -> None:
    """Before the data is set up: it holds nothing out where cross-validation will do better."""
    config, folds = session.config, session.config["calibration_folds"]
    if folds is not None and (folds < 0 or folds == 1):
        raise StagelmError(f"calibration_folds is {folds}; it can be 0, or 2 or more.")
    if folds and not isinstance(session.model, Decider):
        raise StagelmError("calibration_folds is for a Decider. Leave it out.")
    if folds is None:
        validates = any(name in session.given and config[name] is not None for name in _NEED_VALIDATION)
        is_watched = validates or any(hasattr(callback, "monitor") for callback in session.added_callbacks)
        is_open = session.data.holdout in (None, 0) and not (is_watched or config["trainer.max_time"])
        session.data.fewest_to_hold_out = MOST_ROWS if is_open and isinstance(session.model, Decider) else 0
    elif folds:
        session.data.fewest_to_hold_out = 1 << 62


def folds_to_train(session: Session) -> int:
    """Once the data is set up."""
    data = session.data
    keys = data.loaders_of(len(data.stage_files))[0].split.row_keys()
    unseen = len(np.setdiff1d(keys, _seen(session)))
    is_due = not data.has_validation and unseen >= FEWEST_ROWS and len(keys) < data.fewest_to_hold_out
    if session.config["calibration_folds"] is None:
        session.decide("calibration_folds", _USUAL_FOLDS if is_due else 0)
    folds = session.config["calibration_folds"]
    return min(math.ceil(_ENOUGH_SCORED * folds / unseen), folds, unseen) if is_due else 0


def _seen(session: Session) -> Digests:
    return np.fromiter(session.data.trained_before.keys, np.uint64)


def stored_scores(run: Run) -> Scores:
    """What stands for a validation, in a run that has trained on all its rows."""
    log.info("The run has no validation rows, so these are the scores of its cross-validation")
    metrics = files.read_json(run.folds_file, "folds")["metrics"]
    return Scores({f"valid/{printable(name, 60)}": value for name, value in metrics.items()}, {}, [], 0)


class CrossValidation(Callback):
    """Before the run itself, trains its model without each fold in turn. The temperature is fitted to their scores."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._result: dict[str, Any] = {}

    def verdict(self, own: Verdict) -> Verdict:
        """In place of the run's own, which has no validation rows to go by."""
        if not self._result:
            return own
        stored = files.checked(self._result["verdict"], "verdict", self._session.run.folds_file)
        return replace(Verdict.from_dict(stored), is_finished=own.is_finished)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        session, path = self._session, self._session.run.folds_file
        count = folds_to_train(session)
        if not count:
            if session.data.fewest_to_hold_out and not session.data.has_validation and trainer.is_global_zero:
                log.warning("There are too few new rows to validate on, so the probabilities will not be calibrated")
            return
        limits = [session.config[name] for name in ("calibration_folds", "trainer.max_steps", "trainer.max_epochs")]
        settings = ranks.on_first(lambda: (record := session.run.record()) and record.settings)
        key = files.digest([limits, settings and [settings.values, settings.checksums, settings.stages]])
        self._result = ranks.on_first(lambda: files.read_json(path, "folds") if path.exists() else {})
        if self._result.get("key") != key or "held_out" not in self._result:
            earlier = self._result.get("earlier", float(pl_module.readout.temperature))  # that of the base, or 1
            self._result = {"key": key, "earlier": earlier} | self._cross_validate(count, earlier)
            ranks.on_first(lambda: files.write_json(path, self._result))
        pl_module.cross_validated = HeldOut.of_table(torch.tensor(self._result["held_out"], dtype=torch.float64))

    def _cross_validate(self, count: int, earlier: float) -> dict[str, Any]:
        session, folds = self._session, self._session.config["calibration_folds"]
        scored: list[Scored] = []
        before: Grades = {}
        after: Grades = {}
        curves, outcomes, rows = [], [], 0
        for place in range(count):
            if ranks.is_first():
                log.info(f"Cross-validating, to calibrate: {counted(count - place, 'fold')} to go")
            with quiet(), session.scratch() as other:
                other.data.fold = Fold(place, folds, _seen(session))
                other.trainer.fit(other.model, datamodule=other.data)
            [grader] = trainers.callbacks_of(other.trainer, BeforeAndAfter)
            assert isinstance(other.model, Decider)
            scored += other.model.validated
            outcomes += [(outcome, float(other.model.readout.temperature)) for outcome in other.model.outcomes]
            rows += sum(len(loader.split) for loader in other.data.val_dataloader())
            curves.append(grader.verdict.losses if grader.verdict else [])
            for grades, more in ((before, grader.before), (after, grader.after)):
                grades |= {name: grades.get(name, []) + counts for name, counts in more.items()}
        validation = Validation(scored)
        fitted = validation.refitted(earlier, rows) if scored else None
        metrics = metrics_of(validation.outcomes(fitted or earlier)) if scored else {}
        assert isinstance(session.model, Decider)
        temperature = fitted * session.model.readout.sharpening(folds / (folds - 1)) if fitted else earlier
        verdict = Verdict(changes_of(before, after), rows, "folds", np.mean(curves, 0).tolist(), True)
        held_out = HeldOut.of([(outcome, own / (fitted or earlier)) for outcome, own in outcomes]).table().tolist()
        return {"temperature": temperature, "metrics": metrics, "verdict": asdict(verdict), "held_out": held_out}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Only now has a sharded run loaded its checkpoint."""
        if self._result:
            pl_module.readout.temperature.fill_(self._result["temperature"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._result:
            metrics = self._result["metrics"] | {"temperature": self._result["temperature"]}
            trainers.write_metrics(trainer, {f"valid/{n}": value for n, value in metrics.items()}, trainer.global_step)
