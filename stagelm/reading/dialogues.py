"""Conversations that are not written as messages: speakers with their texts, texts that alternate, or a transcript."""

import re
from typing import Any

from stagelm.reading.conversation import Message
from stagelm.reading.json_values import is_message
from stagelm.reading.messages import ROLE_OF

_SPEAKERS = ("speaker", "name", "author", "sender", "participant", "role")
_TEXTS = ("text", "utterance", "message", "content")
_ROLE_OF_SPEAKER = ROLE_OF | dict.fromkeys(
    ("customer", "client", "usr", "seeker", "speaker", "patient", "student"), "user"
)
_ROLE_OF_SPEAKER |= dict.fromkeys(
    ("agent", "system", "sys", "supporter", "listener", "doctor", "teacher", "tutor"), "assistant"
)
_ALTERNATING = re.compile("dialog(ue)?|conversation|utterances")  # "turns" are often the user's alone

_ANTHROPIC = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
# ChatML, Llama 3, Zephyr and Phi, Gemma, DeepSeek, and Llama 2.
_HEADER = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>|<[|｜](system|user|assistant)[|｜]>"
    r"|<start_of_turn>(\w+)\n|(\[INST\]|\[/INST\])",
    re.IGNORECASE,
)
_BETWEEN_TURNS = re.compile(r"(?:<[|｜][\w▁]{2,30}[|｜]>|</?s>|<[be]os>|<end_of_turn>)")
_LLAMA_SYSTEM = re.compile(r"\s*<<SYS>>(.*?)<</SYS>>", re.DOTALL)


def is_a_dialogue(key: str, value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    if isinstance(value[0], str):
        return len(value) > 1 and bool(_ALTERNATING.fullmatch(key))
    return is_message(value[0]) or all(map(_spoken, value)) or all(map(_exchange, value))


def as_turns(items: list[Any]) -> list[Any]:
    """Messages stay as they are."""
    if len(items) > 1 and all(isinstance(item, str) for item in items):
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(items)]
    exchanges = [_exchange(item) for item in items if not is_message(item)]
    if exchanges and len(exchanges) == len(items) and all(exchanges):
        return [message for exchange in exchanges for message in exchange]
    if not items or (is_message(items[0]) and not items[0].keys().isdisjoint(("content", "value", "parts"))):
        return items
    spoken = list(map(_spoken, items))
    return spoken if all(spoken) else items


def _exchange(item: Any) -> list[Message]:
    """Of an object such as {"human": ..., "assistant": ...}."""
    said = (
        {ROLE_OF.get(str(key).lower(), str(key)): text for key, text in item.items()} if isinstance(item, dict) else {}
    )
    roles = ("user", "assistant")
    return [{"role": role, "content": said[role]} for role in roles] if said.keys() == {*roles} else []


def _spoken(item: Any) -> Message | None:
    fields = {str(key).lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    speaker, text = (next((key for key in keys if key in fields), "") for keys in (_SPEAKERS, _TEXTS))
    role = (ROLE_OF if speaker == "role" else _ROLE_OF_SPEAKER).get(str(fields.get(speaker)).strip().lower())
    return {"role": role, "content": fields[text]} if role and text else None


def from_anthropic(text: Any) -> list[Message] | None:
    """One that is a prompt ends by naming the assistant."""
    found = _ANTHROPIC.match(text) if isinstance(text, str) else None
    if not found or found[1] != "Human" or "\n\nAssistant:" not in text:
        return None
    parts = _ANTHROPIC.split(text)[1:]
    messages = [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    return messages[:-1] if not messages[-1]["content"].strip() and len(messages) % 2 == 0 else messages


def last_answer_start(text: str) -> int | None:
    """In a text that one of the common chat templates has rendered: the place after the last header of an answer."""
    ends = [header.end() for header in _HEADER.finditer(text) if _role_of(header) == "assistant"]
    return len(text) - len(text[ends[-1] :].lstrip("\n")) if ends and _opens_with_a_header(text) else None


def from_rendered(text: str) -> list[Message] | None:
    """The messages of such a text. None if it is not one."""
    headers, messages = list(_HEADER.finditer(text)), []
    if not (_opens_with_a_header(text) and all(map(_role_of, headers))):
        return None
    for header, end in zip(headers, [*(later.start() for later in headers[1:]), len(text)], strict=True):
        content = without_markers(text[header.end() : end])
        if system := _LLAMA_SYSTEM.match(content):
            messages.append({"role": "system", "content": system[1].strip()})
            content = content[system.end() :]
        if content.strip():
            messages.append({"role": _role_of(header), "content": content.strip()})
    return messages


def without_markers(text: str) -> str:
    return _BETWEEN_TURNS.sub("", text).strip()


def _opens_with_a_header(text: str) -> bool:
    first = _HEADER.search(text, 0, 200)
    return first is not None and not without_markers(text[: first.start()])


def _role_of(header: re.Match[str]) -> str | None:
    name = header[header.lastindex or 0].lower()
    return {"[inst]": "user", "[/inst]": "assistant"}.get(name) or ROLE_OF.get(name)
