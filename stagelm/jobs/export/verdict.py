"""What rounding has cost an export, on the run's held-out rows and in the program that will run it."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.comparison import Entry
from stagelm.exporting import ollama, servers
from stagelm.exporting.gguf_model import GgufModel
from stagelm.generation.served import ServedModel
from stagelm.jobs import held_out, stored_data
from stagelm.jobs.boundary import quiet
from stagelm.jobs.evaluate import served
from stagelm.models.source import ModelSource
from stagelm.runs.run import Run

log = logging.getLogger(__name__)

_USUAL_ROWS, _USUAL_ROWS_OF_A_CLASSIFIER = 200, 1000
_FEWEST_TO_CHOOSE_BY = 50
_KEPT_WITHIN = 0.005


class Judge:
    """Without held-out rows it goes by training rows, which say less."""

    def __init__(self, source: ModelSource, run: Run | None, most_rows: int | None) -> None:
        self._source, self._is_asked, self._are_held_out = source, most_rows != 0, False
        self._scorer: held_out.Scorer | None = None
        if not (self._is_asked and run and run.config_file.is_file()):
            return
        try:
            with quiet():
                trained, held = held_out.rows_of(run, source)
                usual = _USUAL_ROWS_OF_A_CLASSIFIER if "decider" in source.record else _USUAL_ROWS
                self._rows, self._are_held_out = held_out.sample(held or trained, most_rows or usual), bool(held)
                self._scorer = held_out.Scorer(source, self._rows) if self._rows else None
        except stored_data.UNREADABLE as error:
            log.warning(printable(f"The rows of {run} could not be read: {error}", 400))

    @property
    def can_choose(self) -> bool:
        """Whether it could tell that a coarse type keeps the score."""
        return bool(self._scorer) and self._are_held_out and len(self._rows) >= _FEWEST_TO_CHOOSE_BY

    def keeps_score(self, format: str, dtype: str, output: Path, gguf: GgufModel | None = None) -> bool | None:
        """It says what the export has cost. None if that is not known."""
        if not self._scorer:
            if self._is_asked:
                log.info(f"What {dtype} costs is not known, since there are no rows of a run to score it on")
            return None
        try:
            with quiet():
                entry, program = self._entry(self._scorer, format, dtype, output, gguf)
                drop = self._scorer.drop(entry)
        except StagelmError as error:
            log.warning(f"What {dtype} costs is not known: {error}")
            return None
        rows = counted(len(self._rows), "held-out row" if self._are_held_out else "training row")
        log.info(f"{dtype} {drop}. That is on {rows}, in {program}.")
        return drop.value <= _KEPT_WITHIN + 1e-9

    def _entry(
        self, scorer: held_out.Scorer, format: str, dtype: str, output: Path, gguf: GgufModel | None
    ) -> tuple[Entry, str]:
        if format == "onnx":
            return scorer.entry(self._source.derived(output)), "onnxruntime"
        if not gguf:
            return scorer.entry(self._source.derived(output), dtype=dtype), "PyTorch"
        program = servers.PROGRAMS[format]
        has_tools = any(row.conversation and row.conversation.tools for row in scorer.file.rows)
        why_not = "" if servers.is_installed(format) else f", since {program} is not on the PATH"
        if gguf.is_for_chats and scorer.metric.name != "loss" and not (why_not or has_tools):
            try:
                return self._on_a_server(scorer, format, output, gguf), program
            except StagelmError as error:
                why_not = f", since {program} could not be used: {error}".rstrip(".")
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as folder:
            gguf.save_as_rounded(output if format == "gguf" else output / ollama.WEIGHTS, Path(folder))
            return scorer.entry(self._source.derived(Path(folder))), f"PyTorch with its weights{why_not}"

    def _on_a_server(self, scorer: held_out.Scorer, format: str, output: Path, gguf: GgufModel) -> Entry:
        texts = [text for answer in scorer.baseline.answers.values() for text in (answer.expected, answer.generated)]
        limit = 2 * len(gguf.chat.text_ids(max(filter(None, texts), key=len))) + 8
        prompt = len(gguf.chat.text_ids(max((answer.prompt for answer in scorer.baseline.answers.values()), key=len)))
        with servers.serving(format, output, 2 * prompt + limit + 512) as url:
            model = ServedModel(servers.NAME, url, system=scorer.options.system, reuse=None)
            options = replace(scorer.options, max_new_tokens=limit)
            return served.answer("", model, None, [scorer.file], [[scorer.metric]], options)[0]
