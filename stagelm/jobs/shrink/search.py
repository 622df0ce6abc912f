"""A bisection over smaller shapes. Each is cut out of the smallest so far that held, and trained again."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stagelm import files
from stagelm.errors import StagelmError, counted
from stagelm.evaluation import report
from stagelm.jobs import held_out
from stagelm.jobs.boundary import quiet
from stagelm.jobs.budget import clock
from stagelm.jobs.held_out import Row
from stagelm.jobs.shrink import results
from stagelm.jobs.shrink.results import Candidate
from stagelm.jobs.shrink.teaching import Teaching
from stagelm.models.source import ModelSource
from stagelm.models.weights import merged
from stagelm.runs.run import Run
from stagelm.shrinking import pruning, students
from stagelm.shrinking.students import Shape
from stagelm.training.steps import NotFiniteError

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_ROWS_OF_A_CLASSIFIER = 200, 3000
_SAMPLED_TOKENS = 12_000  # that pruning goes by
_SHARE_FOR_LABELLING = 0.15  # of the budget


class Search:
    def __init__(
        self, teacher: ModelSource, teaching: Teaching, rows: Sequence[Row], folder: Path, max_drop: float, end: float
    ) -> None:
        self._teacher, self._teaching, self._folder = teacher, teaching, folder
        self._max_drop, self._end = max_drop, end
        self._work, self._is_a_classifier = folder / "candidates", "decider" in teacher.record
        self._rows = held_out.sample(rows, _MOST_ROWS_OF_A_CLASSIFIER if self._is_a_classifier else _MOST_ROWS)
        self._candidates = results.read(folder)

    def run(self, name: str, title: str) -> None:
        """`name` is the teacher's in the table, and `title` that of the report."""
        teacher, teaching, self._title = self._teacher, self._teaching, title
        log.info(f"Scoring {name} on {counted(len(self._rows), 'held-out row')}")
        with quiet():
            self._scorer, began = held_out.Scorer(teacher, self._rows), time.monotonic()
            original = self._measured(name, teacher, began)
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
            results.write(self._folder, self._candidates, title)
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
        """With all its layers. Training takes three to four times as long as reading."""
        tokens = torch.tensor([token for text in self._teaching.samples(model, 512) for token in text] * 8)[:512]
        rows, times = tokens[: len(tokens) // 8 * 8].view(8, -1), []
        for _ in range(3):
            began = time.monotonic()
            self._model(input_ids=rows)
            times.append(time.monotonic() - began)
        return 3.5 * min(times) * self._teaching.computed_tokens / rows.numel()

    def _share(self, shape: Shape) -> float:
        """Of the work of the whole model."""
        _, blocks = pruning.blocks_of(self._model)
        width = shape.mlp_width / (pruning.mlp_width(self._model) or 1) if shape.mlp_width else 1
        return 0.05 + 0.95 * shape.layers / len(blocks) * (1 + 3 * width) / 4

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
        results.write(self._folder, candidates, self._title)
        if not best:
            raise StagelmError(
                f"Nothing was kept.\n{results.summary(candidates)}\nWith a new --output, try a larger --max_drop or "
                f"--budget, or --unlabelled rows. See the chart: {self._folder / report.NAME}"
            )
        winner, result = Run(self._place(best.name) / "run"), Run(self._folder, must_exist=False)
        with result.locked():
            result.adopt(winner, winner.config)
        for path in (
            winner.path,
            self._work / "trimmed",
            self._work / "teacher",
            *(self._place(one.name) for one in candidates[1:] if one is not best),
        ):
            files.remove(path)
        log.info(f"See the chart: {self._folder / report.NAME}")
