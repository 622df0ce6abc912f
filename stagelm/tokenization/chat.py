"""Prompts and answers from any chat template, found by rendering it rather than by reading it.

A turn's prompt is what inference would give the model: the messages before it, with the generation prompt. Its
answer is what the template adds once the turn is there, up to the end token. The two are tokenised apart, so no
merge can cross the boundary.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import Template, TemplateError
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import _compile_jinja_template

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.media import Media
from stagelm.reading.conversation import Conversation, Message
from stagelm.tokenization.segments import Place, Segmenter

_PROBE = "QZXJ"


@dataclass(frozen=True)
class FittedPrompt:
    ids: list[int]
    dropped_turns: int
    cut_tokens: int
    is_emptied: bool


class ChatFormat:
    """A tokenizer's template, and what probing it has shown. Conversations must have passed through `guard`."""

    def __init__(self, tokenizer: TokenizersBackend, placeholder: Callable[[str], str] | None = None) -> None:
        self.tokenizer, self._placeholder = tokenizer, placeholder
        self._shown_media: dict[str, bool] = {}
        self._templates: dict[bool, tuple[Template, dict[str, Any]]] = {}  # some tokenizers have another for tools
        self._arguments_as_text = False
        question = {"role": "user", "content": "?"}
        try:
            prompt = self.prompt_text(Conversation([question]))
            whole = self.render(Conversation([question, {"role": "assistant", "content": _PROBE}]))
        except BadRowError as error:
            raise StagelmError(f"The chat template cannot show one question and its answer: {error}.") from error
        if _PROBE not in whole:
            raise StagelmError("The chat template does not show the content of an assistant message.")
        trailer = whole.rpartition(_PROBE)[2]
        # Some tokenizers do not call their role markers special. Reasoning tags, though, belong in users' text.
        added = tokenizer.added_tokens_decoder.values()
        framing = {t.content for t in added if t.content in prompt + trailer and "think" not in t.content}
        markers = {t.content for t in added if t.special} | {token for token in framing if token.strip()}
        self.segmenter = Segmenter(tokenizer, markers)
        end = self.segmenter.pattern.search(trailer)
        self._end = end[0] if end else str(tokenizer.eos_token)
        self._after_end = trailer[end.end() :] if end else trailer
        self.end_id = self.segmenter.encode([(self._end, Place.START)])[0][-1]
        self.stop_ids = {self.end_id, int(tokenizer.eos_token_id)}
        self.starts_with_bos = bool(tokenizer.bos_token) and prompt.startswith(str(tokenizer.bos_token))
        self._probe_features(question)

    def _probe_features(self, question: Message) -> None:
        """Find out what the template shows. Many leave out, without a word, what they do not know."""

        def shows(*messages: Message, tools: Any = None) -> bool:
            try:
                return _PROBE in self.render(Conversation(list(messages), tools))
            except BadRowError:
                return False

        def call(name: str) -> Message:
            function = {"name": name, "arguments": {"a": 1}}
            calls = [{"type": "function", "id": "call00001", "function": function}]
            return {"role": "assistant", "content": "", "tool_calls": calls}

        if not shows(question, call(_PROBE)):
            self._arguments_as_text = True
        self.shows_calls = shows(question, call(_PROBE))
        result = {"role": "tool", "content": _PROBE, "tool_call_id": "call00001", "name": "f"}
        self.shows_results = shows(question, call("f"), result)
        self.shows_system = shows({"role": "system", "content": _PROBE}, question)
        schema = {"name": _PROBE, "description": "d", "parameters": {"type": "object", "properties": {}}}
        self.shows_tools = shows(question, tools=[{"type": "function", "function": schema}])
        if self.shows_calls:  # a call may end with a token of its own
            calling = Conversation([question, call("f")])
            answer = self.answer_text(calling, self.prompt_text(calling.before(1)))
            self.stop_ids.add(self.segmenter.encode([(answer, Place.START)])[0][-1])

    def guard(self, conversation: Conversation) -> Conversation:
        """Make sure that markers in the conversation's text stay text."""
        return Conversation(self.segmenter.guard(conversation.messages), self.segmenter.guard(conversation.tools))

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        """What `apply_chat_template` gives, at a third of its cost: each row is rendered twice for each turn."""
        has_tools = conversation.tools is not None
        if has_tools not in self._templates:
            self._templates[has_tools] = self._compile(conversation.tools)
        template, constants = self._templates[has_tools]
        messages = [m if len(m) == 2 else self._for_template(m) for m in conversation.messages]
        values = {"messages": messages, "tools": conversation.tools, "add_generation_prompt": generation_prompt}
        try:
            return "".join(template.root_render_func(template.new_context(constants | values, shared=True)))
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRowError(f"the chat template refuses it: {printable(str(error), 200)}") from error

    def _compile(self, tools: Any) -> tuple[Template, dict[str, Any]]:
        try:
            template = _compile_jinja_template(self.tokenizer.get_chat_template(tools=tools))
        except (TemplateError, ValueError) as error:
            raise StagelmError(f"The chat template cannot be used: {printable(str(error), 200)}") from error
        return template, {**template.globals, **self.tokenizer.special_tokens_map, "documents": None}

    def _with_media(self, parts: list[str | Media]) -> str | list[dict[str, str]]:
        """Typed parts if the template knows them, so that the prompt is the one that the model's processor makes."""
        kinds = [part.type for part in parts if isinstance(part, Media)]
        if self._placeholder is None:
            raise BadRowError(f"it has {kinds[0]}, but the model takes text alone")
        for kind in set(kinds) - self._shown_media.keys():
            placeholder, content = self._placeholder(kind), [{"type": kind}, {"type": "text", "text": _PROBE}]
            try:
                self._shown_media[kind] = placeholder in self.render(
                    Conversation([{"role": "user", "content": content}])
                )
            except BadRowError:
                self._shown_media[kind] = False
        if all(self._shown_media[kind] for kind in kinds):
            return typed_parts(parts)
        return "".join(part if isinstance(part, str) else self._placeholder(part.type) for part in parts)

    def _for_template(self, message: Message) -> Message:
        if "parts" in message:
            message = message | {"content": self._with_media(message["parts"])}
        if "reasoning_content" in message:  # templates know it by either name
            message = message | {"thinking": message["reasoning_content"]}
        return _with_text_arguments(message) if self._arguments_as_text and "tool_calls" in message else message

    def prompt_text(self, conversation: Conversation) -> str:
        return self.render(conversation, generation_prompt=True)

    def answer_text(self, conversation: Conversation, prompt: str) -> str:
        """What the model must write after `prompt` for the conversation's last message, end token included."""
        whole = self.render(conversation)
        start = len(prompt) if whole.startswith(prompt) else self._answer_start(conversation, prompt, whole)
        answer = whole[start:].removesuffix(self._after_end)
        return answer.rstrip() if self.segmenter.ends_with_marker(answer.rstrip()) else answer + self._end

    def _answer_start(self, conversation: Conversation, prompt: str, whole: str) -> int:
        """For templates that word a prompt anew once it is answered, as by moving the system prompt."""
        stand_in = [*conversation.messages[:-1], {"role": "assistant", "content": _PROBE}]
        content_start = _shared_length(whole, self.render(replace(conversation, messages=stand_in)))
        for length in range(min(len(prompt), 40), 3, -1):
            found = whole.rfind(prompt[-length:], max(content_start - 80, 0), content_start)
            if found >= 0:
                return found + length
        return content_start

    def between_answers(self, messages: list[Message]) -> list[int]:
        """What the template puts after an answer's end token to show these messages, and to ask for the next."""
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        conversation = Conversation([*before, *self.guard(Conversation(messages)).messages])
        hidden = self.hidden_part(conversation)
        if hidden:
            raise BadRowError(f"the chat template cannot show {hidden}")
        text = self.prompt_text(conversation).partition(_PROBE)[2]
        return self.segmenter.encode(
            [(text.partition(self._end)[2] if self._end in text else text, Place.AFTER_MARKER)]
        )[0]

    def hidden_part(self, conversation: Conversation) -> str | None:
        """What of its tool use the template would leave out."""
        if not self.shows_calls and any("tool_calls" in message for message in conversation.messages):
            return "tool calls"
        if not self.shows_results and any(message["role"] == "tool" for message in conversation.messages):
            return "tool results"
        return None

    def answer_place(self, prompt: str) -> Place:
        return Place.AFTER_MARKER if self.segmenter.ends_with_marker(prompt) else Place.WITHIN_TEXT

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        return self.segmenter.encode([(self.prompt_text(conversation), Place.START)])[0]

    def drop_turns(self, conversation: Conversation, room: int) -> Conversation:
        """Drop the oldest exchanges until the prompt fits `room` tokens, or until only the last is left."""
        starts = conversation.exchange_starts()
        first = bisect_left(starts[:-1], True, key=lambda i: len(self.prompt_ids(conversation.since(i))) <= room)
        return conversation.since(starts[first])

    def fit_prompt(self, conversation: Conversation, room: int) -> FittedPrompt:
        """Drop old turns, then cut text from its left. Markers and system prompt stay, even if they exceed `room`."""
        kept = self.drop_turns(conversation, room)
        dropped = len(conversation.messages) - len(kept.messages)
        ids = self.prompt_ids(kept)
        uncut, emptied = len(ids), []
        for i, message in enumerate(kept.messages):
            if len(ids) <= room:
                break
            if message["role"] == "system":
                continue
            kept = replace(kept, messages=[*kept.messages[:i], message | {"content": ""}, *kept.messages[i + 1 :]])
            emptied = self.prompt_ids(kept)
            start = _shared_length(ids, emptied)  # where this message's text begins
            ids = ids[:start] + ids[start + len(ids) - room :] if len(emptied) < room else emptied
        return FittedPrompt(ids, dropped, uncut - len(ids), ids == emptied)

    def text_ids(self, text: str) -> list[int]:
        """The beginning of a plain document, without the template."""
        return self.text_start() + self.segmenter.plain(Place.START).encode(text, add_special_tokens=False).ids

    def text_start(self) -> list[int]:
        """What precedes a plain document, so that its first token can be predicted too."""
        bos = self.tokenizer.bos_token_id
        return [self.tokenizer.eos_token_id if bos is None else bos]


def typed_parts(parts: list[str | Media], with_files: bool = False) -> list[dict[str, str]]:
    def typed(part: Media) -> dict[str, str]:
        return {"type": part.type} | ({"path": part.uri} if with_files else {})

    return [{"type": "text", "text": part} if isinstance(part, str) else typed(part) for part in parts]


def _shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _with_text_arguments(message: Message) -> Message:
    """Some templates paste a call's arguments in as text instead of encoding them."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
