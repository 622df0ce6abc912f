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
from stagelm.buckets.mirror import place_of
from stagelm.buckets.urls import is_url
from stagelm.cli.draft_report import DraftReport
from stagelm.cli.terminal import show
from stagelm.errors import BadRowError, StagelmError, at_least, counted, printable
from stagelm.generation import Generator, Response, Sampling
from stagelm.generation.generator import Prompt
from stagelm.generation.json_schema import read_schema
from stagelm.generation.labelling import Labelling
from stagelm.generation.served import PREFIX, ServedModel, is_served
from stagelm.generation.stop_texts import Stop, unescaped
from stagelm.jobs.boundary import job, use_threads
from stagelm.media import TYPES
from stagelm.models.cards import public_name
from stagelm.models.folders import Record
from stagelm.models.source import absolute_name
from stagelm.reading.generated import LABELLED_BY
from stagelm.reading.json_values import as_written
from stagelm.reading.keys import OF_A_STAGE, Keys
from stagelm.reading.rows import Notice, batched
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source, find_sources

log = logging.getLogger(__name__)

_READ_AHEAD = 2048  # prompts are sorted by length within this many rows
_ROWS_TRIED = 5
CUT_NOTICE = "the prompt was shortened to fit the model's context"
CUT_OFF = "the answer was cut off, by --max_new_tokens or by the model's context"
_OF_A_SERVER = ("base_url", "timeout", "reuse")


class Answerer:
    """A model, with what the flags of `generate` and `chat` say of how it is to answer."""

    generator: Any  # a `Generator` or a `ServedModel`

    def __init__(
        self,
        run: str,
        stop: Stop = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        threads: int | None = None,
        json_schema: str | None = None,
        labels: list[str] | None = None,
        **options: Any,
    ) -> None:
        at_least(1, max_new_tokens=max_new_tokens)
        use_threads(threads)
        if labels and (json_schema or stop or options.get("raw")):
            raise StagelmError("--labels decides the whole answer. Leave --json_schema, --stop and --raw out.")
        self.stop, self.max_new_tokens, self.is_served = unescaped(stop), max_new_tokens, is_served(run)
        if seed is None:  # a served model's answers are asked for once, and so need the same seed each time
            seed = 0 if self.is_served else secrets.randbits(32)
        drawing = (options.pop(name, None) for name in ("temperature", "top_k", "top_p"))
        self.sampling = Sampling(*drawing, seed=seed)  # type: ignore[misc]
        self.labelling = Labelling(labels) if labels else None
        options["json_schema"] = read_schema(Path(json_schema)) if json_schema else None
        if self.labelling:
            options |= {"json_schema": self.labelling.schema, "system": self.labelling.system(options.get("system"))}
        of_a_server = {name: options.pop(name) for name in _OF_A_SERVER if name in options}
        for name in options.keys() - {"json_schema", "system"} if self.is_served else of_a_server:
            raise StagelmError(f"--{name} does not apply to a {'served' if self.is_served else 'local'} model.")
        if self.is_served:
            self.generator = ServedModel(run, of_a_server.pop("base_url", None), **options, **of_a_server)
            self.name, self.record = PREFIX + public_name(run.removeprefix(PREFIX)), Record()
        else:
            self.generator = Generator(run, **options)
            folder = place_of(run) if is_url(run) else run
            self.name, self.record = public_name(absolute_name(folder)), self.generator.source.record

    def answer(self, prompts: list[Prompt], batch_size: int | None = None, first_index: int = 0) -> list[Response]:
        prompts = list(map(self.labelling.instructed, prompts)) if self.labelling else prompts
        responses = self.generator.generate(
            prompts, self.sampling, self.max_new_tokens, batch_size, first_index, self.stop
        )
        return list(map(self.labelling.unwrapped, responses)) if self.labelling else responses

    def added(self, outcome: Response | Notice) -> dict[str, Any]:
        """To a row. What a server has not finished is kept apart, so that no program takes it for an answer."""
        key = "label" if self.labelling else "response"
        if isinstance(outcome, Notice):
            return {key: None, "line": outcome.line, "error": outcome.cause}
        added = {key: outcome.text, "finish_reason": outcome.finish_reason, LABELLED_BY: self.name}
        if outcome.error or (self.labelling and outcome.finish_reason != "stop"):
            return added | {key: None, "error": outcome.error or CUT_OFF, "partial_response": outcome.text}
        return added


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
    sources = find_sources(str(input), "--input", keys, encoding) if prompt is None else []
    answerer = Answerer(**options)
    try:
        if prompt is None:
            _answer_files(sources, answerer, batch_size, one_at_a_time="draft" in options)
        else:
            _answer_prompt(prompt, answerer)
    finally:
        if answerer.is_served:
            log.info(printable(f"{answerer.name} {answerer.generator.usage}"))


