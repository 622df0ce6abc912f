"""Tell from its keys what a row holds: a conversation, a prompt and its answer, or plain text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.attachments import attach_media
from stagelm.reading.conversation import Conversation, Message
from stagelm.reading.json_values import as_text, lowered
from stagelm.reading.messages import as_items, parse_messages, parse_tools, to_json
from stagelm.reading.rows import Passage, Row

CHAT_KEYS = ("messages", "conversations", "conversation")
_ROLLOUT_KEYS = {"prompt", "response", "response_length", "status"}
_PROMPT_KEYS = ("prompt", "instruction", "question")
_ANSWER_KEYS = ("answer", "completion", "response", "output")
_LABEL_KEYS = ("label", "labels", "category", "intent", "class", "target", "summary", *_ANSWER_KEYS)

HINT = "Set prompt_key and answer_key to learn answers, or text_key to learn plain text."


@dataclass(frozen=True)
class Keys:
    """Keys chosen by the user. Once set, they are required of every row, so a typing error cannot go unnoticed."""

    prompt: str | None = None
    answer: str | None = None
    text: str | None = None

    hint: ClassVar[str] = HINT

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.answer):
            raise StagelmError("text_key cannot be combined with prompt_key or answer_key. Set them stage by stage.")

    @property
    def prompts(self) -> tuple[str, ...]:
        return (self.prompt.strip().lower(),) if self.prompt else _PROMPT_KEYS

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer.strip().lower(),) if self.answer else _ANSWER_KEYS

    def knows(self, name: str) -> bool:
        if self.text:
            return name.lower() == self.text.strip().lower()
        detected = () if self.prompt or self.answer else (*CHAT_KEYS, "text")
        return name.lower() in (*self.prompts, *self.answers, *detected)


@dataclass(frozen=True, slots=True)
class Parsed:
    row: Row
    shape: str
    content: Conversation | Passage
    ignored_keys: tuple[str, ...] = ()
    rollout: dict[str, Any] | None = None  # all the fields of a saved rollout

    def prompt(self, folder: Path) -> Conversation | str:
        """What a model is to continue. `folder` is where the row's media lie."""
        if isinstance(self.content, Passage):
            return self.content.text
        prompt = self.content.without_answer()
        if not prompt.messages:
            raise BadRowError("it has no prompt")
        return prompt.with_media_under(folder)

    def texts(self) -> list[str]:
        """All the text that a tokenizer would meet in it."""
        if isinstance(self.content, Passage):
            return [self.content.text]
        messages = self.content.messages
        structured = [*(self.content.tools or ()), *(c["function"] for m in messages for c in m.get("tool_calls", ()))]
        prose = [text for m in messages for text in (m.get("reasoning_content"), m["content"]) if text]
        return prose + [to_json(value) for value in structured]


def parse(row: Row, keys: Keys, answered: bool = True) -> Parsed:
    """Each step takes the keys that it uses out of `fields`; what is left is reported as ignored."""
    fields = {"messages": row.value} if isinstance(row.value, list) else lowered(row.value, "the row")
    content: Conversation | Passage
    pair_wanted = keys.prompt or keys.answer
    if fields.keys() >= _ROLLOUT_KEYS and not keys.text and not pair_wanted:
        return _rollout(row, fields, answered)
    chat_key = None if pair_wanted else _filled(fields, CHAT_KEYS)
    if keys.text:
        shape, content = "text", _passage(row, fields, keys.text.strip().lower())
    elif chat_key:
        messages = parse_messages(as_items(fields.pop(chat_key), chat_key), fields)
        shape, content = chat_key, _conversation(fields, messages)
    elif pair_wanted or _filled(fields, _PROMPT_KEYS):
        shape, messages = _pair(fields, keys, answered)
        content = _conversation(fields, messages)
    elif _filled(fields, ("text",)):
        label = _filled(fields, _LABEL_KEYS)
        if answered and label:
            raise BadRowError(f'it has "text" and "{label}", which may be plain text or a pair. {HINT}')
        shape, content = "text", _passage(row, fields, "text")
    else:
        raise _unknown_shape(fields)
    return Parsed(row, shape, content, tuple(key for key, value in fields.items() if value not in (None, "")))


