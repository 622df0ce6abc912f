"""A chat template as values with fixed text between them, found by rendering it rather than by reading it.

The values are a conversation's own: each message's content, each tool, and the name and arguments of each call. The
text between two depends on their kinds alone, on whether there are tools, and on whether the last question is past.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, NamedTuple

from stagelm.encoding.chat import ChatFormat
from stagelm.errors import BadRowError
from stagelm.reading.conversation import Conversation, Message

_WORD = re.compile(r"QZ\w{5}ZQ")  # no template holds one; Mistral wants a call's id to have nine characters

# A letter for each message. c calls a tool, C two, and r says something beside its call; t is a tool's result.
_CHATS = ("u", "uau", "uauau")
_IN_A_CALL = ("uct", "urt", "uCtt", "uctct", "uctrt", "uauct", "uctauctrt")  # the model is given a result
_PAST_A_CALL = ("uctau", "urtau", "uCttau", "uctu", "uctrtctau")  # the user has asked again


class Place(NamedTuple):
    has_tools: bool
    is_recent: bool  # in a message after the user's last
    after: str
    before: str


@dataclass(frozen=True)
class Style:
    """Where a template puts the values, and how it writes them. None is for what it is not known to show."""

    system: Literal["first", "last"] = "first"  # last: before the last message, if that is the user's
    tools: Literal["first", "after_system", "last"] | None = None  # last: before the user's last message
    tool_indent: int | None = None
    shows_tool_types: bool = True
    calls: bool = False
    shows_content_with_calls: bool = True
    ids: Literal["before", "after"] | None = None  # the arguments of a call, and a result
    quotes_results: bool = False
    reasoning: Literal["all", "recent"] | None = None
    greets: bool = False  # the assistant may speak first

    def with_id(self, value: list[Any], its_id: list[Any]) -> list[Any]:
        if self.ids is None:
            return value
        return its_id + value if self.ids == "before" else value + its_id


class TemplateParts:
    """`texts` is empty for a template that does not have this form."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self.style, self.texts = chat, Style(), dict[Place, str]()
        self._try(system=["first", "last"])
        if not self.texts:
            return
        if chat.shows_tools:
            self._try(tools=["after_system", "first", "last"], tool_indent=[None, 4, 2], shows_tool_types=[True, False])
        if chat.shows_calls:
            ids, both = [None, "after", "before"], [True, False]
            self._try(calls=[True], shows_content_with_calls=both, ids=ids, quotes_results=[False, True])
        self._try(reasoning=["all", "recent"])
        self._try(greets=[True])
        self.trimmed = self._trimmed_kinds()

    def _try(self, **choices: list[Any]) -> None:
        """Take the first of these styles that explains all that the template makes of the probes."""
        for values in product(*choices.values()):
            style = replace(self.style, **dict(zip(choices, values, strict=True)))
            texts = self._texts(style)
            if texts and texts != self.texts:
                self.style, self.texts = style, texts
                return

    def _rendered(self, style: Style, padding: str = "") -> Iterator[tuple[Conversation, str]]:
        """What the template refuses, Ollama's will refuse too."""
        systems = ("", "s") if self._chat.shows_system else ("",)
        chats = list(_CHATS)
        if style.calls:
            chats += _IN_A_CALL + _PAST_A_CALL
        if style.greets:
            chats.append("au")
        tool_counts, reasonings = range(3 if style.tools else 1), range(3 if style.reasoning else 1)
        for system, letters, tools, reasons in product(systems, chats, tool_counts, reasonings):
            conversation = _probe(system + letters, tools, reasons, padding)
            with suppress(BadRowError):
                yield conversation, self._chat.prompt_text(conversation)

    def _texts(self, style: Style) -> dict[Place, str]:
        texts: dict[Place, str] = {}
        for conversation, rest in self._rendered(style):
            after = "start"
            for kind, is_recent, value in [*_values(conversation, style), ("end", False, "")]:
                text, found, rest = rest.partition(value) if value else (rest, "end", "")
                place = Place(conversation.tools is not None, is_recent, after, kind)
                if not found or _WORD.search(text) or texts.setdefault(place, text) != text:
                    return {}
                after = kind
        return texts

    def _trimmed_kinds(self) -> set[str]:
        """Those whose white space the template strips."""
        shown = [
            (kind, value in text)
            for conversation, text in self._rendered(self.style, padding=" ")
            for kind, _, value in _values(conversation, self.style)
        ]
        return {kind for kind, is_whole in shown if not is_whole}

    def call_tag(self) -> str:
        """What the model writes before a call's JSON."""
        prompt = self.texts.get(Place(True, False, "user", "end"), "")
        call, thought = self.texts.get(Place(True, True, "user", "name"), ""), self._chat.thought
        written = call.removeprefix(prompt[: thought.in_prompt(prompt)[1]]).rpartition(thought.closer)[2]
        return written.partition("{")[0].strip()


