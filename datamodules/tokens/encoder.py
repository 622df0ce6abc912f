"""Tokenise a stream of samples, many at a time, keeping their order."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from tokenizers import Encoding

from stagelm.datamodules.tokens.saved_rollouts import as_sampled, why_left_out
from stagelm.encoding import long_texts, rendered_text
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masked, Masker, Masking, Rendered, normalization_of
from stagelm.encoding.segments import Place
from stagelm.errors import BadRowError
from stagelm.reading.conversation import Conversation
from stagelm.reading.dialogues import from_rendered
from stagelm.reading.rows import Notice, Passage
from stagelm.reading.shapes import Parsed
from stagelm.reading.twins import key_of
from stagelm.rollouts.sample import Sample

_CHUNK_ROWS, _CHUNK_CHARACTERS = 500, 1_000_000


@dataclass(slots=True)
class Encoded:
    """What became of one row. If it was left out, it has no sample."""

    sample: Parsed | None
    notices: list[Notice] = field(default_factory=list)
    sequences: list[Masked] = field(default_factory=list)
    rendered: Rendered | None = None
    needed: int = 0  # the `max_length` for a row that came rendered

    def skip(self, error: BadRowError) -> None:
        assert self.sample
        self.notices = [self.sample.row.notice("skipped", str(error))]
        self.sample = None


class Encoder:
    def __init__(self, chat: ChatFormat, masking: Masking) -> None:
        self._chat, self._masking, self._max_length = chat, masking, masking.max_length
        self._masker = Masker(chat, masking)
        self._window: list[int] = []  # the unfinished window of the document being read
        self._window_line = 0

    def encode(self, entries: Iterable[Parsed | Notice]) -> Iterator[Encoded]:
        """Each chunk is tokenised on another thread, outside the GIL, while the next is read and rendered."""
        with ThreadPoolExecutor(1) as thread:
            waiting: list[tuple[list[Encoded], Future[list[list[int]]]]] = []
            for chunk in self._rendered_chunks(entries):
                texts = [text for row in chunk if row.rendered for text in row.rendered.texts]
                waiting.append((chunk, thread.submit(self._chat.segmenter.encode, texts)))
                if len(waiting) > 1:
                    yield from self._finish(*waiting.pop(0))
            yield from self._finish(*waiting.pop())

    def _rendered_chunks(self, entries: Iterable[Parsed | Notice]) -> Iterator[list[Encoded]]:
        chunk: list[Encoded] = []
        size = 0
        for entry in chain.from_iterable(map(_in_slices, entries)):
            row = Encoded(None, [entry]) if isinstance(entry, Notice) else Encoded(entry)
            chunk.append(row)
            size += self._render(row)
            if len(chunk) >= _CHUNK_ROWS or size >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def _render(self, row: Encoded) -> int:
        """Returns the number of characters to tokenise."""
        if row.sample is None:
            return 0
        try:
            if self._takes_rendered_text(row, row.sample):
                return sum(len(sequence.tokens) for sequence in row.sequences)
            content = row.sample.content
            if isinstance(content, Passage):
                change = normalization_of(content.text, self._chat)
                if change:
                    row.notices.append(row.sample.row.notice("normalized", change))
                return len(content.text)
            if self._takes_rollout(row, row.sample, content):
                return 0
            row.rendered = self._masker.render(content)
        except BadRowError as error:
            row.skip(error)
            return 0
        return sum(len(text) for text, _ in row.rendered.texts)

    def _takes_rendered_text(self, row: Encoded, parsed: Parsed) -> bool:
        if not rendered_text.may_be_rendered(parsed):
            return False
        turns = rendered_text.turns_of(parsed, self._chat)
        if turns is None:
            if rendered_text.looks_rendered(parsed) and not self._masking.is_lenient:
                row.sample = rendered_text.as_messages(parsed)
            return False
        sequence, row.needed, losses = rendered_text.mask_turns(turns, self._chat, self._masking)
        sequence.line, sequence.digest = parsed.row.line, digest_of(turns)
        sequence.key = key_of(Conversation(from_rendered("".join(turns)) or [{"role": "user", "content": turns[0]}]))
        row.sample, row.sequences = replace(parsed, shape="rendered text"), [sequence]
        row.notices += [parsed.row.notice(action, cause) for action, cause in losses.items()]
        return True

    def _takes_rollout(self, row: Encoded, parsed: Parsed, conversation: Conversation) -> bool:
        """Whether the row is a saved rollout that needs no tokenising: one that is left out, or has its tokens."""
        if parsed.rollout is None:
            return False
        rollout = Sample.from_dict(parsed.rollout)
        cause = why_left_out(rollout, self._masking)
        if cause:
            row.sample, row.notices = None, [parsed.row.notice("filtered", cause)]
            return True
        sequence = as_sampled(rollout, conversation.before(-1), self._chat, self._max_length)
        if sequence:
            sequence.digest, sequence.key = digest_of(conversation), key_of(conversation)
            row.sequences = [replace(sequence, line=parsed.row.line, media=conversation.media)]
        return sequence is not None

    def _finish(self, chunk: list[Encoded], tokenised: Future[list[list[int]]]) -> list[Encoded]:
        ids = iter(tokenised.result())
        waiting = [row for row in chunk if not row.sequences]
        passages = [row.sample.content for row in waiting if row.sample and isinstance(row.sample.content, Passage)]
        encodings = {}
        for first, place in ((True, Place.START), (False, Place.WITHIN_TEXT)):
            texts = [passage.text for passage in passages if passage.first == first]
            encodings[first] = iter(self._chat.segmenter.plain(place).encode_batch(texts, add_special_tokens=False))
        for row in waiting:
            if row.sample and isinstance(row.sample.content, Passage):
                passage = row.sample.content
                row.sequences = list(self._windows(passage, next(encodings[passage.first])))
                if len(row.sequences) == 1 and passage.first and passage.last:
                    row.sequences[0].key = key_of(passage)
            elif row.sample and row.rendered:
                try:
                    row.sequences = self._masker.mask(row.rendered, list(islice(ids, len(row.rendered.texts))))
                except BadRowError as error:
                    row.skip(error)
                    continue
                row.notices += [row.sample.row.notice(action, cause) for action, cause in row.rendered.losses.items()]
                digest, key = digest_of(row.sample.content), key_of(row.sample.content)
                for part, sequence in enumerate(row.sequences):
                    sequence.line, sequence.digest, sequence.key, sequence.part = row.sample.row.line, digest, key, part
        return chunk

    def _windows(self, passage: Passage, encoding: Encoding) -> Iterator[Masked]:
        """Windows overlap by one token, so that every token of a document is predicted exactly once."""
        if passage.first:
            self._window, self._window_line = self._chat.text_start(), passage.line
        carried = len(self._window)
        tokens = self._window + encoding.ids + ([self._chat.tokenizer.eos_token_id] if passage.last else [])
        start, line, counted_to = 0, passage.line, 0
        while len(tokens) - start >= (2 if passage.last else self._max_length + 1):
            window = tokens[start : start + self._max_length]
            yield Masked(window, [(1, len(window))], line=self._window_line, digest=digest_of(window))
            start += self._max_length - 1
            span = encoding.token_to_chars(start - carried) if passage.spans_lines and start >= carried else None
            if span:
                offset = span[0]
                line, counted_to = line + passage.text.count("\n", counted_to, offset), offset
                self._window_line = line
        self._window = tokens[start:]


def _in_slices(entry: Parsed | Notice) -> Iterator[Parsed | Notice]:
    """A very long document, as several passages."""
    whole = None if isinstance(entry, Notice) else entry.content
    is_long = isinstance(whole, Passage) and len(whole.text) > long_texts.LONG
    if isinstance(entry, Notice) or not (is_long and isinstance(whole, Passage)) or rendered_text.looks_rendered(entry):
        yield entry
        return
    done, line = 0, whole.line
    for text in long_texts.slices(whole.text):
        first, last = whole.first and not done, whole.last and done + len(text) == len(whole.text)
        yield replace(entry, content=Passage(line, text, first, last, whole.spans_lines))
        done += len(text)
        if whole.spans_lines:
            line += text.count("\n")


def digest_of(content: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(content).encode(), digest_size=8).digest())