def _unknown_shape(fields: dict[str, Any]) -> BadRowError:
    empty = next((key for key in (*CHAT_KEYS, *_PROMPT_KEYS, "text") if key in fields), None)
    if empty:
        return BadRowError(f'"{empty}" is empty')
    if _filled(fields, _ANSWER_KEYS):
        return _missing(fields, _PROMPT_KEYS, "prompt_key")
    listed = next((key for key, value in fields.items() if isinstance(value, list) and value), None)
    if listed:
        return BadRowError(
            f'its keys ({_listed(fields)}) fit no known shape. If "{printable(listed, 40)}" holds the rows, save that '
            f'list as the file; if it holds messages, name it "messages". {HINT}'
        )
    return BadRowError(f"its keys ({_listed(fields)}) fit no known shape. {HINT}")


def _rollout(row: Row, fields: dict[str, Any], answered: bool) -> Parsed:
    metadata = fields.get("metadata")
    given = {"prompt": fields["prompt"], "tools": metadata.get("tools") if isinstance(metadata, dict) else None}
    _, messages = _pair(given, Keys(), answered=False)
    answer = [{"role": "assistant", "content": as_text(fields["response"], "response")}] * answered
    return Parsed(row, "rollout", _conversation(given, messages + answer), (), fields)


def _filled(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` with a value. Tables give every row every column, so empty ones do not count."""
    return next((name for name in names if fields.get(name) not in (None, "", [])), None)


def _listed(fields: dict[str, Any]) -> str:
    return printable(", ".join(fields), 200) or "none"


def _missing(fields: dict[str, Any], names: tuple[str, ...], setting: str) -> BadRowError:
    present = next((name for name in names if name in fields), None)
    if present:
        return BadRowError(f'"{present}" is empty')
    return BadRowError(f'it has no "{names[0]}" among its keys ({_listed(fields)}); {setting} can name another')


def _passage(row: Row, fields: dict[str, Any], key: str) -> Passage:
    if not as_text(fields.get(key), key).strip():
        raise _missing(fields, (key,), "text_key")
    return Passage(row.line, as_text(fields.pop(key), key))


def _conversation(fields: dict[str, Any], messages: list[Message]) -> Conversation:
    if not messages:
        raise BadRowError("the conversation is empty")
    system = as_text(fields.pop("system", None), "system") if messages[0]["role"] != "system" else ""
    if system:
        messages.insert(0, {"role": "system", "content": system})
    attach_media(messages, fields)
    return Conversation(messages, parse_tools(fields.pop("tools", None) or fields.pop("functions", None)))


def _pair(fields: dict[str, Any], keys: Keys, answered: bool) -> tuple[str, list[Message]]:
    prompt_key, answer_key = _filled(fields, keys.prompts), _filled(fields, keys.answers)
    if prompt_key is None:
        raise _missing(fields, keys.prompts, "prompt_key")
    if answer_key is None and answered:
        raise _missing(fields, keys.answers, "answer_key")
    # A prompt that is itself a conversation is context: only the answer that follows it is learned.
    messages: list[Message] = [message | {"weight": 0} for message in _turns(fields, prompt_key, "user")]
    if answer_key is not None:
        messages += _turns(fields, answer_key, "assistant")
    if prompt_key != "instruction":
        return f"{prompt_key}/{answer_key}" if answer_key else prompt_key, messages
    extra_key = _filled(fields, ("input", "context"))
    if extra_key:
        messages[0]["content"] += "\n\n" + as_text(fields.pop(extra_key), extra_key)
    history = []
    for exchange in as_items(fields.pop("history", None), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRowError('"history" must be a list of [instruction, output] pairs')
        turns = zip(("user", "assistant"), exchange, strict=True)
        history += [{"role": role, "content": as_text(text, "history")} for role, text in turns]
    return "alpaca", history + messages


def _turns(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    value = fields.pop(key)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return parse_messages(value, fields)
    text = as_text(value, key)
    if not text.strip():
        raise BadRowError(f'"{key}" is empty')
    return [{"role": role, "content": text}]
