"""The rows that smaller models learn from, and those that they are chosen on."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from stagelm.datamodules.stages import DataSetting
from stagelm.decisions.columns import Columns
from stagelm.errors import StagelmError, counted
from stagelm.jobs import held_out, overlap, stored_data
from stagelm.jobs.boundary import quiet
from stagelm.jobs.budget import clock
from stagelm.jobs.fit import fit
from stagelm.jobs.held_out import Row
from stagelm.jobs.shrink.results import ENOUGH_ROWS
from stagelm.models.source import ModelSource
from stagelm.reading.sources import as_entries, find_sources
from stagelm.runs.run import Run

log = logging.getLogger(__name__)

_FEWEST_ROWS, _WANTED_ROWS = 20, 400  # to choose on
_MOST_HELD_OUT = 0.2


@dataclass(frozen=True)
class Rows:
    trained: list[Row]
    held_out: list[Row]
    unlabelled: list[Row]

    @classmethod
    def of(cls, run: Run, model: ModelSource, valid: DataSetting, unlabelled: DataSetting) -> "Rows":
        with quiet():
            trained, own = held_out.rows_of(run, model)
        if not trained:
            raise StagelmError(f"{run} has learned plain text alone, and so has no task's score to hold.")
        seen = {row.key for row in trained} | overlap.trained_prompts(run.config.get("model.base")).keys
        unseen = [row for row in (own if valid is None else _read(valid, "valid", run, model)) if row.key not in seen]
        more = [] if unlabelled is None else _read(unlabelled, "unlabelled", run, model)
        keys = {row.key for row in unseen}  # or a student would learn the teacher's answers to them
        return cls(trained, unseen, [row for row in more if row.key not in keys])

    @property
    def must_be_split_anew(self) -> bool:
        """Whether the run has too few held-out rows, and a new split would give at least twice as many."""
        had = len(self.held_out)
        return had < ENOUGH_ROWS and max(2 * had, _FEWEST_ROWS) <= _MOST_HELD_OUT * len(self.trained)

    def check(self, run: Run) -> None:
        if len(self.held_out) < _FEWEST_ROWS:
            raise StagelmError(
                f"There are {counted(len(self.held_out), 'labelled row')} that {run} was not trained on, and choosing "
                f"takes at least {_FEWEST_ROWS}. Give more as --valid FILE."
            )


def refuse_too_little_time(run: Run, seconds: float) -> None:
    """To train the run again, with as long left for the search."""
    needed = run.training_seconds
    if 2 * needed > seconds:
        raise StagelmError(
            f"The budget is too small: {run} has too few held-out rows to choose on, and training it again without "
            f"more of them takes about {clock(needed)}. Give --budget {math.ceil(3 * needed / 60)}m or more, or "
            f"labelled rows that it has not seen as --valid FILE."
        )


def trained_again(run: Run, model: ModelSource, rows: Rows, folder: Path) -> Run:
    """With the run's settings, but without enough of its rows to choose on."""
    share = min(round(_WANTED_ROWS / len(rows.trained), 4), _MOST_HELD_OUT)
    log.info(f"{run} has too few held-out rows to choose on, so it is trained again without {share:.0%} of its rows")
    settings = {"run_dir": str(folder), "calibration_folds": 0, "verdict.rows": 0, "trainer.logger": False}
    settings |= {"data.holdout": share, "data.valid": None, "data.test": None}
    settings |= {"trainer.devices": 1, "trainer.num_nodes": 1, "trainer.strategy": "auto"}
    with quiet():
        return fit([run, settings], trust_remote_code=model.trusts_code)


def _read(given: DataSetting, name: str, run: Run, model: ModelSource) -> list[Row]:
    keys = Columns() if "decider" in model.record else stored_data.training_keys(run)
    sources = [source for entry in as_entries(given, name) for source in find_sources(entry, f"--{name}", keys, None)]
    rows = [row for source in sources for row in held_out.read(source, model, labelled=name == "valid")]
    if not rows:
        raise StagelmError(f"--{name} has no row that can be read as those of {run} were. Try it with stagelm inspect.")
    return rows
