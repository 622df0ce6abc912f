"""`stagelm generate`."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from stagelm import progress
from stagelm.cli.draft_report import DraftReport
from stagelm.cli.terminal import show
from stagelm.errors import BadRowError, StagelmError, at_least, counted, printable
from stagelm.generation import Generator, Response, Sampling
from stagelm.generation.generator import Prompt
from stagelm.generation.json_schema import read_schema
from stagelm.generation.stop_texts import Stop, unescaped
from stagelm.jobs.boundary import job, use_threads
from stagelm.media import TYPES
from stagelm.models.folders import Record
from stagelm.reading.json_values import as_written
from stagelm.reading.keys import OF_A_STAGE, Keys
from stagelm.reading.rows import Notice, batched
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source, find_sources

log = logging.getLogger(__name__)

_READ_AHEAD = 2048  # prompts are sorted by length within this many rows
_ROWS_TRIED = 5
CUT_NOTICE = "the prompt was shortened to fit the model's context"


class Answerer:
    """A generator, with what the flags of `generate` and `chat` say of how it is to answer."""

    def __init__(
        self,
        stop: Stop = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        threads: int | None = None,
        json_schema: str | None = None,
        **options: Any,
    ) -> None:
        at_least(1, max_new_tokens=max_new_tokens)
        use_threads(threads)
        self.stop, self.max_new_tokens = unescaped(stop), max_new_tokens
        drawing = (options.pop(name, None) for name in ("temperature", "top_k", "top_p"))
        self.sampling = Sampling(*drawing, seed=secrets.randbits(32) if seed is None else seed)  # type: ignore[misc]
        self.generator = Generator(json_schema=read_schema(Path(json_schema)) if json_schema else None, **options)


@job()
def run(
    prompt: str | None = None,
    input: str | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    **options: Any,
) -> None:
    at_least(1, batch_size=batch_size)
    keys = Keys.named(**{name: options.pop(name, None) for name in (*OF_A_STAGE, "ignore_keys")})
    if prompt is None:
        sources = find_sources(str(input), "--input", keys, encoding)
        _answer_files(sources, Answerer(**options), batch_size, one_at_a_time="draft" in options)
        return
    answerer = Answerer(**options)
    generator = answerer.generator
    report = DraftReport()
    with report.timing() as made:
        made += generator.generate([prompt], answerer.sampling, answerer.max_new_tokens, stop=answerer.stop)
    [response] = made
    show(response.text)
    report.log()
    if response.prompt_cut:
        log.warning(f"Note: {CUT_NOTICE}")
    if response.finish_reason == "length" and not generator.raw:
        log.warning("Note: the answer was cut off, by --max_new_tokens or by the model's context")


def _answer_files(sources: list[Source], answerer: Answerer, batch_size: int | None, one_at_a_time: bool) -> None:
    """One line of output for each row, bad ones too, so that the two files stay side by side."""
    generator = answerer.generator
    entries = ((file, entry) for file in sources for entry in _read(file, generator.source.record))
    rows = failed = answered = 0
    report, read_ahead = DraftReport(), 1 if one_at_a_time else max(batch_size or 0, _READ_AHEAD)
    for chunk in batched(progress.shown(entries, "Answering"), read_ahead):
        prompts = [_prompt_or_fault(entry, s.path.parent, generator) for s, entry in chunk]
        usable = [prompt for prompt in prompts if not isinstance(prompt, Notice)]
        with report.timing() as made:
            made += generator.generate(
                usable, answerer.sampling, answerer.max_new_tokens, batch_size, answered, answerer.stop
            )
        responses = iter(made)
        for (source, entry), prompt in zip(chunk, prompts, strict=True):
            outcome = prompt if isinstance(prompt, Notice) else next(responses)
            for warning in _warnings(entry, outcome):
                log.warning(printable(f"{source.path}:{warning}"))
            print(as_written(_output_row(entry, outcome)), flush=True)
        rows, answered, failed = rows + len(chunk), answered + len(usable), failed + len(chunk) - len(usable)
    report.log()
    if failed or not rows:
        raise StagelmError(f"{counted(failed, 'row')} of {rows:,} could not be answered." if rows else "No prompts.")


def _warnings(entry: Parsed | Notice, outcome: Response | Notice) -> Iterator[str]:
    """Each begins with the row's line."""
    if isinstance(outcome, Notice):
        yield f"{outcome.line}: {outcome.cause}"
    elif isinstance(entry, Parsed):
        for kind in sorted(set(entry.ignored_keys) & set(TYPES)):
            yield f'{entry.row.line}: its "{kind}" is not used, since it has no <{kind}>'
        if outcome.prompt_cut:
            yield f"{entry.row.line}: {CUT_NOTICE}"


def _as_in_training(source: Source, record: Record) -> Source:
    """With the run's prompt_template, if no key is chosen and the first rows have the columns that it needs."""
    assert isinstance(source.keys, Keys)
    keys, template = source.keys, record.get("prompt_template")
    source = replace(source, keys=replace(keys, ignore=(*keys.ignore, *record.get("ignore_keys", ()))))
    if template is None or keys.names_the_input or source.kind == "text":
        return source
    templated = replace(source, keys=replace(keys, prompt_template=template))
    with suppress(StagelmError):
        entries = (entry for entry in templated.prompts() if isinstance(entry, Parsed) or entry.action == "skipped")
        if any(isinstance(entry, Parsed) for entry in islice(entries, _ROWS_TRIED)):
            log.info(printable(f"Prompts are built as in training, by the prompt_template {template}"))
            return templated
    return source


def _read(source: Source, record: Record) -> Iterator[Parsed | Notice]:
    """A run's data has settled which columns it sees. For any other model, a column of text needs explaining."""
    named = set[str]()
    for entry in _as_in_training(source, record).prompts(stops_at_prose=not record):
        if isinstance(entry, Parsed) and (unused := [key for key in entry.ignored_keys if key not in named]):
            named.update(unused)
            log.info(printable(f"{source.path}: keys not used: {', '.join(unused)}", 300))
        if isinstance(entry, Notice) and entry.action != "skipped":
            log.info(printable(f"{source.path}:{entry.line}: {entry.action}: {entry.cause}"))
        else:
            yield entry


def _prompt_or_fault(entry: Parsed | Notice, folder: Path, generator: Generator) -> Prompt | Notice:
    if isinstance(entry, Notice):
        return entry
    try:
        prompt = entry.prompt(folder)
        if generator.raw and not isinstance(prompt, str) and len(prompt.messages) == 1 and not prompt.media:
            prompt = prompt.messages[0]["content"]
        generator.check(prompt)
    except BadRowError as error:
        return entry.row.notice("skipped", str(error))
    return prompt


def _output_row(entry: Parsed | Notice, outcome: Response | Notice) -> dict[str, Any]:
    value = {} if isinstance(entry, Notice) else entry.row.value
    row = value if isinstance(value, dict) else {"messages": value}
    added: dict[str, Any]
    if isinstance(outcome, Notice):
        added = {"response": None, "line": outcome.line, "error": outcome.cause}
    else:
        added = {"response": outcome.text, "finish_reason": outcome.finish_reason}
    return with_added(row, added)


def with_added(row: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A key that the row has is renamed, not overwritten."""
    row = dict(row)
    for key in added.keys() & row.keys():
        moved = key
        while moved in row:
            moved = f"input_{moved}"
        row[moved] = row.pop(key)
    return row | added
