"""Put the files that a row lists, under `images`, `videos` or `audios`, where its messages have placeholders."""

import re
from typing import Any

from stagelm.errors import BadRowError, counted
from stagelm.media import TYPES, Media
from stagelm.reading.conversation import Message
from stagelm.reading.media_fields import parse_media
from stagelm.reading.messages import decoded

_KEYS = {key: kind for kind in TYPES for key in (f"{kind}s", kind)}


def attach_media(messages: list[Message], fields: dict[str, Any]) -> None:
    """In a row that lists no image, `<image>` is ordinary text; and so for the other types."""
    if _KEYS.keys().isdisjoint(fields) and not any("parts" in message for message in messages):
        return
    listed: dict[str, list[Media]] = {}
    for key, kind in _KEYS.items():
        # One `image` that nothing refers to is more likely a note on the row's origin. It is reported as unused.
        is_meant = key != kind or any(
            f"<{kind}>" in m["content"] or Media(kind, "") in m.get("parts", ()) for m in messages
        )
        value = fields.pop(key, None) if is_meant else None
        if value:
            value = decoded(value, key) if isinstance(value, str) and value.startswith("[") else value
            listed[kind] = [parse_media(kind, item) for item in (value if isinstance(value, list) else [value])]
    pattern = re.compile(f"<({'|'.join(listed) or '(?!)'})>")
    every = [_split(message.get("parts", [message["content"]]), pattern) for message in messages]
    for kind in TYPES:
        wanted, given = sum(parts.count(Media(kind, "")) for parts in every), len(listed.get(kind, ()))
        if wanted != given:
            raise BadRowError(f"it has {counted(wanted, f'<{kind}> placeholder')}, but lists {counted(given, kind)}")
    for message, parts in zip(messages, every, strict=True):
        if any(isinstance(part, Media) for part in parts):
            if message["role"] == "assistant":
                raise BadRowError("one of its answers holds media, which a model cannot write")
            message["parts"] = [p if isinstance(p, str) or p.uri else listed[p.type].pop(0) for p in parts]
            message["content"] = "".join(part for part in parts if isinstance(part, str))


def _split(parts: list[str | Media], pattern: re.Pattern[str]) -> list[str | Media]:
    """Each placeholder becomes media without a file."""
    split: list[str | Media] = []
    for part in parts:
        pieces = pattern.split(part) if isinstance(part, str) else []
        split += [Media(piece, "") if i % 2 else piece for i, piece in enumerate(pieces) if piece] or [part]
    return split
