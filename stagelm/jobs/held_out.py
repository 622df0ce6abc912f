"""A run's own rows, and how other forms of its model score on them beside it."""

import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from stagelm.decisions.columns import Columns
from stagelm.decisions.reader import read_rows
from stagelm.decisions.records import state_of
from stagelm.evaluation.comparison import Comparison, Entry, most_telling
from stagelm.evaluation.metrics import Metric
from stagelm.evaluation.results import as_decimal, formatted, is_higher_better, is_share
from stagelm.evaluation.scores import Score
from stagelm.jobs import folds, stored_data
from stagelm.jobs.evaluate import default_metrics, entries_of
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input, TestRow, read_inputs
from stagelm.lightning_modules import Decider
from stagelm.models.source import ModelSource
from stagelm.reading.keys import PreferenceKeys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source
from stagelm.reading.twins import key_of, prompt_key
from stagelm.runs.run import Run

_NOT_THE_TASKS_OWN = ("macro_f1", "json", "repetition", "reward_accuracy")


class Row(NamedTuple):
    key: int  # the same for its twins
    content: Any  # a table's `TableRow`, or else `Parsed`
    source: Source


def rows_of(run: Run, model: ModelSource) -> tuple[list[Row], list[Row]]:
    """Those that it was trained on, and those that were held out. Of a preference, the better side."""
    data = stored_data.datamodule_of(run)
    is_a_decider = "decider" in model.record
    module: LightningModule = (
        Decider(str(model.folder), trust_remote_code=model.trusts_code)
        if is_a_decider
        else stored_data.WithTokenizer(model.tokenizer)
    )
    data.trainer, data.is_quiet = Trainer(accelerator="cpu", devices=1, barebones=True), True
    data.trainer.strategy.connect(module)
    os.environ["PL_GLOBAL_SEED"] = str(int(run.config["seed_everything"]))  # which chose the held-out rows
    data.fewest_to_hold_out = folds.MOST_ROWS if is_a_decider else 0  # where the run has stored no share
    trained_files = list(stored_data.training_files(run))  # it refuses any that has changed
    data.setup("validate")
    stages = [data.loaders_of(stage.number) for stage in data.stage_files]
    trained = {key for train, *_ in stages for key in train.split.row_keys().tolist()}
    held_out = {key for valid in stages[-1][1] for key in valid.split.row_keys().tolist()} - trained
    rows = [row for source in sorted(trained_files, key=lambda s: s.path) for row in read(source, model)]
    given = [row for source in data.stage_files[-1].valid for row in read(source, model)]
    return [row for row in rows if row.key in trained], [row for row in given or rows if row.key in held_out]


def read(source: Source, model: ModelSource, labelled: bool = True) -> Iterator[Row]:
    if "decider" in model.record:
        columns = Columns(**model.record["decider"]["columns"])
        rows: Iterator[Any] = read_rows(
            replace(source, keys=columns),
            lambda found: Row(prompt_key(state_of(found.fields, columns)), found, source),
            labelled,
        )
        return (row for row in rows if not isinstance(row, Notice))
    if isinstance(source.keys, PreferenceKeys):
        rows = (sides[0] for sides in source.preferences() if isinstance(sides, list) and not sides[0].is_rejected)
    else:
        rows = source.samples() if labelled else source.prompts()
    return (Row(key_of(row.content), row, source) for row in rows if not isinstance(row, Notice))


def sample(rows: Sequence[Any], count: int) -> list[Any]:
    return [rows[i] for i in sorted(random.Random(0).sample(range(len(rows)), min(count, len(rows))))]


@dataclass(frozen=True)
class Drop:
    """A score beside that of the run, on the same rows."""

    metric: str
    before: float
    score: Score
    p_value: float | None

    @property
    def value(self) -> float:
        """Below 0 for a gain."""
        return (self.before - self.score.value) * (1 if is_higher_better(self.metric) else -1)

    def __str__(self) -> str:
        size = abs(self.value)
        amount = f"{as_decimal(100 * size, 2)} points" if is_share(self.metric) else as_decimal(size)
        cost = f"{'costs' if self.value > 0 else 'gains'} {amount}" if size > 1e-9 else "costs nothing"
        noise = ", which is within noise" if size > 1e-9 and (self.p_value or 0) >= 0.05 else ""
        before, after = (formatted(self.metric, value) for value in (self.before, self.score.value))
        return f"{cost}{noise}: {self.metric} is {after}, and the run's {before}"


class Scorer:
    """By the task's own metric."""

    def __init__(self, model: ModelSource, rows: Sequence[Row]) -> None:
        self._model, self.options = model, Options(system=model.record.get("system"))
        if "decider" in model.record:
            [self.file] = read_inputs([row.content.fields for row in rows], self.options, [model])
        else:
            tests = [TestRow((row.content.row.line, i, ""), row.content) for i, row in enumerate(rows)]
            self.file = Input(rows[0].source.path.name, rows[0].source, tests)
        suited = default_metrics(self.file, [model], self.options)
        is_multi_label = model.record.get("decider", {}).get("columns", {}).get("multi_label")
        left_out = ("accuracy",) if is_multi_label else _NOT_THE_TASKS_OWN
        self.metric: Metric = most_telling([m for m in suited if m.name not in left_out])[0]

    @cached_property
    def baseline(self) -> Entry:
        return self.entry(self._model)

    def entry(self, model: ModelSource, **options: Any) -> Entry:
        return entries_of(str(model), model, [self.file], [[self.metric]], replace(self.options, **options))[0]

    def drop(self, entry: Entry) -> Drop:
        """A loss is over the run's tokens, so that another vocabulary is judged by the same texts."""
        known = self.baseline.answers
        answers = {key: replace(a, labels=known[key].labels) for key, a in entry.answers.items() if key in known}
        before, after = Comparison("", [self.baseline, replace(entry, answers=answers)], [self.metric], 0).results
        return Drop(self.metric.name, before.score.value, after.score, after.p_value)
