"""A language model's loss on each row, and its greedy answer."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from stagelm import progress
from stagelm.batch import Batch, Example
from stagelm.cli.arguments import placing
from stagelm.cli.evaluate import preferences
from stagelm.cli.evaluate.reading import Input, TestRow, shown
from stagelm.cli.generate import with_system
from stagelm.datamodules.tokens.encoding import Encoder
from stagelm.datamodules.tokens.masking import Masking
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.evaluation.metrics import Metric
from stagelm.generation import Generator
from stagelm.generation.answers import Answer
from stagelm.models.log_probs import log_probs
from stagelm.reading.conversation import Conversation
from stagelm.reading.rows import Passage, batched
from stagelm.tokenization.decoding import decode

log = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = 256
_TOKENS_AT_ONCE = 2048
_READ_AHEAD = 2048  # prompts are sorted by length within this many rows


def answer(
    name: str,
    base: str | None,
    inputs: Sequence[Input],
    metrics: Sequence[Sequence[Metric]],
    schema: Mapping[str, Any] | None,
    arguments: Namespace,
) -> list[Entry]:
    generator = Generator(
        name,
        arguments.device,
        False,
        arguments.trust_remote_code,
        base=base,
        json_schema=schema,
        dtype=arguments.dtype,
        **placing(arguments),
    )
    entries: list[Entry] = []
    for own, wanted in zip(inputs, metrics, strict=True):
        if own.has_sides:
            entries.append(preferences.ranked(name, generator, own, arguments))
            continue
        rows = [_with_system(row, arguments.system) for row in own.rows]
        entry = Entry(name, {row.key: _unanswered(row, own, generator) for row in rows if row.conversation})
        if any(metric.name != "loss" for metric in wanted):
            _generate(generator, [row for row in rows if row.expected is not None], own, entry, arguments)
        entries.append(entry)
        if any(metric.name == "loss" for metric in wanted):
            _add_losses(generator, rows, own, entry, min(arguments.max_length, generator.context))
    return entries


def _with_system(row: TestRow, system: str | None) -> TestRow:
    content = with_system(row.conversation, system) if row.conversation else None
    return replace(row, parsed=replace(row.parsed, content=content)) if isinstance(content, Conversation) else row


def _unanswered(row: TestRow, own: Input, generator: Generator) -> Answer:
    assert row.conversation
    fields = row.parsed.row.value if isinstance(row.parsed.row.value, dict) else {}
    expected, chat = row.expected, generator.chat
    if expected is not None and "tool_calls" in row.conversation.messages[-1]:  # as this model would write them
        whole = chat.guard(row.conversation)
        try:
            written = chat.answer_text(whole, chat.prompt_text(whole.before(-1)))
            expected = written.removesuffix(chat.end).removesuffix(chat.call_end)
        except BadRowError as error:
            raise StagelmError(printable(f"{own.name}:{row.key[0]}: {error}")) from error
    expected = expected and _without_reasoning(generator, expected)
    return Answer(shown(row.conversation), expected, "", file=own.name, line=row.key[0], metadata=fields)


def _without_reasoning(generator: Generator, text: str) -> str:
    """It is the answer that is scored, not the way to it."""
    closer = next((own for own in (generator.chat.thought.closer, "</think>") if own in text), None)
    return text.partition(closer)[2].lstrip() if closer else text


def _generate(generator: Generator, rows: Sequence[TestRow], own: Input, entry: Entry, arguments: Namespace) -> None:
    prompts, longest = {}, max((row.expected or "" for row in rows), key=len, default="")
    limit = arguments.max_new_tokens or max(2 * len(generator.chat.text_ids(longest)), _LEAST_NEW_TOKENS)
    for row in rows:
        try:
            prompt = row.parsed.prompt(own.path.parent)
            generator.check(prompt)
            prompts[row.key] = prompt
        except BadRowError as error:
            entry.errors[row.key], entry.answers[row.key] = str(error), replace(entry.answers[row.key], has_ended=False)
    shortened, cut_off = [], []
    for keys in batched(iter(prompts), _READ_AHEAD):
        responses = generator.generate(
            [prompts[key] for key in keys], max_new_tokens=limit, batch_size=arguments.batch_size
        )
        for key, response in zip(keys, responses, strict=True):
            text, has_ended = _without_reasoning(generator, response.text), response.finish_reason == "stop"
            entry.answers[key] = replace(entry.answers[key], generated=text, has_ended=has_ended)
            shortened += [key] * response.prompt_cut
            cut_off += [key] * (not has_ended)
    for cause in dict.fromkeys(entry.errors.values()):
        own.name_rows([key for key in entry.errors if entry.errors[key] == cause], f"counted as wrong, since {cause}")
    own.name_rows(shortened, "with a prompt that was shortened to fit the model's context")
    own.name_rows(cut_off, f"with an answer that was cut off, by --max_new_tokens {limit} or the model's context")


def _add_losses(generator: Generator, rows: Sequence[TestRow], own: Input, entry: Entry, max_length: int) -> None:
    model, adapter = generator.model, generator.adapter
    adapter.probe(model)
    for chunk in progress.shown(
        _chunks(_examples(generator, rows, own, entry, max_length)), "Measuring the loss", "batches"
    ):
        batch = Batch.from_examples([example for _, example in chunk]).to(model.device)
        with torch.no_grad():
            parts = log_probs(adapter, model, batch).cpu().double().split(batch.label_counts.tolist())
        for (key, _), part in zip(chunk, parts, strict=True):
            before = entry.answers[key]
            entry.answers[key] = replace(before, loss=before.loss - float(part.sum()), labels=before.labels + len(part))


def _examples(
    generator: Generator, rows: Sequence[TestRow], own: Input, entry: Entry, max_length: int
) -> Iterator[tuple[RowKey, Example]]:
    """As training would make them. Each window of a text file is a row of its own."""
    keys, windows = {id(row.parsed.row): row.key for row in rows}, 0
    changed: dict[str, list[RowKey]] = {}
    for encoded in Encoder(generator.chat, Masking(max_length, keep_prompts=True)).encode(row.parsed for row in rows):
        for remark in (remark for remark in encoded.remarks if remark.action not in ("ambiguous", "normalized")):
            what = (
                f"left out of the loss, since {remark.cause}"
                if encoded.sample is None
                else f"with {remark.action} for the loss"
            )
            changed.setdefault(what, []).append((remark.line, 0, ""))
        for sequence in encoded.sequences if encoded.sample else ():
            assert encoded.sample
            key, content = keys[id(encoded.sample.row)], encoded.sample.content
            if isinstance(content, Passage):
                key, windows = (sequence.line, windows, "") if content.spans_lines else key, windows + 1
                text = decode(generator.chat.tokenizer, sequence.tokens[1:]) if content.spans_lines else content.text
                entry.answers.setdefault(key, Answer(text, None, "", file=own.name, line=key[0]))
            yield key, sequence.as_example(own.path)
    for what, lines in changed.items():
        own.name_rows(lines, what)


def _chunks(examples: Iterator[tuple[RowKey, Example]]) -> Iterator[list[tuple[RowKey, Example]]]:
    chunk, size = [], 0
    for item in examples:
        chunk.append(item)
        size += len(item[1].tokens)
        if size >= _TOKENS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
