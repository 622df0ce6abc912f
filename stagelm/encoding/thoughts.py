"""The tags between which a model reasons. A prompt may leave its thought unopened, open it, or close it at once."""

import re
from os.path import commonprefix
from typing import Literal

from stagelm.encoding.rendering import ANSWER, ANSWERING, ASKING, QUESTION, REASONING, Renderer
from stagelm.errors import StagelmError

THINK = "<think>", "</think>"  # as data has them, whatever the model's own are

State = Literal["unopened", "open", "closed"]

_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_ /]{3,40}\]")
_NAMES_A_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_LONGEST_TAGS = 200


class Thought:
    def __init__(self, opener: str, closer: str, closing: str | None = None) -> None:
        """`closing` is the closer with the white space that the template puts around it, where that is known."""
        self.opener, self.closer, self._closing = opener, closer, closing
        self.tags = opener, closer
        self.is_named = bool(_NAMES_A_THOUGHT.search(opener))
        opens, closes = re.escape(opener), re.escape(closer)
        self._empty = re.compile(rf"\s*(?:({opens})\s*)?{closes}\s*")
        self._at_the_end = re.compile(rf"(?:(?:{opens}\s*)?({closes})|{opens})\s*$")

    def in_prompt(self, prompt: str) -> tuple[State, int]:
        """With the length of what precedes the thought."""
        start = max(len(prompt) - _LONGEST_TAGS, 0)
        found = prompt[start:].rstrip().endswith((self.opener, self.closer)) and self._at_the_end.search(prompt, start)
        if not found:
            return "unopened", len(prompt)
        return "closed" if found[1] else "open", found.start()

    def closing(self, prompt: str) -> str:
        if self._closing or not prompt.endswith("\n"):
            return self._closing or self.closer
        return f"\n{self.closer}\n\n" if self.closer == THINK[1] else f"\n{self.closer}"

    def without_empty(self, answer: str) -> str:
        empty = self._empty.match(answer)
        return answer[empty.end() :] if empty else answer

    def filled(self, answer: str, reasoning: str) -> str | None:
        """With the reasoning in the empty thought that it begins with, if it does."""
        empty = self._empty.match(answer)
        return answer[: empty.end(1)] + reasoning + answer[empty.end(1) :] if empty and empty[1] else None

    def around(self, reasoning: str) -> str:
        opening = self.opener + "\n" if self.opener == THINK[0] or not self.opener.endswith(">") else self.opener
        return opening + reasoning + self.closing(opening)


def find_thought(renderer: Renderer, source: str) -> Thought:
    """From what a template renders. `source` is its text."""
    for kwargs in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        prompt = renderer.attempt(ASKING, prompt=True, **kwargs)
        plain = renderer.attempt(ASKING, ANSWERING, **kwargs)
        reasoned = renderer.attempt(ASKING, ANSWERING | {"reasoning_content": REASONING}, **kwargs)
        tail = prompt[shared_start(prompt, plain) :].strip()  # what a prompt has, and an answered one has not
        tail = "" if QUESTION in tail else tail
        thought = _around_reasoning(reasoned, tail) if REASONING in reasoned else _ending_a_prompt(tail, source)
        if thought:
            return thought
    return Thought(*THINK)


def _around_reasoning(reasoned: str, tail: str) -> Thought | None:
    before, _, after = reasoned.rpartition(REASONING)
    between, tags = after.partition(ANSWER)[0], list(_TAG.finditer(before))
    closer = _TAG.search(between)
    if not closer or not tags:
        return None
    opener = tail.partition(closer[0])[0].strip() or before[tags[-1].start() :].strip()
    rest = between[closer.end() :].lstrip()
    return Thought(opener, closer[0], between.removesuffix(rest))


def _ending_a_prompt(tail: str, source: str) -> Thought | None:
    tags = list(_TAG.finditer(tail))
    if len(tags) > 1:
        return Thought(tail[: tags[-1].start()].strip(), tags[-1][0])
    if not tags or "/" in tail:
        return None
    opener = tags[0][0]
    closer = f"{opener[0]}/{opener[1:]}"
    if closer in source or opener == THINK[0]:
        return Thought(opener, closer)
    if _NAMES_A_THOUGHT.search(opener):
        raise StagelmError(f"The chat template opens a thought with {opener}, but never shows what closes it.")
    return None


def shared_start(a: str, b: str) -> int:
    """The length of what two texts begin with, short of any tag in which they part."""
    shared = len(commonprefix([a, b]))
    for text in (a, b):
        for tag in _TAG.finditer(text, max(shared - 42, 0), shared + 42):
            if tag.start() < shared < tag.end():
                return tag.start()
    return shared
