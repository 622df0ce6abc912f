"""One form for messages and tools, from the many that OpenAI, ShareGPT and their kin use."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stagelm.errors import BadRowError, printable
from stagelm.media import Media
from stagelm.reading.content_blocks import plain_tools, split_blocks
from stagelm.reading.conversation import Message
from stagelm.reading.json_files import parse_json
from stagelm.reading.json_values import as_text, describe, is_scalar, lowered
from stagelm.reading.media_fields import media_of_part

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatbot", "chatgpt", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
}
ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
CALLING_ROLES = ("function_call", "tool_call")  # the message's text is the call itself, as JSON
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "toolcalls", "function_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_WEIGHTS = ("weight", "train", "training")
# With the value by which each keeps a turn from bearing loss. Any but 0 or 1 is reported as not used.
_LOSS_FLAGS = dict.fromkeys(("loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "trainable"), False)
_LOSS_FLAGS |= {"masked": True}
_KNOWN = {"role", "from", "content", "value", "name", "tool_call_id", *_REASONING, *_CALLS, *_WEIGHTS}
_TRUTH = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_VERDICTS = dict.fromkeys(("yes", "good", "desirable", "correct", "accepted", "up", "thumbs up", "like", "👍"), True)
_VERDICTS |= dict.fromkeys(("no", "bad", "undesirable", "incorrect", "wrong", "rejected", "down", "thumbs down"), False)
_VERDICTS |= dict.fromkeys(("dislike", "👎", "-1", "unsafe", "unhelpful"), False) | {"safe": True, "helpful": True}
# NumPy puts no commas between its items. Strings are matched whole, so that nothing within them is changed.
_AS_NUMPY_PRINTS = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?|array(?=\()|,\s*dtype=\w+""")
_LONGEST_REPR = 1_000_000  # Python's parser takes a hundred times the memory


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_truth(value: Any) -> bool | None:
    """None for what is neither true nor false."""
    return _TRUTH.get(str(value).strip().lower()) if is_scalar(value) else None


def as_verdict(value: Any) -> bool | None:
    """Whether it says that an answer is good. None for what says neither."""
    return (
        _VERDICTS.get(str(value).strip().lower().replace("_", " ").removesuffix(".0"), as_truth(value))
        if is_scalar(value)
        else None
    )


def decoded(value: Any, field: str) -> Any:
    """A value that may have been stored as text, as in a table's cell: in JSON, or as pandas prints a list."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRowError as error:
        if value.startswith(("[{'", "['", "[['", "{'")) and len(value) < _LONGEST_REPR:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse_json(json.dumps(ast.literal_eval(_AS_NUMPY_PRINTS.sub(_as_python, value))))
        raise BadRowError(f'"{field}" holds {error}') from error


def _as_python(found: re.Match[str]) -> str:
    return f"{found[1]}," if found[2] else found[1] or ""


def if_structured(value: Any) -> Any:
    """The list or object that a text spells, if it does. Otherwise the value itself."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(BadRowError):
            return decoded(value, "")
    return value


def as_items(value: Any, field: str) -> list[Any]:
    value = decoded(value, field)
    if value is not None and not isinstance(value, list):
        raise BadRowError(f'"{field}" is {describe(value)}, not a list')
    return value or []


def role_of(fields: dict[str, Any]) -> tuple[str, str]:
    """The role's name in the file, in lower case, and the role that it stands for."""
    written = as_text(fields.get("role") or fields.get("from"), "role")
    name = written.strip().lower()
    if name not in ROLE_OF:
        found = f'the role "{printable(written, 40)}" is unknown' if name else 'it has no "role" or "from"'
        raise BadRowError(f"{found}; the roles are {', '.join(_ROLES)}")
    return name, ROLE_OF[name]


def content_of(fields: dict[str, Any]) -> Any:
    return fields.get("value") if fields.get("content") is None else fields["content"]


def parse_messages(items: list[Any], unused: dict[str, Any]) -> list[Message]:
    """Keys of a message that mean nothing here are added to `unused`."""
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    calls = 0
    for name, message in _parsed(items, unused):
        # Some templates insist on ids of nine characters, and on results that name their call.
        for call in message.get("tool_calls", ()):
            calls += 1
            call["id"] = call["id"] or f"call{calls:05d}"
            unanswered.append(call)
        if message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        last = messages[-1] if messages else {}
        if name in CALLING_ROLES and last.get("role") == "assistant" and last.get("weight") == message.get("weight"):
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _parsed(items: list[Any], unused: dict[str, Any]) -> Iterator[tuple[str, Message]]:
    for number, item in enumerate(items, 1):
        try:
            for fields in split_blocks(lowered(item, "it")):
                name, message = _parse_message(fields)
                for key in fields.keys() - _KNOWN:
                    if fields[key] is not None and not _takes_loss_flag(message, key, fields[key]):
                        unused[f"{key} (in a message)"] = fields[key]
                yield name, message
        except BadRowError as error:
            raise BadRowError(f"message {number}: {error}") from error


