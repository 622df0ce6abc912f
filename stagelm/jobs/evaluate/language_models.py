"""A language model's loss on each row, and its greedy answer."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stagelm.batch import Example
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.encoding.decoding import decode
from stagelm.encoding.masking import Masking
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.evaluation.metrics import Metric
from stagelm.generation import Generator
from stagelm.generation.answers import Answer
from stagelm.generation.generator import with_system
from stagelm.jobs.evaluate import preferences
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input, TestRow, shown
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.rows import Passage, batched

log = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = 256
_READ_AHEAD = 2048  # prompts are sorted by length within this many rows


def answer(
    name: str, model: ModelSource, inputs: Sequence[Input], metrics: Sequence[Sequence[Metric]], options: Options
) -> list[Entry]:
    generator = options.generator(model, options.json_schema)
    entries: list[Entry] = []
    for file, wanted in zip(inputs, metrics, strict=True):
        if file.has_sides:
            entries.append(preferences.ranked(name, generator, file, options))
            continue
        rows = [_with_system(row, options.system) for row in file.rows]
        entry = Entry(name, {row.key: _unanswered(row, file, generator) for row in rows if row.conversation})
        if any(metric.name != "loss" for metric in wanted):
            _generate(generator, [row for row in rows if row.expected is not None], file, entry, options)
        entries.append(entry)
        if any(metric.name == "loss" for metric in wanted):
            _add_losses(generator, rows, file, entry, min(options.max_length, generator.context))
    return entries


def _with_system(row: TestRow, system: str | None) -> TestRow:
    content = with_system(row.conversation, system) if row.conversation else None
    return replace(row, parsed=replace(row.parsed, content=content)) if isinstance(content, Conversation) else row


def _unanswered(row: TestRow, file: Input, generator: Generator) -> Answer:
    assert row.conversation
    fields = row.parsed.row.value if isinstance(row.parsed.row.value, dict) else {}
    expected, chat = row.expected, generator.chat
    if expected is not None and "tool_calls" in row.conversation.messages[-1]:  # as this model would write them
        whole = chat.guard(row.conversation)
        try:
            written = chat.answer_text(whole, chat.prompt_text(whole.before(-1)))
            expected = written.removesuffix(chat.end).removesuffix(chat.call_end)
        except BadRowError as error:
            raise StagelmError(printable(f"{file.name}:{row.key[0]}: {error}")) from error
    expected = expected and _without_reasoning(generator, expected)
    return Answer(shown(row.conversation), expected, "", file=file.name, line=row.key[0], metadata=fields)


def _without_reasoning(generator: Generator, text: str) -> str:
    """It is the answer that is scored, not the way to it."""
    closer = next((tag for tag in (generator.chat.thought.closer, "</think>") if tag in text), None)
    return text.partition(closer)[2].lstrip() if closer else text


def _generate(generator: Generator, rows: Sequence[TestRow], file: Input, entry: Entry, options: Options) -> None:
    prompts, longest = {}, max((row.expected or "" for row in rows), key=len, default="")
    limit = options.max_new_tokens or max(2 * len(generator.chat.text_ids(longest)), _LEAST_NEW_TOKENS)
    for row in rows:
        try:
            prompt = row.parsed.prompt(file.source.path.parent)
            generator.check(prompt)
            prompts[row.key] = prompt
        except BadRowError as error:
            entry.errors[row.key], entry.answers[row.key] = str(error), replace(entry.answers[row.key], has_ended=False)
    shortened, cut_off = [], []
    for keys in batched(iter(prompts), _READ_AHEAD):
        responses = generator.generate(
            [prompts[key] for key in keys], max_new_tokens=limit, batch_size=options.batch_size
        )
        for key, response in zip(keys, responses, strict=True):
            text, has_ended = _without_reasoning(generator, response.text), response.finish_reason == "stop"
            entry.answers[key] = replace(entry.answers[key], generated=text, has_ended=has_ended)
            if response.prompt_cut:
                shortened.append(key)
            if not has_ended:
                cut_off.append(key)
    for cause in dict.fromkeys(entry.errors.values()):
        file.name_rows([key for key in entry.errors if entry.errors[key] == cause], f"counted as wrong, since {cause}")
    file.name_rows(shortened, "with a prompt that was shortened to fit the model's context")
    file.name_rows(cut_off, f"with an answer that was cut off, by --max_new_tokens {limit} or the model's context")


def _add_losses(generator: Generator, rows: Sequence[TestRow], file: Input, entry: Entry, max_length: int) -> None:
    keys: dict[Example, RowKey] = {}

    def examples() -> Iterator[Example]:
        for key, example in _examples(generator, rows, file, entry, max_length):
            keys[example] = key
            yield example

    for example, log_prob in generator.score(examples()):
        key, labels = keys.pop(example), len(example.label_positions)
        before = entry.answers[key]
        entry.answers[key] = replace(before, loss=before.loss - log_prob, labels=before.labels + labels)


def _examples(
    generator: Generator, rows: Sequence[TestRow], file: Input, entry: Entry, max_length: int
) -> Iterator[tuple[RowKey, Example]]:
    """As training would make them. Each window of a text file is a row by itself."""
    keys, windows = {id(row.parsed.row): row.key for row in rows}, 0
    changed: dict[str, list[RowKey]] = {}
    for encoded in Encoder(generator.chat, Masking(max_length, keep_prompts=True)).encode(row.parsed for row in rows):
        for notice in (notice for notice in encoded.notices if notice.action not in ("ambiguous", "normalized")):
            what = (
                f"with {notice.action} for the loss"
                if encoded.sample
                else f"left out of the loss, since {notice.cause}"
            )
            changed.setdefault(what, []).append((notice.line, 0, ""))
        for sequence in encoded.sequences if encoded.sample else ():
            assert encoded.sample
            key, content = keys[id(encoded.sample.row)], encoded.sample.content
            if isinstance(content, Passage):
                key, windows = (sequence.line, windows, "") if content.spans_lines else key, windows + 1
                text = decode(generator.chat.tokenizer, sequence.tokens[1:]) if content.spans_lines else content.text
                entry.answers.setdefault(key, Answer(text, None, "", file=file.name, line=key[0]))
            yield key, sequence.as_example(file.source.path)
    for what, lines in changed.items():
        file.name_rows(lines, what)