def _probe(letters: str, tools: int, reasons: int, padding: str) -> Conversation:
    """Of the assistant's messages, `reasons` 1 gives reasoning to every other, and 2 to all."""
    words = (f"QZ{number:05d}ZQ" for number in range(99))
    messages: list[Message] = []
    ids: list[str] = []
    for place, letter in enumerate(letters):
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        content = f'{padding}{next(words)}"{next(words)}{padding}'
        message: Message = {"role": role, "content": "" if letter in "cC" else content}
        if role == "assistant" and (reasons == 2 or (reasons and place % 4 < 2)):
            message["reasoning_content"] = next(words)
        if letter in "cCr":
            ids = [next(words) for _ in range(2 if letter == "C" else 1)]
            message["tool_calls"] = [{"type": "function", "id": i, "function": _probe_call(words)} for i in ids]
        if letter == "t":
            message["tool_call_id"] = ids.pop(0)
        messages.append(message)
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "d"}}, "required": ["a"]}
    described = [{"name": next(words), "description": "d", "parameters": parameters} for _ in range(tools)]
    return Conversation(messages, [{"type": "function", "function": function} for function in described] or None)


def _probe_call(words: Iterator[str]) -> dict[str, Any]:
    return {"name": next(words), "arguments": {"a": next(words), "b": [1, 2]}}


def _values(conversation: Conversation, style: Style) -> Iterator[tuple[str, bool, str]]:
    """The kind of each, whether it is recent, and its text. `ollama_template` walks a conversation in the same way."""
    messages = conversation.messages
    question = max(i for i, message in enumerate(messages) if message["role"] == "user")
    system = [("system", False, message["content"]) for message in messages[:1] if message["role"] == "system"]
    shown = [tool if style.shows_tool_types else tool["function"] for tool in conversation.tools or ()]
    tools = [("tool", False, json.dumps(tool, indent=style.tool_indent)) for tool in shown]
    if style.tools == "first":
        yield from tools
    if style.system == "first":
        yield from system
    if style.tools == "after_system":
        yield from tools
    for i, message in list(enumerate(messages))[len(system) :]:
        if i == question and style.tools == "last":
            yield from tools
        if i == question == len(messages) - 1 and style.system == "last":
            yield from system
        yield from ((kind, i > question, text) for kind, text in _message_values(message, style, i > question))


def _message_values(message: Message, style: Style, is_recent: bool) -> Iterator[tuple[str, str]]:
    content, calls = message["content"], message.get("tool_calls", ())
    if "reasoning_content" in message and (style.reasoning == "all" or is_recent):
        yield "reasoning", message["reasoning_content"]
    if message["role"] == "tool":
        result = "result", json.dumps(content) if style.quotes_results else content
        yield from style.with_id([result], [("result_id", message["tool_call_id"])])
    elif not calls:
        yield message["role"], content
    elif content and style.shows_content_with_calls:
        yield "content", content
    for call in calls:
        yield "name", call["function"]["name"]
        yield from style.with_id([("arguments", json.dumps(call["function"]["arguments"]))], [("call_id", call["id"])])