def _takes_loss_flag(message: Message, key: str, value: Any) -> bool:
    """Only an assistant's turn can bear loss, so a flag that asks for it elsewhere is of no use."""
    truth = as_truth(value) if key in _LOSS_FLAGS else None
    if truth is None:
        return False
    is_masked, is_answer = truth == _LOSS_FLAGS[key], message["role"] == "assistant"
    if is_masked and is_answer:
        message["weight"] = 0
    return is_masked or is_answer


def _parse_message(fields: dict[str, Any]) -> tuple[str, Message]:
    name, role = role_of(fields)
    content = content_of(fields)
    calls = next((fields[key] for key in _CALLS if fields.get(key)), None)
    if name in CALLING_ROLES and not calls:
        content, calls = None, content or []
    if content is None and role != "assistant":
        raise BadRowError('it has no "content" or "value"')
    reasoning = next((as_text(fields[key], key) for key in _REASONING if fields.get(key)), "")
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = to_json(content)
    message: Message = {"role": role}
    message |= read_parts(content) if isinstance(content, list) else {"content": as_text(content, "content")}
    reasoning += message.pop("reasoning_content", "")
    if reasoning:
        message["reasoning_content"] = reasoning
    parsed = parse_calls(calls)
    if parsed and role == "assistant":
        message["tool_calls"] = parsed
    elif parsed or name in CALLING_ROLES:
        raise BadRowError("only the assistant can call a tool" if parsed else "its call is empty")
    message |= {key: as_text(fields[key], key) for key in ("name", "tool_call_id") if fields.get(key)}
    for key in _WEIGHTS:
        weight = fields.get(key)
        if weight in (None, ""):
            continue
        if as_truth(weight) is False:
            message["weight"] = 0
        elif as_truth(weight) is None:
            raise BadRowError(f'"{key}" is {printable(str(weight), 20)}, but must be 0 or 1')
    return name, message


def _is_parts(content: Any) -> bool:
    return bool(content) and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)


def read_parts(parts: list[Any]) -> Message:
    """The fields of a message that a list of typed parts gives: its text, and any media or reasoning."""
    shown: list[str | Media] = []
    reasoning = ""
    for part in parts:
        fields: dict[str, Any] = {"text": part} if isinstance(part, str) else lowered(part, "a part of its content")
        kind = as_text(fields.get("type", "text"), "type").lower()
        media = media_of_part(fields)
        text = next((fields[key] for key in ("text", "value", "content") if fields.get(key) is not None), None)
        if kind in _REASONING:
            reasoning += as_text(fields.get(kind) or text, kind)
        elif kind in _TEXT_PARTS and text is not None:
            shown.append(as_text(text, "text"))
        elif media:
            shown.append(media)
        else:
            raise BadRowError(f'its content has a part of type "{printable(kind, 40)}" that holds no text')
    message: Message = {"content": "".join(part for part in shown if isinstance(part, str))}
    if any(isinstance(part, Media) for part in shown):
        message["parts"] = shown
    return message | {"reasoning_content": reasoning} if reasoning else message


def parse_calls(value: Any) -> list[dict[str, Any]]:
    value = decoded(value, "tool_calls")
    calls = []
    for item in [value] if isinstance(value, dict) else as_items(value, "tool_calls"):
        fields = lowered(decoded(item, "tool_calls"), "a tool call")
        function = lowered(fields.get("function") or fields, "a tool call's function")
        name = as_text(function.get("name"), "name")
        if not name:
            raise BadRowError('a tool call has no "name"')
        key = next((key for key in _ARGUMENTS if key in function), "")
        others = function.keys() - {"name", "id", "type", "index", "status"}
        if not key and others:
            raise BadRowError(f'a tool call has no "arguments", but has "{printable(min(others), 40)}"')
        arguments = decoded(function.get(key), key)
        arguments = if_structured(arguments)  # they are often encoded twice
        function = {"name": name, "arguments": {} if arguments is None else arguments}
        calls.append({"type": "function", "id": as_text(fields.get("id"), "id"), "function": function})
    return calls


def parse_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas in the wrapped form that templates expect."""
    tools = []
    for item in as_items(value, "tools"):
        tool = decoded(item, "tools")
        if "function" in lowered(tool, "a tool"):
            tools.append(tool)
        else:
            tools += [{"type": "function", "function": function} for function in plain_tools(tool)]
    return tools or None
