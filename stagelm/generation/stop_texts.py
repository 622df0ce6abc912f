"""Ending an answer before a text, which may span tokens or lie within one."""

import re
from collections.abc import Sequence

from transformers import TokenizersBackend

from stagelm.encoding.decoding import decode
from stagelm.errors import StagelmError

Stop = str | Sequence[str] | None

_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


def as_texts(stop: Stop) -> tuple[str, ...]:
    texts = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(text, str) and text for text in texts):
        raise StagelmError(f"stop must be a text or a list of texts, and none may be empty, but it is {stop!r}.")
    return texts


def unescaped(stop: Stop) -> tuple[str, ...]:
    """As they are typed in a shell, with a backslash and n for a newline."""
    return tuple(re.sub(r"\\[nt\\]", lambda escape: _ESCAPES[escape[0]], text) for text in as_texts(stop))


def before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(end) for end in stop if end in text), default=len(text))]


class GrowingText:
    """The text of one answer while it is written. Each call decodes and searches only what is new."""

    def __init__(self, tokenizer: TokenizersBackend, stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._longest = max(map(len, stop), default=0)
        self._text, self.has_stopped = "", False
        # The tokens before `_end` make `_length` whole characters. Those from `_start` on are decoded again with the
        # new ones, since a decoder may drop the space that a text begins with.
        self._start = self._end = self._length = 0

    def grow(self, tokens: Sequence[int]) -> bool:
        """Take in all tokens so far, and return whether a stop text has appeared."""
        known, recent = decode(self._tokenizer, tokens[self._start : self._end]), list(tokens[self._start :])
        self._text = self._text[: self._length] + decode(self._tokenizer, recent)[len(known) :]
        self.has_stopped = any(end in self._text[max(self._length - self._longest, 0) :] for end in self._stop)
        if not self._tokenizer.backend_tokenizer.decode(recent, skip_special_tokens=False).endswith("\ufffd"):
            self._start, self._end, self._length = self._end, len(tokens), len(self._text)
        return self.has_stopped

    def certain(self) -> str:
        """Without an end that may yet become a stop text."""
        for place in range(max(len(self._text) - self._longest, 0), len(self._text)):
            if any(end.startswith(self._text[place:]) for end in self._stop):
                return self._text[:place]
        return self._text