def _answer_prompt(prompt: str, answerer: Answerer) -> None:
    report = DraftReport()
    with report.timing() as made:
        made += answerer.answer([prompt])
    [response] = made
    if response.finish_reason not in ("stop", "length"):
        raise StagelmError(f"There is no answer, since {response.error}.")
    show(response.text)
    report.log()
    if response.prompt_cut:
        log.warning(f"Note: {CUT_NOTICE}")
    if response.finish_reason == "length" and not answerer.generator.raw:
        log.warning(f"Note: {CUT_OFF}")


def _answer_files(sources: list[Source], answerer: Answerer, batch_size: int | None, one_at_a_time: bool) -> None:
    """One line of output for each row, bad ones too, so that the two files stay side by side."""
    entries = ((file, entry) for file in sources for entry in _read(file, answerer.record))
    rows = failed = answered = 0
    has_answers = False
    report, read_ahead = DraftReport(), 1 if one_at_a_time else max(batch_size or 0, _READ_AHEAD)
    for chunk in batched(progress.shown(entries, "Answering"), read_ahead):
        prompts = [_prompt_or_fault(entry, s.path.parent, answerer.generator) for s, entry in chunk]
        usable = [prompt for prompt in prompts if not isinstance(prompt, Notice)]
        with report.timing() as made:
            made += answerer.answer(usable, batch_size, answered)
        responses = iter(made)
        for (source, entry), prompt in zip(chunk, prompts, strict=True):
            outcome = prompt if isinstance(prompt, Notice) else next(responses)
            for warning in _warnings(entry, outcome):
                log.warning(printable(f"{source.path}:{warning}"))
            print(as_written(with_added(_as_it_was(entry), answerer.added(outcome))), flush=True)
        failed += len(chunk) - sum(response.finish_reason != "error" for response in made)
        rows, answered = rows + len(chunk), answered + len(usable)
        has_answers |= any(not response.error for response in made)
    report.log()
    failed = failed if has_answers else rows
    if failed or not rows:
        again = " The same command asks for those alone." if answerer.is_served else ""
        raise StagelmError(
            f"{counted(failed, 'row')} of {rows:,} could not be answered.{again}" if rows else "No prompts."
        )


def _warnings(entry: Parsed | Notice, outcome: Response | Notice) -> Iterator[str]:
    """Each begins with the row's line."""
    if isinstance(outcome, Notice):
        yield f"{outcome.line}: {outcome.cause}"
    elif isinstance(entry, Parsed):
        for kind in sorted(set(entry.ignored_keys) & set(TYPES)):
            yield f'{entry.row.line}: its "{kind}" is not used, since it has no <{kind}>'
        if outcome.prompt_cut:
            yield f"{entry.row.line}: {CUT_NOTICE}"
        if outcome.error:
            yield f"{entry.row.line}: {outcome.error}"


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


def _as_it_was(entry: Parsed | Notice) -> dict[str, Any]:
    value = {} if isinstance(entry, Notice) else entry.row.value
    return value if isinstance(value, dict) else {"messages": value}


def with_added(row: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A key that the row has is renamed, not overwritten."""
    row = dict(row)
    for key in added.keys() & row.keys():
        moved = key
        while moved in row:
            moved = f"input_{moved}"
        row[moved] = row.pop(key)
    return row | added
