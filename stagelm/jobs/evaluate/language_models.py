"""A language model's loss on each row, and its greedy answer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stagelm.batch import Example
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.encoding.decoding import decode
from stagelm.encoding.masking import Masking
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.evaluation.metrics import Metric
from stagelm.generation import Generator
from stagelm.generation.answers import Answer, without_reasoning
from stagelm.generation.generator import with_system
from stagelm.generation.served import ServedModel
from stagelm.jobs.evaluate import preferences
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input, TestRow, shown
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.rows import Passage, batched
from stagelm.reading.shapes import Parsed

log = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = 256
_READ_AHEAD = 2048  # prompts are sorted by length within this many rows


def answer(
    name: str, model: ModelSource, inputs: Sequence[Input], metrics: Sequence[Sequence[Metric]], options: Options
) -> list[Entry]:
    generator = options.generator(model, options.json_schema)
    entries: list[Entry] = []
    for file, wanted in zip(inputs, metrics, strict=True):
        file = replace(file, rows=[_with_system(row, options.system) for row in file.rows])
        if file.has_sides:
            entry: Entry = preferences.ranked(name, generator, file, options)
        else:
            entry = Entry(
                name, {row.key: _with_expected(row, file, generator) for row in file.rows if row.conversation}
            )
        entry.has_responses = any(metric.name != "loss" for metric in wanted)
        if entry.has_responses:
            rows = [row for row in file.rows if row.key in entry.answers and row.expected is not None]
            limit = token_limit(rows, options, lambda text: len(generator.chat.text_ids(text)))
            generate(
                generator, rows, file, entry, replace(options, max_new_tokens=limit), generator.chat.thought.closer
            )
        if not file.has_sides and any(metric.name == "loss" for metric in wanted):
            _add_losses(generator, file, entry, min(options.max_length, generator.context))
        entries.append(entry)
    return entries


def _with_system(row: TestRow, system: str | None) -> TestRow:
    def changed(side: Parsed) -> Parsed:
        return (
            replace(side, content=with_system(side.content, system)) if isinstance(side.content, Conversation) else side
        )

    return replace(row, parsed=changed(row.parsed), rejected=row.rejected and changed(row.rejected))


def _with_expected(row: TestRow, file: Input, generator: Generator) -> Answer:
    assert row.conversation
    expected, chat = row.expected, generator.chat
    if expected is not None and "tool_calls" in row.conversation.messages[-1]:  # as this model would write them
        whole = chat.guard(row.conversation)
        try:
            written = chat.answer_text(whole, chat.prompt_text(whole.before(-1)))
            expected = written.removesuffix(chat.end).removesuffix(chat.call_end)
        except BadRowError as error:
            raise StagelmError(printable(f"{file.name}:{row.key[0]}: {error}")) from error
    return unanswered(row, file, expected and without_reasoning(expected, chat.thought.closer))


def unanswered(row: TestRow, file: Input, expected: str | None) -> Answer:
    assert row.conversation
    fields = row.parsed.row.value if isinstance(row.parsed.row.value, dict) else {}
    answer = Answer(shown(row.conversation), expected, "", file=file.name, line=row.key[0], metadata=fields)
    return replace(answer, references=_other_references(row))


def _other_references(row: TestRow) -> tuple[str, ...]:
    return tuple(text for text in dict.fromkeys(row.parsed.references) if text.strip() and text != row.expected)


def token_limit(rows: Sequence[TestRow], options: Options, count_tokens: Callable[[str], int]) -> int:
    references = (text for row in rows for text in (row.expected or "", *row.parsed.references))
    return options.max_new_tokens or max(2 * count_tokens(max(references, key=len, default="")), _LEAST_NEW_TOKENS)


def generate(
    generator: Generator | ServedModel,
    rows: Sequence[TestRow],
    file: Input,
    entry: Entry,
    options: Options,
    closer: str = "</think>",
) -> list[RowKey]:
    """Gives `entry` its responses. Returns the rows that a server has failed on."""
    prompts, limit, failed = {}, options.max_new_tokens, []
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
            [prompts[key] for key in keys], max_new_tokens=limit, batch_size=options.batch_size, stop=options.stop
        )
        for key, response in zip(keys, responses, strict=True):
            text = without_reasoning(response.text, closer)
            has_ended = response.finish_reason == "stop"
            entry.answers[key] = replace(entry.answers[key], generated=text, has_ended=has_ended)
            if response.prompt_cut:
                shortened.append(key)
            if response.finish_reason == "length":
                cut_off.append(key)
            elif response.error:
                entry.errors[key] = response.error
            if response.finish_reason == "error":
                failed.append(key)
    for cause in dict.fromkeys(entry.errors.values()):
        file.name_rows([key for key in entry.errors if entry.errors[key] == cause], f"counted as wrong, since {cause}")
    file.name_rows(shortened, "with a prompt that was shortened to fit the model's context")
    file.name_rows(cut_off, f"with an answer that was cut off, by --max_new_tokens {limit} or the model's context")
    return failed


def _add_losses(generator: Generator, file: Input, entry: Entry, max_length: int) -> None:
    places: dict[Example, tuple[RowKey, str | None]] = {}  # each one's row, and its reference if that is not the first

    def examples() -> Iterator[Example]:
        for key, example in _examples(generator, file, entry, max_length):
            places[example] = key, None
            yield example
        for key, reference, example in _reference_examples(generator, file, max_length):
            places[example] = key, reference
            yield example

    totals: dict[tuple[RowKey, str | None], tuple[float, int]] = {}
    for example, log_prob in generator.score(examples()):
        place = places.pop(example)
        loss, labels = totals.get(place, (0.0, 0))
        totals[place] = loss - log_prob, labels + len(example.label_positions)
    for key, answer in entry.answers.items():
        loss, labels = totals.get((key, None), (0.0, 0))
        others = tuple(totals.get((key, reference), (0.0, 0)) for reference in answer.references)
        entry.answers[key] = replace(answer, loss=loss, labels=labels, reference_losses=others)


def _reference_examples(generator: Generator, file: Input, max_length: int) -> Iterator[tuple[RowKey, str, Example]]:
    """Each row again, with each of its other references as the answer."""
    variants = [
        (row.key, text, replace(row.parsed, content=whole.with_last(whole.messages[-1] | {"content": text})))
        for row in file.rows
        if (whole := row.conversation)
        for text in _other_references(row)
    ]
    encoder = Encoder(generator.chat, Masking(max_length, keep_prompts=True))
    for (key, text, _), encoded in zip(variants, encoder.encode(parsed for *_, parsed in variants), strict=True):
        for sequence in encoded.sequences if encoded.sample else ():
            yield key, text, sequence.as_example(file.source.path)


def _examples(generator: Generator, file: Input, entry: Entry, max_length: int) -> Iterator[tuple[RowKey, Example]]:
    """As training would make them. Each window of a text file is a row by itself."""
    rows = file.rows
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
