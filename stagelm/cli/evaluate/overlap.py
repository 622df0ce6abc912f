"""Which test rows a run was trained on. They are known by their prompt, whatever its letter case and white space."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from stagelm import progress
from stagelm.cli import config_files
from stagelm.cli.evaluate.reading import Input, shown
from stagelm.datamodules.tokens.decision_files import fields_of, read_rows
from stagelm.decisions.records import Columns, state_of
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.evaluation.comparison import Entry
from stagelm.models.source import ModelSource
from stagelm.reading.keys import Keys
from stagelm.reading.preferences import PreferenceKeys
from stagelm.reading.rows import Passage, Remark
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source, as_entries, find_sources

log = logging.getLogger(__name__)

_KEYS = ("prompt_key", "answer_key", "text_key", "prompt_template", "answer_template")


def mark(model: ModelSource, entries: Sequence[Entry], inputs: Sequence[Input]) -> None:
    is_a_decider = "decider" in model.record
    tested = [
        {key: _plain(answer.prompt) for key, answer in entry.answers.items()}
        if is_a_decider
        else {row.key: _plain(_prompt_of(row.parsed)) for row in own.rows}
        for entry, own in zip(entries, inputs, strict=True)
    ]
    wanted, found = {prompt for prompts in tested for prompt in prompts.values()} - {""}, set[str]()
    try:
        for source in _training_files(model):
            prompts = _states(source) if is_a_decider else _prompts(source)
            found.update(wanted.intersection(map(_plain, progress.shown(prompts, f"Reading {source.path.name}"))))
    except (StagelmError, AttributeError, LookupError, TypeError) as error:  # its config may be anything
        log.warning(printable(f"The test rows could not be compared with the training data of {model.run}: {error}"))
    for entry, own, prompts_by_key in zip(entries, inputs, tested, strict=True):
        entry.trained_on = {key for key, prompt in prompts_by_key.items() if prompt in found}
        own.name_rows(entry.trained_on, f"also in the training data of {entry.model}, which flatters its scores")


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _training_files(model: ModelSource) -> Iterator[Source]:
    """Those that the run's config names, and that its record shows it to have trained on."""
    assert model.run
    data: dict[str, Any] = config_files.of_run(model.run)["data"]["init_args"]
    used, seen = (
        {file["sha256"]: file["name"] for file in model.record["data"] if file["use"] == "train"},
        set[Source](),
    )
    for stage in data.get("stages") or [{}]:
        named = stage if any(map(stage.get, _KEYS)) else data
        keys = (
            Columns(**model.record["decider"]["columns"]) if "decider" in model.record else Keys(*map(named.get, _KEYS))
        )
        if model.record.get("module") == "PreferenceLM":
            keys = PreferenceKeys(
                **vars(keys), **{side: data.get(f"{side}_key") for side in ("chosen", "rejected", "label")}
            )
        for entry in as_entries(stage.get("train") or data.get("train"), "train"):
            seen.update(find_sources(entry, "train", keys, data.get("encoding")))
    hashes = {source: source.sha256() for source in seen}
    yield from (source for source in seen if hashes[source] in used)
    changed = [name for checksum, name in used.items() if checksum not in hashes.values()]
    if changed:
        raise StagelmError(f"{', '.join(changed)} has changed since")


def _prompt_of(parsed: Parsed) -> str:
    """With the media, since many rows may ask the same of different images."""
    if isinstance(parsed.content, Passage):
        return "" if parsed.content.spans_lines else parsed.content.text
    return shown(parsed.content) + "".join(item.name for item in parsed.content.media)


def _prompts(source: Source) -> Iterator[str]:
    if isinstance(source.keys, PreferenceKeys):
        return (_prompt_of(sides[0]) for sides in source.preferences() if not isinstance(sides, Remark))
    return (_prompt_of(entry) for entry in source.samples(answered=False) if not isinstance(entry, Remark))


def _states(source: Source) -> Iterator[str]:
    assert isinstance(source.keys, Columns)
    for row in read_rows(source):
        with suppress(BadRowError):
            if not isinstance(row, Remark):
                yield state_of(fields_of(row, source), source.keys)
