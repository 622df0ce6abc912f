"""The sides of a preference as sequences. They stay or go together, and have one and the same prompt."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from stagelm.datamodules.tokens.encoder import Encoded, Encoder, digest_of
from stagelm.encoding.masking import Masked
from stagelm.reading.conversation import Conversation
from stagelm.reading.rows import Notice
from stagelm.reading.shapes import Parsed


def encode_sides(encoder: Encoder, rows: Iterable[list[Parsed] | Notice]) -> Iterator[Encoded]:
    """One for each row."""
    waiting: deque[list[Parsed] | Notice] = deque()

    def one_by_one() -> Iterator[Parsed | Notice]:
        for row in rows:
            waiting.append(row)
            yield from [row] if isinstance(row, Notice) else row

    encoded = encoder.encode(one_by_one())
    for first in encoded:
        row = waiting.popleft()
        yield first if isinstance(row, Notice) else _joined(row, [first, *(next(encoded) for _ in row[1:])])


def _joined(parsed: list[Parsed], sides: list[Encoded]) -> Encoded:
    row, whole = parsed[0].row, parsed[0].content
    for side in sides:
        if side.sample is None:
            return side
        if len(side.sequences) > 1:
            cause = "the chat template cannot show an answer's turns in one sequence"
            return Encoded(None, [row.notice("skipped", cause)])
    prompt = min((side.sequences[0].tokens[: side.sequences[0].spans[0][0]] for side in sides), key=len)
    sequences = [_after(prompt, side.sequences[0]) for side in sides]
    notices = list({notice.action: notice for side in sides for notice in side.notices}.values())
    needed = max(side.rendered.needed if side.rendered else side.needed for side in sides)
    if len(sides) == 2 and sequences[0].tokens == sequences[1].tokens:
        is_cut = any(notice.action == "answer cut" for notice in notices)
        cause = f"once they are cut to max_length; they need {needed:,}" if is_cut else "as tokens"
        return Encoded(None, [row.notice("filtered", f"its two sides are equal {cause}")], needed=needed)
    assert isinstance(whole, Conversation)
    digest = digest_of([message for message in whole.messages if not message["weight"]])  # a prompt is held out as one
    for part, (sequence, read) in enumerate(zip(sequences, parsed, strict=True)):
        sequence.part, sequence.digest, sequence.is_rejected = part, digest, read.is_rejected
        sequence.key = sides[0].sequences[0].key
    return Encoded(parsed[0], notices, sequences, sides[0].rendered, needed)


def _after(prompt: list[int], sequence: Masked) -> Masked:
    """The longer answer may have cost its prompt more of the earlier turns."""
    start = sequence.spans[0][0]
    spans = [(first + len(prompt) - start, end + len(prompt) - start) for first, end in sequence.spans]
    return replace(sequence, tokens=prompt + sequence.tokens[start:], spans=spans, prompt_length=len(prompt))
