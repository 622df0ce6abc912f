"""The ways in which a row names an image, a video or audio."""

import re
from base64 import b64encode
from pathlib import Path
from typing import Any

from stagelm.errors import BadRowError, printable
from stagelm.media import TYPES, Media
from stagelm.reading.json_values import as_text, describe, lowered


def parse_media(kind: str, place: Any) -> Media:
    """`place` is a path or a data URL, or an object that holds one in any of the usual ways."""
    while isinstance(place, dict):
        fields = lowered(place, f"its {kind}")
        if isinstance(fields.get("bytes"), bytes) and not Path(str(fields.get("path"))).is_file():  # as in Parquet
            return Media(kind, f"data:;base64,{b64encode(fields['bytes']).decode()}")
        keys = ("uri", "path", "url", kind, f"{kind}_url", f"input_{kind}", "source", "data")
        key = next((key for key in keys if fields.get(key)), "")
        place = fields.get(key)
        if key == "data" and isinstance(place, str) and not Media(kind, place).is_inline:  # as OpenAI and Anthropic
            place = f"data:;base64,{place}"
    if not place:
        raise BadRowError(f"its {kind} names no file; save it to one, and give the path")
    if not isinstance(place, str | Path):
        raise BadRowError(f"its {kind} is {describe(place)}, not the path of a file")
    uri = str(place).removeprefix("file://")
    if re.match(r"\w\w+://", uri) or "\0" in uri:
        raise BadRowError(f"its {kind} {printable(uri, 60)} is no local file; save it to one")
    return Media(kind, uri)


def media_of_part(fields: dict[str, Any]) -> Media | None:
    """The media in a part of a message's content, if it is of such a type. Its `uri` is empty if it names none."""
    kind = as_text(fields.get("type"), "type").lower().removeprefix("input_").removesuffix("_url")
    if kind not in TYPES:
        return None
    is_bare = all(value in (None, "") for key, value in fields.items() if key not in ("type", "index"))
    return Media(kind, "") if is_bare else parse_media(kind, fields)
