"""Which test rows a run was trained on. They are known by their prompt, whatever its letter case and white space."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from stagelm import progress
from stagelm.datamodules.tokens.decision_files import fields_of, read_rows
from stagelm.decisions.records import Columns, state_of
from stagelm.errors import BadRowError, printable
from stagelm.evaluation.comparison import Entry
from stagelm.jobs import stored_data
from stagelm.jobs.evaluate.reading import Input, shown
from stagelm.models.source import ModelSource
from stagelm.reading.preferences import PreferenceKeys
from stagelm.reading.rows import Notice, Passage
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source
from stagelm.runs.run import Run

log = logging.getLogger(__name__)


def mark(run: Run, model: ModelSource, entries: Sequence[Entry], inputs: Sequence[Input]) -> None:
    is_a_decider = "decider" in model.record
    tested = [
        {key: _plain(answer.prompt) for key, answer in entry.answers.items()}
        if is_a_decider
        else {row.key: _plain(_prompt_of(row.parsed)) for row in file.rows}
        for entry, file in zip(entries, inputs, strict=True)
    ]
    wanted, found = {prompt for prompts in tested for prompt in prompts.values()} - {""}, set[str]()
    try:
        for source in stored_data.training_files(run):
            prompts = (
                _states(source, Columns(**model.record["decider"]["columns"])) if is_a_decider else _prompts(source)
            )
            found.update(wanted.intersection(map(_plain, progress.shown(prompts, f"Reading {source.path.name}"))))
    except stored_data.UNREADABLE as error:
        log.warning(printable(f"The test rows could not be compared with the training data of {run}: {error}"))
    for entry, file, prompts_by_key in zip(entries, inputs, tested, strict=True):
        entry.trained_on = {key for key, prompt in prompts_by_key.items() if prompt in found}
        file.name_rows(entry.trained_on, f"also in the training data of {entry.model}, which flatters its scores")


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _prompt_of(parsed: Parsed) -> str:
    """With the media, since many rows may ask the same of different images."""
    if isinstance(parsed.content, Passage):
        return "" if parsed.content.spans_lines else parsed.content.text
    return shown(parsed.content) + "".join(item.name for item in parsed.content.media)


def _prompts(source: Source) -> Iterator[str]:
    if isinstance(source.keys, PreferenceKeys):
        return (_prompt_of(sides[0]) for sides in source.preferences() if not isinstance(sides, Notice))
    return (_prompt_of(entry) for entry in source.samples(answered=False) if not isinstance(entry, Notice))


def _states(source: Source, columns: Columns) -> Iterator[str]:
    for row in read_rows(replace(source, keys=columns)):
        with suppress(BadRowError):
            if not isinstance(row, Notice):
                yield state_of(fields_of(row, source), columns)
