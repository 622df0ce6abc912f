"""`stagelm generate`."""

import logging
import secrets
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from stagelm import progress
from stagelm.cli.arguments import placing
from stagelm.cli.draft_report import DraftReport
from stagelm.cli.terminal import show
from stagelm.errors import BadRowError, StagelmError, at_least, counted, printable
from stagelm.generation import Generator, Response, Sampling
from stagelm.generation.generator import Prompt
from stagelm.generation.json_schema import read_schema
from stagelm.media import TYPES
from stagelm.reading import unused_keys
from stagelm.reading.conversation import Conversation
from stagelm.reading.finding import find_files
from stagelm.reading.json_values import as_written
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Remark, batched
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)

_READ_AHEAD = 2048  # prompts are sorted by length within this many rows
_ROWS_TRIED = 5
CUT_NOTICE = "the prompt was shortened to fit the model's context"


def load(arguments: Namespace) -> tuple[Generator, Sampling]:
    at_least(1, threads=arguments.threads, max_new_tokens=arguments.max_new_tokens)
    seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
    sampling = Sampling(arguments.temperature, arguments.top_k, arguments.top_p, seed)
    disable_progress_bar()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    schema = read_schema(Path(arguments.json_schema)) if arguments.json_schema else None
    drafting = arguments.draft, arguments.draft_steps
    generator = Generator(
        arguments.run,
        arguments.device,
        arguments.raw,
        arguments.trust_remote_code,
        *drafting,
        arguments.base,
        schema,
        arguments.dtype,
        **placing(arguments),
    )
    if generator.raw and arguments.system:
        raise StagelmError("--system needs the chat template, but this model continues plain text. Add --no-raw.")
    return generator, sampling


def with_system(prompt: str | Conversation, system: str | None) -> Prompt:
    if system is None:
        return prompt
    if isinstance(prompt, str):
        prompt = Conversation([{"role": "user", "content": prompt}])
    if prompt.messages[0]["role"] == "system":
        return prompt
    return replace(prompt, messages=[{"role": "system", "content": system}, *prompt.messages])


def run(arguments: Namespace) -> None:
    if arguments.input is not None:
        _answer_file(arguments)
        return
    generator, sampling = load(arguments)
    report = DraftReport()
    with report.timing() as made:
        made += generator.generate(
            [with_system(arguments.prompt, arguments.system)], sampling, arguments.max_new_tokens
        )
    [response] = made
    show(response.text)
    report.log()
    if response.prompt_cut:
        log.warning(f"Note: {CUT_NOTICE}")
    if response.finish_reason == "length" and not generator.raw:
        log.warning("Note: the answer was cut off, by --max_new_tokens or by the model's context")


def _answer_file(arguments: Namespace) -> None:
    """One line of output for each row, bad ones too, so that the two files stay side by side."""
    at_least(1, batch_size=arguments.batch_size)
    keys = Keys.of(arguments)
    sources = [Source(path, keys, arguments.encoding) for path in find_files(arguments.input, "--input")]
    generator, sampling = load(arguments)
    entries = ((own, entry) for own in sources for entry in _read(_as_in_training(own, generator.prompt_template)))
    rows = failed = answered = 0
    report, read_ahead = DraftReport(), 1 if arguments.draft else max(arguments.batch_size or 0, _READ_AHEAD)
    for chunk in batched(progress.shown(entries, "Answering"), read_ahead):
        prompts = [_prompt_or_fault(entry, s.path.parent, generator, arguments.system) for s, entry in chunk]
        usable = [prompt for prompt in prompts if not isinstance(prompt, Remark)]
        with report.timing() as made:
            made += generator.generate(usable, sampling, arguments.max_new_tokens, arguments.batch_size, answered)
        responses = iter(made)
        for (source, entry), prompt in zip(chunk, prompts, strict=True):
            outcome = prompt if isinstance(prompt, Remark) else next(responses)
            for warning in _warnings(entry, outcome):
                log.warning(printable(f"{source.path}:{warning}"))
            print(as_written(_output_row(entry, outcome)), flush=True)
        rows, answered, failed = rows + len(chunk), answered + len(usable), failed + len(chunk) - len(usable)
    report.log()
    if failed or not rows:
        raise StagelmError(f"{counted(failed, 'row')} of {rows:,} could not be answered." if rows else "No prompts.")


def _warnings(entry: Parsed | Remark, outcome: Response | Remark) -> Iterator[str]:
    """Each begins with the row's line."""
    if isinstance(outcome, Remark):
        yield f"{outcome.line}: {outcome.cause}"
    elif isinstance(entry, Parsed):
        for kind in sorted(set(entry.ignored_keys) & set(TYPES)):
            yield f'{entry.row.line}: its "{kind}" is not used, since it has no <{kind}>'
        if outcome.prompt_cut:
            yield f"{entry.row.line}: {CUT_NOTICE}"


def _as_in_training(source: Source, template: str | None) -> Source:
    """With the run's prompt_template, if no key is chosen and the first rows have the columns that it needs."""
    if template is None or source.keys != Keys() or source.kind == "text":
        return source
    templated = replace(source, keys=Keys(prompt_template=template))
    with suppress(StagelmError):
        entries = (entry for entry in templated.prompts() if isinstance(entry, Parsed) or entry.action == "skipped")
        if any(isinstance(entry, Parsed) for entry in islice(entries, _ROWS_TRIED)):
            log.info(printable(f"Prompts are built as in training, by the prompt_template {template}"))
            return templated
    return source


def _read(source: Source) -> Iterator[Parsed | Remark]:
    looked_into = set[str]()
    for entry in source.prompts():
        if isinstance(entry, Parsed):
            for key in set(entry.ignored_keys) - looked_into:
                looked_into.add(key)
                if unused_keys.prose_in(entry, key):
                    log.warning(printable(f'{source.path}: the model does not see "{key}"; set --prompt_template'))
        if isinstance(entry, Remark) and entry.action != "skipped":
            log.info(printable(f"{source.path}:{entry.line}: {entry.action}: {entry.cause}"))
        else:
            yield entry


def _prompt_or_fault(entry: Parsed | Remark, folder: Path, generator: Generator, system: str | None) -> Prompt | Remark:
    if isinstance(entry, Remark):
        return entry
    try:
        prompt = entry.prompt(folder)
        if generator.raw and not isinstance(prompt, str) and len(prompt.messages) == 1 and not prompt.media:
            prompt = prompt.messages[0]["content"]
        complete = with_system(prompt, system)
        generator.check(complete)
    except BadRowError as error:
        return entry.row.remark("skipped", str(error))
    return complete


def _output_row(entry: Parsed | Remark, outcome: Response | Remark) -> dict[str, Any]:
    value = {} if isinstance(entry, Remark) else entry.row.value
    row = value if isinstance(value, dict) else {"messages": value}
    added: dict[str, Any]
    if isinstance(outcome, Remark):
        added = {"response": None, "line": outcome.line, "error": outcome.cause}
    else:
        added = {"response": outcome.text, "finish_reason": outcome.finish_reason}
    return with_added(row, added)


def with_added(row: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """A key of the row's own is renamed, not overwritten."""
    row = dict(row)
    for key in added.keys() & row.keys():
        moved = key
        while moved in row:
            moved = f"input_{moved}"
        row[moved] = row.pop(key)
    return row | added
