"""The turns of a long conversation, in time that grows no faster than their number.

As a rule each turn is rendered with all that precedes it. Here it is rendered after the conversation's opening and the
turn before it alone. That is only a guess at what it adds, and counts if the parts make up the whole, token for token.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, chain, pairwise

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.segments import Place
from stagelm.errors import BadRowError
from stagelm.reading.conversation import Conversation

Text = tuple[str, Place]


def spans_in_one_sequence(
    chat: ChatFormat, conversation: Conversation, turns: list[int], texts_of: Callable[[Conversation, int], list[Text]]
) -> list[tuple[int, int]] | None:
    """Where each answer lies. None if the template shows an earlier turn otherwise than it was written."""
    opening, texts = conversation.messages[: turns[0]], texts_of(conversation, turns[0])
    for before, turn in pairwise(turns):
        near = replace(conversation, messages=opening + conversation.messages[before : turn + 1])
        try:
            earlier = "".join(text for text, _ in texts_of(near, len(opening)))
            (prompt, _), answer = texts_of(near, len(near.messages) - 1)
        except BadRowError:
            return None
        if not prompt.startswith(earlier):
            return None
        texts += [(prompt[len(earlier) :], chat.answer_place(earlier)), answer]
    *parts, whole_prompt, last_answer = chat.segmenter.encode(texts + texts_of(conversation, turns[-1]))
    if list(chain(*parts)) != whole_prompt + last_answer:
        return None
    ends = list(accumulate(map(len, parts)))
    return list(zip(ends[::2], ends[1::2], strict=True))
