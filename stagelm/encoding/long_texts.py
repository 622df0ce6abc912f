"""A tokenizer takes over 100 bytes for each character of a text, so a long one is given to it in slices."""

import re
from collections.abc import Iterator

from tokenizers import Tokenizer

LONG = 1_000_000  # characters; a shorter text is tokenised whole
SLICE = 100_000

_LAST_WORD_END = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?= )", r".*\S(?=\s)")]


def slices(text: str, most: int = SLICE) -> Iterator[str]:
    """Cut between words, which no token spans; or, in a word of more than `most` characters, anywhere."""
    start = 0
    while len(text) - start > most:
        found = (pattern.match(text, start, start + most + 1) for pattern in _LAST_WORD_END)
        end = next((match.end() for match in found if match), start + most)
        yield text[start:end]
        start = end
    yield text[start:]


def encoded(text: str, first: Tokenizer, later: Tokenizer) -> list[int]:
    """`later` is for the slices that begin within the text."""
    ids: list[int] = []
    for part in slices(text) if len(text) > LONG else [text]:
        ids += (later if ids else first).encode_batch_fast([part], add_special_tokens=False)[0].ids
    return ids


def shortened(text: str, tokens: int, tokenizer: Tokenizer, keeps_end: bool) -> str:
    """Enough of its beginning, or of its end, to make more than that many tokens."""
    parts, kept = list(slices(text)), []
    for part in reversed(parts) if keeps_end else parts:
        kept.append(part)
        if tokens < 0:  # one slice more, so that the cut is far from the tokens that are used
            break
        tokens -= len(tokenizer.encode_batch_fast([part], add_special_tokens=False)[0])
    return "".join(reversed(kept) if keeps_end else kept)
