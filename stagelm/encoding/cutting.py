"""A prompt that is too long loses its oldest turns, and then some of its long part. Its question stays."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from os.path import commonprefix

from stagelm.encoding.chat import ChatFormat
from stagelm.reading.conversation import Conversation

_LONGEST_QUESTION = 1000  # characters; a longer text is taken to have its question at one of its ends
_BOTH_ENDS = 400


@dataclass(frozen=True)
class FittedPrompt:
    ids: list[int]
    dropped_turns: int
    cut_tokens: int


def for_training(chat: ChatFormat, conversation: Conversation, room: int, max_length: int) -> FittedPrompt:
    """It may still exceed `room`: a passage keeps a quarter of what its question leaves, and a question all."""
    kept, dropped, ids = _recent(chat, conversation, room)
    part = _passage(kept) or _longest(kept) or ""
    if len(ids) <= room or not (_passage(kept) or len(part) > _LONGEST_QUESTION):
        return FittedPrompt(ids, dropped, 0)
    start, size = _span(chat, kept, ids, part)
    least = (max_length - len(ids) + size) // 4 if _passage(kept) else size * _BOTH_ENDS // len(part)
    cut = _cut(ids, start, size, max(size + room - len(ids), least, 1), keeps_end=not _passage(kept))
    return FittedPrompt(cut, dropped, len(ids) - len(cut))


def for_answering(chat: ChatFormat, conversation: Conversation, room: int) -> list[int]:
    """Where there is no passage to cut, the longest message loses its middle."""
    kept, _, ids = _recent(chat, conversation, room)
    for part in filter(None, (_passage(kept), _longest(kept))):
        start, size = _span(chat, kept, ids, part)
        if size + room > len(ids):
            return _cut(ids, start, size, size + room - len(ids), keeps_end=part != _passage(kept))
    return ids


def from_the_left(chat: ChatFormat, conversation: Conversation, room: int) -> FittedPrompt:
    """Whatever that costs the question. Markers and system prompt stay, even if they exceed `room`."""
    kept, dropped, uncut = _recent(chat, conversation, room)
    places = [i for i, message in enumerate(kept.messages) if message["role"] != "system"]
    if len(uncut) <= room or not places:
        return FittedPrompt(uncut, dropped, 0)

    @cache
    def with_emptied(count: int) -> list[int]:
        messages = [m | {"content": ""} if i in places[:count] else m for i, m in enumerate(kept.messages)]
        return chat.prompt_ids(replace(kept, messages=messages))

    count = bisect_left(range(len(places)), True, lo=1, key=lambda n: len(with_emptied(n)) <= room)
    ids, emptied = with_emptied(count - 1), with_emptied(count)
    start = len(commonprefix([ids, emptied]))  # where the text of the message that is cut begins
    ids = ids[:start] + ids[start + len(ids) - room :] if len(emptied) < room else emptied
    return FittedPrompt(ids, dropped, len(uncut) - len(ids))


def _recent(chat: ChatFormat, conversation: Conversation, room: int) -> tuple[Conversation, int, list[int]]:
    kept = chat.drop_turns(conversation, room)
    return kept, len(conversation.messages) - len(kept.messages), chat.prompt_ids(kept)


def _longest(conversation: Conversation) -> str | None:
    texts = [message["content"] for message in conversation.messages if message["role"] != "system"]
    return max(texts, key=len, default=None) or None


def _passage(conversation: Conversation) -> str | None:
    """Only one that is the greater part of the prompt's text, and not all of it."""
    passage, text = conversation.passage or "", _longest(conversation) or ""
    return passage if len(text) / 2 < len(passage) < len(text) and passage in text else None


def _span(chat: ChatFormat, conversation: Conversation, ids: list[int], part: str) -> tuple[int, int]:
    """Where the tokens of a part of the longest message start, and how many they are."""
    longest = _longest(conversation)
    messages = [
        m | {"content": longest.replace(part, "", 1)} if m["content"] is longest and longest else m
        for m in conversation.messages
    ]
    without = chat.prompt_ids(replace(conversation, messages=messages))
    return len(commonprefix([ids, without])), len(ids) - len(without)


def _cut(ids: list[int], start: int, size: int, keep: int, keeps_end: bool) -> list[int]:
    tail = keep // 2 if keeps_end else 0
    return ids if keep >= size else ids[: start + keep - tail] + ids[start + size - tail :]
