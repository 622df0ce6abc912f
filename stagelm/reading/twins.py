"""Rows are twins if they have the same prompt, whatever its letter case, its white space and the row's shape."""

import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

from stagelm.media import Media
from stagelm.reading.conversation import Conversation
from stagelm.reading.rows import Passage


@dataclass
class TrainedPrompts:
    """The keys of all that a model was trained on here, in its own run and in those of its bases."""

    keys: set[int] = field(default_factory=set)
    is_complete: bool = True

    def count(self, keys: Iterable[int]) -> int | None:
        """None if there is none among those that are known, but some are not."""
        return sum(key in self.keys for key in keys) or (0 if self.is_complete else None)


def prompt_key(text: str, media: Iterable[Media] = ()) -> int:
    """With the media, since many rows may ask the same of different images."""
    plain = "".join(unicodedata.normalize("NFC", text).casefold().split()) + "".join(item.name for item in media)
    return int.from_bytes(hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).digest())


def key_of(content: Conversation | Passage) -> int:
    if isinstance(content, Passage):
        return prompt_key(content.text)
    prompt = content.without_answer()
    return prompt_key("".join([message["content"] for message in prompt.messages]), prompt.media)
