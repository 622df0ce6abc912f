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
_WITH_CALLS = (
    "uct",
    "urt",
    "uCtt",
    "uctct",
    "uctrt",
    "uctau",
    "urtau",
    "uCttau",
    "uctu",
    "uauct",
    "uctauctrt",
    "uctrtctau",
)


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
    shows_remarks: bool = True  # the content beside a call
    ids: Literal["before", "after"] | None = None  # the arguments of a call, and a result
    quotes_results: bool = False
    reasoning: Literal["all", "recent"] | None = None
    greets: bool = False  # the assistant may speak first

    def with_id(self, value: list[Any], its_id: list[Any]) -> list[Any]:
        return its_id * (self.ids == "before") + value + its_id * (self.ids == "after")


class TemplateParts:
    """`texts` is empty for a template of another build than this."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self.style, self.texts = chat, Style(), dict[Place, str]()
        self._try(system=["first", "last"])
        if not self.texts:
            return
        if chat.shows_tools:
            self._try(tools=["after_system", "first", "last"], tool_indent=[None, 4, 2], shows_tool_types=[True, False])
        if chat.shows_calls:
            self._try(
                calls=[True], shows_remarks=[True, False], ids=[None, "after", "before"], quotes_results=[False, True]
            )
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
        chats = _CHATS + _WITH_CALLS * style.calls + ("au",) * style.greets
        for system, letters, tools, reasons in product(
            systems, chats, range(3 if style.tools else 1), range(3 if style.reasoning else 1)
        ):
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
            ids = [next(words) for _ in range(1 + (letter == "C"))]
            functions = [{"name": next(words), "arguments": {"a": next(words), "b": [1, 2]}} for _ in ids]
            message["tool_calls"] = [
                {"type": "function", "id": i, "function": f} for i, f in zip(ids, functions, strict=True)
            ]
        messages.append(message | ({"tool_call_id": ids.pop(0)} if letter == "t" else {}))
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "d"}}, "required": ["a"]}
    described = [{"name": next(words), "description": "d", "parameters": parameters} for _ in range(tools)]
    return Conversation(messages, [{"type": "function", "function": own} for own in described] or None)


def _values(conversation: Conversation, style: Style) -> Iterator[tuple[str, bool, str]]:
    """The kind of each, whether it is recent, and its text. `ollama_template` walks a conversation in the same way."""
    messages = conversation.messages
    question = max(i for i, message in enumerate(messages) if message["role"] == "user")
    system = [("system", False, message["content"]) for message in messages[:1] if message["role"] == "system"]
    shown = [tool if style.shows_tool_types else tool["function"] for tool in conversation.tools or ()]
    tools = [("tool", False, json.dumps(tool, indent=style.tool_indent)) for tool in shown]
    yield from (
        tools * (style.tools == "first") + system * (style.system == "first") + tools * (style.tools == "after_system")
    )
    for i, message in list(enumerate(messages))[len(system) :]:
        if i == question:
            yield from tools * (style.tools == "last") + system * (style.system == "last" and i == len(messages) - 1)
        yield from ((kind, i > question, text) for kind, text in _of_a_message(message, style, i > question))


def _of_a_message(message: Message, style: Style, is_recent: bool) -> Iterator[tuple[str, str]]:
    content, calls = message["content"], message.get("tool_calls", ())
    if "reasoning_content" in message and (style.reasoning == "all" or is_recent):
        yield "reasoning", message["reasoning_content"]
    if message["role"] == "tool":
        result = "result", json.dumps(content) if style.quotes_results else content
        yield from style.with_id([result], [("result_id", message["tool_call_id"])])
    elif not calls:
        yield message["role"], content
    elif content and style.shows_remarks:
        yield "remark", content
    for call in calls:
        yield "name", call["function"]["name"]
        yield from style.with_id([("arguments", json.dumps(call["function"]["arguments"]))], [("call_id", call["id"])])
