"""`shrink`: a bisection over smaller shapes. Each is cut out of the smallest so far that held, and trained again."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from stagelm import files
from stagelm.datamodules.stages import DataSetting
from stagelm.decisions.columns import Columns
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.errors import StagelmError, at_least, counted
from stagelm.evaluation import report
from stagelm.jobs import held_out, overlap, stored_data
from stagelm.jobs.boundary import job, quiet, use_threads
from stagelm.jobs.budget import as_seconds, clock
from stagelm.jobs.held_out import Row
from stagelm.jobs.shrink import results
from stagelm.jobs.shrink.results import Candidate
from stagelm.jobs.shrink.teaching import ClassifierTeaching, LanguageTeaching, Teaching
from stagelm.models.source import ModelSource
from stagelm.models.weights import merged
from stagelm.reading.sources import as_entries, find_sources
from stagelm.runs.run import Run
from stagelm.shrinking import pruning, students
from stagelm.shrinking.students import Shape
from stagelm.training.steps import NotFiniteError

log = logging.getLogger(__name__)

_FEWEST_ROWS, _MOST_ROWS, _MOST_ROWS_OF_A_CLASSIFIER = 20, 200, 3000
_SAMPLED_TOKENS = 4000  # that pruning goes by
_SHARE_FOR_LABELLING = 0.15  # of the budget


class ShrunkRun(Run):
    """The run of the smallest model that held."""

    @property
    def candidates(self) -> list[Candidate]:
        """As `candidates.json`: the size, speed and score of the original, and of each model that was tried."""
        return results.read(self.path)

    @property
    def summary(self) -> str:
        """The table that the command prints."""
        return results.summary(self.candidates)


@job()
def shrink(
    run: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str],
    max_drop: float = 0.01,
    budget: str | float | timedelta = "20m",
    unlabelled: DataSetting = None,
    valid: DataSetting = None,
    threads: int | None = None,
    base: str | None = None,
    trust_remote_code: bool = False,
) -> ShrunkRun:
    """Find the smallest model that scores nearly as well as a run, or go on with that search.

    If none does, the `StagelmError` has the table of those that were tried.

    Args:
        run: The finished run of a classifier, or of a language model that has learned from answers.
        output: A new folder, which becomes a run. It also gets `candidates.json` and `report.html`.
        max_drop: How much worse the task's score may be. 0.01 is one point.
        budget: Such as 90s, 10m or 1h30m; or a number of seconds.
        unlabelled: More texts or prompts, which the run labels for the smaller models.
        valid: Labelled rows to choose on, in place of the run's held-out ones.
        threads: CPU threads.
        base: For an adapter: where its base is now, if the two have been moved apart.
        trust_remote_code: Run the code that comes with the run or its base.
    """
    end = time.monotonic() + as_seconds(budget)
    at_least(0, max_drop=max_drop)
    use_threads(threads)
    original, folder = Run(run), Path(output).expanduser().resolve()
    teacher = ModelSource.named(original.path, trust_remote_code, base)
    _refuse_other_kinds(teacher)
    if max_drop >= 1:
        raise StagelmError(f"max_drop is {max_drop:g}, but one point is 0.01.")
    with quiet():
        trained, rows = held_out.rows_of(original, teacher)
    if not trained:
        raise StagelmError(f"{original} has learned plain text alone, and so has no task's score to hold.")
    seen = {row.key for row in trained} | overlap.trained_prompts(original.config.get("model.base")).keys
    rows = [
        row for row in (_read(valid, "valid", original, teacher) if valid is not None else rows) if row.key not in seen
    ]
    if len(rows) < _FEWEST_ROWS:
        raise StagelmError(
            f"{original} has {counted(len(rows), 'labelled row')} that it was not trained on, and choosing takes at "
            f"least {_FEWEST_ROWS}. Give more as --valid FILE, or train the run with --data.holdout 0.2."
        )
    more = [] if unlabelled is None else _read(unlabelled, "unlabelled", original, teacher)
    unseen = {row.key for row in rows}
    more = [row for row in more if row.key not in unseen]  # or a student would learn the teacher's answers to them
    with ExitStack() as undo:
        key = files.digest([teacher.record.get("checksums"), max_drop, [row.key for row in (*rows, *more)]])
        _claim(folder, key, undo)
        if Run(folder, must_exist=False).finished:
            log.info(f"The search in {output} has finished. To search again, set another --output.")
        else:
            kind = ClassifierTeaching if "decider" in teacher.record else LanguageTeaching
            teaching = kind(original, teacher, trained, more, valid, folder / "candidates")
            _Search(teacher, teaching, rows, folder, max_drop, end).run()
    return ShrunkRun(output)


def _refuse_other_kinds(teacher: ModelSource) -> None:
    record = teacher.record
    is_a_classifier = record.get("decider", {}).get("readout") == EncoderLayout.readout
    if not (is_a_classifier or record.get("module") in ("LoraLM", "TinyLM")) or teacher.adapter.media_types:
        raise StagelmError(
            f"shrink takes a run of the recipe classifier, or of a text model that has learned as with lora or tiny. "
            f"{teacher} is neither."
        )


def _read(given: DataSetting, name: str, run: Run, teacher: ModelSource) -> list[Row]:
    keys = Columns() if "decider" in teacher.record else stored_data.training_keys(run)
    sources = [source for entry in as_entries(given, name) for source in find_sources(entry, f"--{name}", keys, None)]
    rows = [row for source in sources for row in held_out.read(source, teacher, labelled=name == "valid")]
    if not rows:
        raise StagelmError(f"--{name} has no row that can be read as those of {run} were. Try it with stagelm inspect.")
    return rows


def _claim(folder: Path, key: str, undo: ExitStack) -> None:
    """A search goes on in its own folder."""
    mark = folder / "candidates" / key
    if not mark.exists():
        files.refuse_existing(folder, may_be_an_empty_folder=True)
        mark.parent.mkdir(parents=True)
    try:
        undo.enter_context(FileLock(mark.with_name(".lock"), timeout=0))
    except Timeout:
        raise StagelmError(f"Another process is searching in {folder}. Stop it, or set another --output.") from None
    mark.touch()


class _Search:
    def __init__(
        self, teacher: ModelSource, teaching: Teaching, rows: Sequence[Row], folder: Path, max_drop: float, end: float
    ) -> None:
        self._teacher, self._teaching, self._folder, self._max_drop, self._end = (
            teacher,
            teaching,
            folder,
            max_drop,
            end,
        )
        self._work, self._is_a_classifier = folder / "candidates", "decider" in teacher.record
        self._rows = held_out.sample(rows, _MOST_ROWS_OF_A_CLASSIFIER if self._is_a_classifier else _MOST_ROWS)
        self._candidates = results.read(folder)

    def run(self) -> None:
        teacher, teaching = self._teacher, self._teaching
        log.info(f"Scoring {teacher} on {counted(len(self._rows), 'held-out row')}")
        with quiet():
            self._scorer, began = held_out.Scorer(teacher, self._rows), time.monotonic()
            original = self._measured("the run", teacher, began)
            self._candidates = self._candidates or [original]
            used, trimmed = teaching.used_tokens(), self._work / "trimmed"
            if not trimmed.exists():
                students.save_trimmed(teacher, used, trimmed)
        self._model = merged(self._teacher.derived(trimmed))
        self._scoring_seconds, self._pace = original.seconds, self._seconds_for_an_epoch(self._teacher.derived(trimmed))
        shapes = students.shapes_for(self._model)
        if not self._candidates[1:]:
            self._refuse_too_little_time(shapes[len(shapes) // 2])
        log.info("Labelling texts for the smaller models")
        teaching.label(_SHARE_FOR_LABELLING * self._left)
        while (shape := self._next(shapes)) and self._try(shape, shapes):
            results.write(self._folder, self._candidates, f"Shrinking {teacher}")
        self._finish()

    @property
    def _left(self) -> float:
        return self._end - time.monotonic()

    def _open(self, shapes: list[Shape]) -> list[Shape]:
        """Those between the smallest that held and the largest that did not."""
        tried = {Shape(one.layers, one.mlp_width): one.holds for one in self._candidates[1:]}
        first = max((i + 1 for i, shape in enumerate(shapes) if tried.get(shape)), default=0)
        return shapes[first : next((i for i in range(first, len(shapes)) if shapes[i] in tried), len(shapes))]

    def _next(self, shapes: list[Shape]) -> Shape | None:
        """If time is running out and none has held, the model's own shape is the likeliest to."""
        found = self._open(shapes)
        middle = found[len(found) // 2] if found else None
        is_last = middle and self._left < self._seconds(middle, self._teaching.fewest_epochs) + self._seconds(
            shapes[0], 1
        )
        return shapes[0] if is_last and shapes[0] in found and self._candidates[1:] else middle

    # Time

    @torch.no_grad()
    def _seconds_for_an_epoch(self, model: ModelSource) -> float:
        """With all its layers. Training takes about four times as long as reading."""
        tokens = torch.tensor([token for text in self._teaching.samples(model, 512) for token in text] * 8)[:512]
        rows, times = tokens[: len(tokens) // 8 * 8].view(8, -1), []
        for _ in range(3):
            began = time.monotonic()
            self._model(input_ids=rows)
            times.append(time.monotonic() - began)
        return 4 * min(times) * self._teaching.tokens / rows.numel()

    def _share(self, shape: Shape) -> float:
        """Of the work of the whole model."""
        _, blocks = pruning.blocks_of(self._model)
        width = shape.mlp_width / (pruning.mlp_width(self._model) or 1) if shape.mlp_width else 1
        return 0.05 + 0.95 * shape.layers / len(blocks) * (1 + 2 * width) / 3

    def _seconds(self, shape: Shape, epochs: float) -> float:
        return self._share(shape) * (self._pace * (epochs + 0.5) + self._scoring_seconds)

    def _refuse_too_little_time(self, shape: Shape) -> None:
        needed = self._seconds(shape, self._teaching.fewest_epochs) / (1 - _SHARE_FOR_LABELLING)
        if needed > self._left:
            files.remove(self._work)
            raise StagelmError(
                f"The budget is too small: one smaller model takes about {clock(needed)} more, and {clock(self._left)} "
                f"are left. Give --budget {math.ceil(3 * needed / 60)}m or more."
            )

    # Candidates

    def _try(self, shape: Shape, shapes: list[Shape]) -> bool:
        """Whether there was time for it. It gets half of what is left, or nearly all if it is the last."""
        teaching, is_whole, began = self._teaching, shape == shapes[0], time.monotonic()
        share = 0.8 if len(self._open(shapes)) == 1 else 0.45
        epochs = (share * self._left - self._seconds(shape, 0)) / (self._share(shape) * self._pace)
        epochs = 1 if is_whole else min(max(epochs, teaching.fewest_epochs), teaching.most_epochs)
        expected = self._seconds(shape, teaching.planned(epochs, is_whole))
        if expected > self._left:
            log.info(f"The search ends here, since another candidate would take {clock(expected)}")
            return False
        name, best = f"candidate {len(self._candidates)}", results.best_of(self._candidates)
        folder, parent = (
            self._place(name),
            self._teacher.derived(self._place(best.name) / "run" if best else self._work / "trimmed"),
        )
        width = f", MLPs of {shape.mlp_width:,}" if shape.mlp_width else ""
        log.info(
            f"Training {name}: {counted(shape.layers, 'layer')}{width}; about {clock(expected)} of {clock(self._left)}"
        )
        files.remove(folder)
        with quiet():
            students.save_pruned(parent, shape, teaching.samples(parent, _SAMPLED_TOKENS), folder / "pruned")
            try:
                model = teaching.train(folder / "pruned", folder, epochs, is_whole).path
            except NotFiniteError as error:
                log.error(f"The search ends here: {error}")
                return False
            self._candidates.append(found := self._measured(name, self._teacher.derived(model), began))
        self._pace *= found.seconds / expected
        log.info(f"  {found.metric} {found.score:.4f}, which {'holds' if found.holds else 'does not hold'}")
        return True

    def _place(self, name: str) -> Path:
        return self._work / name.rpartition(" ")[2]

    def _measured(self, name: str, source: ModelSource, began: float) -> Candidate:
        scorer, model = self._scorer, merged(source)
        drop = scorer.drop(scorer.baseline if source is self._teacher else scorer.entry(source))
        sizes: list[Any] = [len(pruning.blocks_of(model)[1]), pruning.mlp_width(model), model.config.vocab_size]
        sizes += [model.num_parameters(), self._teaching.milliseconds(source, self._rows)]
        score, holds = drop.score, drop.value <= self._max_drop + 1e-9
        figures = drop.metric, score.value, score.low, score.high, score.rows, drop.value, holds
        return Candidate(name, *sizes, *figures, time.monotonic() - began)  # type: ignore[call-arg]

    def _finish(self) -> None:
        """The result keeps the models that it was trained from, as its base."""
        best, candidates = results.best_of(self._candidates), self._candidates
        results.write(self._folder, candidates, f"Shrinking {self._teacher}")
        if not best:
            raise StagelmError(
                f"Nothing was kept.\n{results.summary(candidates)}\nWith a new --output, try a larger --max_drop or "
                "--budget, or "
                f"--unlabelled rows. See the chart: {self._folder / report.NAME}"
            )
        winner, result = Run(self._place(best.name) / "run"), Run(self._folder, must_exist=False)
        with result.locked():
            result.adopt(winner, winner.config)
        for path in (
            winner.path,
            self._work / "trimmed",
            *(self._place(one.name) for one in candidates[1:] if one is not best),
        ):
            files.remove(path)
        log.info(f"See the chart: {self._folder / report.NAME}")
