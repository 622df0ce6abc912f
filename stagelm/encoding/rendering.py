"""A conversation as text, by the tokenizer's chat template, in whichever form that template takes its messages."""

import json
from collections.abc import Callable
from typing import Any

from jinja2 import Template, TemplateError
from jinja2.runtime import Context
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import _compile_jinja_template

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.media import Media
from stagelm.reading.conversation import Conversation, Message

# Words that no template holds, to find where it puts a question, an answer and reasoning.
QUESTION, ANSWER, REASONING = "JXQZ", "QZXJ", "XJZQ"
ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}


def probe_tools(name: str = "f") -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "d"}}, "required": ["a"]}
    return [{"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}]


def probe_call(*names: str) -> Message:
    calls = [
        {"type": "function", "id": f"call{number:05d}", "function": {"name": name, "arguments": {"a": 1}}}
        for number, name in enumerate(names, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class Renderer:
    def __init__(self, tokenizer: TokenizersBackend, placeholder: Callable[[str], str] | None) -> None:
        self._tokenizer, self._placeholder = tokenizer, placeholder
        self._shown_media: dict[str, bool] = {}
        self._templates: dict[bool, tuple[Template, dict[str, Any]]] = {}  # some tokenizers have another for tools
        self._choose_form()
        self._arguments_as_text = False
        self._arguments_as_text = not self.shows(ASKING, probe_call(ANSWER))

    def _choose_form(self) -> None:
        """Some templates take content only as typed parts, and some only run with a list of tools."""
        self._no_tools: list[Any] | None
        causes = []
        for self._typed_content, self._no_tools in ((False, None), (True, None), (False, [])):
            try:
                if ANSWER in self.render(Conversation([ASKING, ANSWERING])):
                    self.render(Conversation([ASKING]), generation_prompt=True)
                    return
                causes.append("does not show the content of an assistant message.")
            except BadRowError as error:
                remedy = " Give that in chat_template_kwargs." if str(error).endswith("is undefined") else ""
                causes.append(f"cannot show one question and its answer: {error.__cause__}.{remedy}")
        raise StagelmError(f"The chat template {printable(causes[0], 300)}")

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        """What `apply_chat_template` gives, at a third of its cost: each row is rendered twice for each turn."""
        has_tools = conversation.tools is not None
        if has_tools not in self._templates:
            self._templates[has_tools] = self._compile(conversation.tools)
        template, constants = self._templates[has_tools]
        is_typed = self._typed_content
        values = constants | conversation.template_kwargs
        values["messages"] = [m if len(m) == 2 and not is_typed else self._adapted(m) for m in conversation.messages]
        values["tools"] = conversation.tools if has_tools else self._no_tools
        values["add_generation_prompt"] = generation_prompt
        try:
            context = Context(template.environment, values, template.name, template.blocks)
            return "".join(template.root_render_func(context))
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRowError(f"the chat template refuses it: {printable(str(error), 200)}") from error

    def attempt(self, *messages: Message, tools: Any = None, prompt: bool = False, **kwargs: Any) -> str:
        """Empty if the template refuses them."""
        try:
            return self.render(Conversation(list(messages), tools, kwargs), prompt)
        except BadRowError:
            return ""

    def shows(self, *messages: Message, tools: Any = None) -> bool:
        """Many templates leave out, without a word, what they do not know."""
        return ANSWER in self.attempt(*messages, tools=tools)

    def _compile(self, tools: Any) -> tuple[Template, dict[str, Any]]:
        try:
            template = _compile_jinja_template(self._tokenizer.get_chat_template(tools=tools))
        except (TemplateError, ValueError) as error:
            raise StagelmError(f"The chat template cannot be used: {printable(str(error), 200)}") from error
        return template, {**template.globals, **self._tokenizer.special_tokens_map, "documents": None}

    def _adapted(self, message: Message) -> Message:
        if "parts" in message:
            message = message | {"content": self._with_media(message["parts"])}
        if self._typed_content and isinstance(message["content"], str):
            message = message | {"content": typed_parts([message["content"]])}
        if "reasoning_content" in message:  # templates know it by any of these names
            message = message | dict.fromkeys(("thinking", "reasoning", "tool_plan"), message["reasoning_content"])
        return _with_text_arguments(message) if "tool_calls" in message and self._arguments_as_text else message

    def _with_media(self, parts: list[str | Media]) -> str | list[dict[str, str]]:
        """Typed parts if the template knows them, so that the prompt is the one that the model's processor makes."""
        kinds = [part.type for part in parts if isinstance(part, Media)]
        if self._placeholder is None:
            raise BadRowError(f"it has {kinds[0]}, but the model takes text alone")
        for kind in set(kinds) - self._shown_media.keys():
            content = typed_parts([Media(kind, ""), QUESTION])
            self._shown_media[kind] = self._placeholder(kind) in self.attempt({"role": "user", "content": content})
        if all(self._shown_media[kind] for kind in kinds):
            return typed_parts(parts)
        return "".join(part if isinstance(part, str) else self._placeholder(part.type) for part in parts)


def typed_parts(parts: list[str | Media], with_files: bool = False) -> list[dict[str, str]]:
    def typed(part: Media) -> dict[str, str]:
        known_by_key = {"audio": ""} if part.type == "audio" else {}  # to Qwen2-Audio's template
        return {"type": part.type} | ({"path": part.uri} if with_files else known_by_key)

    return [{"type": "text", "text": part} if isinstance(part, str) else typed(part) for part in parts]


def _with_text_arguments(message: Message) -> Message:
    """Some templates paste a call's arguments in as text instead of encoding them."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
