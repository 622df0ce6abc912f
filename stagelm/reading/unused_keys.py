"""A key that holds prose and is not used is most likely a mistake: a passage beside a question, or its options."""

import re
from collections.abc import Iterator
from typing import Any

from stagelm.errors import printable
from stagelm.reading.conversation import Conversation
from stagelm.reading.json_values import as_written
from stagelm.reading.shapes import Parsed

_OPTION = re.compile(r"(op|option|choice|distractor|ending|sol|answer|endings|candidates)[_ ]?\w?s?|[a-e]")
_REASONING = re.compile("rationale|explanation|reason|thinking|thought|cot|steps")
_AN_ANSWER = re.compile("solution|answer|response|output|completion|summary|target|chosen")
_UNWANTED = re.compile(r"incorrect|wrong|rejected|negative|canary|licen[cs]e|^(tests?|source|test_list)$")
_FEWEST_WORDS = 3
_FEWEST_IDEOGRAPHS = 6  # in scripts that put no spaces between words


def prose_in(parsed: Parsed, key: str) -> str | None:
    """The beginning of an unused key's value, if that is prose which the example lacks."""
    fields = parsed.row.value if isinstance(parsed.row.value, dict) else {}
    value = next((value for name, value in fields.items() if name.strip().lower() == key), None)
    texts = [text for text in _texts(value) if text.strip()]
    seen = parsed.texts()
    texts = [text for text in texts if not any(text.strip() in shown for shown in seen)]
    is_rendering = any(len(last) > 20 and last in text for text in texts for last in seen[-1:])  # Alpaca's "text"
    if is_rendering or not texts or not (_OPTION.fullmatch(key) or any(map(_is_prose, texts))):
        return None
    return printable(value if isinstance(value, str) else as_written(value), 70)


def setting_for(parsed: Parsed, keys: list[str]) -> str:
    """What would put these keys into the example."""
    if not parsed.prompt_keys:
        if isinstance(parsed.content, Conversation):
            return "put it into the messages, or build the example with prompt_template and answer_template"
        return f'set text_key, or learn the text as an answer: prompt_template: "{{{keys[0]}}}", answer_key: text'
    wanted = [key for key in keys if not _UNWANTED.search(key)]
    options = [key for key in wanted if _OPTION.fullmatch(key) and key != "answer"]
    reasons = [key for key in wanted if _REASONING.search(key)]
    answers = [key for key in wanted if _AN_ANSWER.search(key) and key not in options + reasons]
    before = [key for key in wanted if key not in options + reasons + answers]
    settings = []
    if before or options:
        settings.append(_template("prompt", [*before, *parsed.prompt_keys, *options]))
    if reasons:
        settings.append(_template("answer", [*reasons, parsed.answer_key or "answer"]))
    if answers:
        settings.append(f'set answer_key: "{answers[0]}" to learn that instead')
    return printable("; or ".join(settings) or f'name it in prompt_template, as "{{{keys[0]}}}"')


def _template(side: str, keys: list[str]) -> str:
    if f"{side}_template" in keys:
        return f"add it to {side}_template"
    return f'set {side}_template: "' + r"\n\n".join(f"{{{key}}}" for key in keys) + '"'


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_prose(text: str) -> bool:
    start = text[:200]
    words = [word for word in start.split() if any(map(str.isalpha, word)) and "://" not in word]
    return len(words) >= _FEWEST_WORDS or sum(ord(letter) >= 0x0E00 for letter in start) >= _FEWEST_IDEOGRAPHS
