"""A key that holds prose and is not used is most likely a mistake: a passage beside a question, or its options."""

import re
from collections.abc import Iterator
from typing import Any

from stagelm.errors import printable
from stagelm.reading.conversation import Conversation
from stagelm.reading.json_values import as_written
from stagelm.reading.shapes import Parsed

_OPTION = re.compile(r"(op|option|choice|distractor|ending|sol|answer|endings|candidates)[_ ]?\w?s?|[a-e]")
_OF_AN_ANSWER = re.compile("solution|rationale|explanation|reason|thinking|thought|cot|steps|answer|response|output")
_FEWEST_WORDS = 3
_FEWEST_IDEOGRAPHS = 6  # in scripts that put no spaces between words


def prose_in(parsed: Parsed, key: str) -> str | None:
    """The beginning of an unused key's value, if that is prose which the example lacks."""
    fields = parsed.row.value if isinstance(parsed.row.value, dict) else {}
    value = next((value for name, value in fields.items() if name.strip().lower() == key), None)
    texts = [text for text in _texts(value) if text.strip()]
    seen = parsed.texts()
    texts = [text for text in texts if not any(text.strip() in own for own in seen)]
    is_rendering = any(len(own) > 20 and own in text for text in texts for own in seen[-1:])  # Alpaca's "text"
    if is_rendering or not texts or not (_OPTION.fullmatch(key) or any(map(_is_prose, texts))):
        return None
    return printable(value if isinstance(value, str) else as_written(value), 70)


def setting_for(parsed: Parsed, keys: list[str]) -> str:
    """What would put these keys into the example."""
    if not parsed.prompt_keys:
        if isinstance(parsed.content, Conversation):
            return "put it into the messages, or build the example with prompt_template and answer_template"
        return f'set text_key, or learn the text as an answer: prompt_template: "{{{keys[0]}}}", answer_key: text'
    options = [key for key in keys if _OPTION.fullmatch(key)]
    of_answer = [key for key in keys if key not in options and _OF_AN_ANSWER.search(key)]
    before = [key for key in keys if key not in options + of_answer]
    sides = {
        "prompt": (before + options) and [*before, *parsed.prompt_keys, *options],
        "answer": of_answer and [*of_answer, parsed.answer_key or "answer"],
    }
    templates = {side: r"\n\n".join(f"{{{key}}}" for key in names) for side, names in sides.items() if names}
    settings = [
        f"add it to {side}_template" if f"{side}_template" in text else f'set {side}_template: "{text}"'
        for side, text in templates.items()
    ]
    return printable(" and ".join(settings))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_prose(text: str) -> bool:
    start = text[:200]
    words = [word for word in start.split() if any(map(str.isalpha, word))]
    return len(words) >= _FEWEST_WORDS or sum(ord(letter) >= 0x0E00 for letter in start) >= _FEWEST_IDEOGRAPHS
