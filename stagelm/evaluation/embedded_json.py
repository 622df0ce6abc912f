"""The JSON in an answer, which may stand in a Markdown fence or among sentences."""

import json
import re
from collections.abc import Iterator
from typing import Any

Structure = dict[str, Any] | list[Any]

_FENCE = re.compile(r"(```|~~~)[a-zA-Z]*(.*?)\1", re.DOTALL)
_OPENING = re.compile(r'\{(?=\s*["}])|\[(?=\s*(?:[-\d"{\[\]]|true|false|null))')
_STRING_OR_BRACKET = re.compile(r'"(?:\\.|[^"\\])*+"?|[{}\[\]]', re.DOTALL)


def parse(text: str) -> Structure | None:
    """The object or list that the whole text is."""
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def is_fenced(text: str) -> bool:
    """Whether most of the text is JSON in a fence."""
    return any(len(fence[0]) > len(text) / 3 and parse(fence[2]) is not None for fence in _FENCE.finditer(text))


def find(text: str) -> Structure | None:
    """The longest that has a fence, or else the longest of all. A part of broken JSON does not count."""
    for candidates in ([text], [fence[2] for fence in _FENCE.finditer(text)], _outermost_brackets(text)):
        for value in map(parse, sorted(candidates, key=len, reverse=True)):
            if value is not None:
                return value
    return None


def _outermost_brackets(text: str) -> Iterator[str]:
    end = 0
    while opening := _OPENING.search(text, end):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in "{[") - (token[0] in "}]")
            end = token.end()
            if not depth:
                yield text[opening.start() : end]
                break
