"""Which prompts a model was trained on, so that no score passes off remembered rows as new ones."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stagelm import progress
from stagelm.buckets import mirror
from stagelm.buckets.urls import is_url
from stagelm.decisions.columns import Columns
from stagelm.decisions.reader import read_rows
from stagelm.decisions.records import state_of
from stagelm.errors import printable
from stagelm.jobs import stored_data
from stagelm.models import folders
from stagelm.reading.keys import PreferenceKeys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source
from stagelm.reading.twins import TrainedPrompts, key_of, prompt_key
from stagelm.runs.run import Run

log = logging.getLogger(__name__)


def trained_prompts(model: object) -> TrainedPrompts:
    """Of a run or a model folder. What was not trained here, such as a base from the hub, adds nothing."""
    found, visited, model = TrainedPrompts(), set[Path](), _as_it_lies_here(model)
    try:
        while isinstance(model, str | Path | Run) and Path(model).is_dir() and Path(model).resolve() not in visited:
            visited.add(Path(model).resolve())
            folder = folders.model_folder(Path(model))
            record, run = folders.read_record(folder), Run.around(folder)
            if not run:  # an export does not say where its data is
                found.is_complete = not record
                break
            for source in stored_data.training_files(run):
                keys = (
                    _of_texts(source, Columns(**record["decider"]["columns"])) if "decider" in record else _of(source)
                )
                found.keys.update(progress.shown(keys, f"Reading {source.path.name}"))
            model = _as_it_lies_here(run.config.get("model.base"))
        found.is_complete &= not (isinstance(model, str) and Path(model).is_absolute() and not Path(model).exists())
    except stored_data.UNREADABLE as error:
        found.is_complete = False
        log.warning(printable(f"Not all rows could be compared with the training data of {model}: {error}", 500))
    return found


def _as_it_lies_here(model: object) -> object:
    """A URL may be a stranger's, so nothing is downloaded."""
    return str(mirror.place_of(str(model))) if is_url(model) else model


def _of(source: Source) -> Iterator[int]:
    if isinstance(source.keys, PreferenceKeys):
        return (key_of(sides[0].content) for sides in source.preferences() if not isinstance(sides, Notice))
    rows = () if source.kind == "text" else source.samples(answered=False)
    return (key_of(row.content) for row in rows if not isinstance(row, Notice))


def _of_texts(source: Source, columns: Columns) -> Iterator[int]:
    keys = read_rows(replace(source, keys=columns), lambda read: prompt_key(state_of(read.fields, columns)), False)
    return (key for key in keys if not isinstance(key, Notice))
