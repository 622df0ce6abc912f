"""Replace each answer of the data by a model's own. It is done on tokens, so they stay as the model chose them."""

from collections.abc import Iterator

from stagelm.datamodules.tokens.encoder import Encoded
from stagelm.encoding.masking import Masked
from stagelm.generation.answers import Answerer
from stagelm.reading.rows import batched

_CHUNK_ROWS = 512  # prompts are sorted by length within this many rows


class _Rewrite:
    """One sequence, turn by turn: a later answer follows the model's own earlier ones within it."""

    def __init__(self, sequence: Masked) -> None:
        ends = [0, *(end for _, end in sequence.spans)]
        self._prompts = [sequence.tokens[end:first] for end, (first, _) in zip(ends, sequence.spans, strict=False)]
        self._sequence, self.is_cut = sequence, False
        sequence.tokens, sequence.spans = [], []

    def next_prompt(self, max_length: int) -> list[int] | None:
        if self.is_cut or not self._prompts:
            return None
        prompt = self._sequence.tokens + self._prompts[0]
        self.is_cut = len(prompt) >= max_length
        return None if self.is_cut else prompt

    def add(self, answer: list[int], has_ended: bool) -> None:
        sequence = self._sequence
        sequence.tokens += self._prompts.pop(0)
        sequence.prompt_length, self.is_cut = len(sequence.tokens), not has_ended
        sequence.tokens += answer
        sequence.spans.append((sequence.prompt_length, len(sequence.tokens)))


def with_own_answers(rows: Iterator[Encoded], answerer: Answerer, max_length: int) -> Iterator[Encoded]:
    """Plain text has no answer, and stays."""
    for chunk in batched(rows, _CHUNK_ROWS):
        by_row = [[_Rewrite(sequence) for sequence in row.sequences if sequence.prompt_length] for row in chunk]
        _answer_all([rewrite for rewrites in by_row for rewrite in rewrites], answerer, max_length)
        for row, rewrites in zip(chunk, by_row, strict=True):
            if rewrites:
                _notice(row, any(rewrite.is_cut for rewrite in rewrites), max_length)
        yield from chunk


def _answer_all(rewrites: list[_Rewrite], answerer: Answerer, max_length: int) -> None:
    while rewrites:
        prompts = {rewrite: rewrite.next_prompt(max_length) for rewrite in rewrites}
        asked = {rewrite: prompt for rewrite, prompt in prompts.items() if prompt}
        rewrites = list(asked)
        for rewrite, answer in zip(rewrites, answerer.answer(list(asked.values()), max_length), strict=True):
            rewrite.add(*answer)


def _notice(row: Encoded, is_cut: bool, max_length: int) -> None:
    """What was said of the length of the data's answers no longer holds."""
    assert row.sample
    row.notices = [notice for notice in row.notices if notice.action != "answer cut"]
    if is_cut:
        row.notices.append(row.sample.row.notice("answer cut", f"the model's answers go past max_length {max_length}"))
        if row.rendered:
            row.rendered.needed = max_length + 1
