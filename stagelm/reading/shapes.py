"""Tell from its keys what a row holds: a conversation, a prompt and its answer, or plain text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stagelm.errors import BadRowError, printable
from stagelm.reading import generated
from stagelm.reading.attachments import attach_media
from stagelm.reading.conversation import GIVEN_TO_TEMPLATES, Conversation, Message
from stagelm.reading.dialogues import as_turns, is_a_dialogue
from stagelm.reading.json_values import Fields, as_text, describe, lowered, row_fields, without_null_fields
from stagelm.reading.keys import (
    ANSWER_KEYS,
    CHAT_KEYS,
    CHOSEN_KEYS,
    HINT,
    PROMPT_KEYS,
    RARER_PROMPT_KEYS,
    REJECTED_KEYS,
    TITLE_KEYS,
    TO_LEARN_PREFERENCES,
    VERDICT_KEYS,
    Keys,
)
from stagelm.reading.messages import (
    as_items,
    as_truth,
    as_verdict,
    decoded,
    parse_messages,
    parse_tools,
    read_parts,
    to_json,
)
from stagelm.reading.pairs import Pair, first_filled, listed, missing, read_pair
from stagelm.reading.rows import Passage, Row, UnwantedRowError
from stagelm.reading.tables import ColumnNames

_ROLLOUT_KEYS = {"prompt", "response", "response_length", "status"}
_LABEL_KEYS = ("label", "labels", "category", "intent", "class", "target", "summary", *ANSWER_KEYS)
_VERDICT_KEYS = (*VERDICT_KEYS, "is_correct", "is_good")
_PLAIN_VERDICTS = ("true", "false", "good", "bad", "correct", "incorrect", "desirable", "undesirable")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
# Under other names, such as "turns" or "entities", the objects of a list do not stand alone.
_HOLDS_ROWS = re.compile(
    r"(?i)(\w+_)?(data(set)?|examples|rows|items|records|entries|instances|samples"
    r"|paragraphs|qas?|pairs|questions|faqs?|train)"
)
_A_PREFERENCE = (
    f"it has a chosen and a rejected answer; {TO_LEARN_PREFERENCES}. To learn the first alone, set answer_key to "
    '"chosen"'
)
_STRUCTURED_KEYS = {
    *CHOSEN_KEYS,
    *REJECTED_KEYS,
    *CHAT_KEYS,
    "contents",
    *PROMPT_KEYS,
    *ANSWER_KEYS,
    "tools",
    "functions",
    "chat_template_kwargs",
}


@dataclass(frozen=True, slots=True)
class Parsed:
    row: Row
    shape: str
    content: Conversation | Passage
    ignored_keys: tuple[str, ...] = ()
    rollout: dict[str, Any] | None = None  # all the fields of a saved rollout
    prompt_keys: Sequence[str] = ()  # of a pair, in the order of their texts
    is_rejected: bool = False  # of a preference
    references: tuple[str, ...] = ()  # other answers that are as right as the one in `content`

    def prompt(self, folder: Path) -> Conversation | str:
        """What a model is to continue. `folder` is where the row's media lie."""
        if isinstance(self.content, Passage):
            return self.content.text
        prompt = self.content.without_answer()
        if not prompt.messages:
            raise BadRowError("it has no prompt")
        return prompt.with_media_under(folder)

    def texts(self, role: str | None = None) -> list[str]:
        """All the text that a tokenizer would meet in it, or only that of one role."""
        if isinstance(self.content, Passage):
            return [self.content.text]
        messages = [m for m in self.content.messages if m["role"] == role] if role else self.content.messages
        tools = [] if role else self.content.tools or []
        structured = [*tools, *(c["function"] for m in messages for c in m.get("tool_calls", ()))]
        prose = [text for m in messages for text in (m.get("reasoning_content"), m["content"]) if text]
        return prose + [to_json(value) for value in structured]


def parse(row: Row, keys: Keys, answered: bool = True) -> Parsed:
    try:
        parsed = _parse(row, keys, answered)
    except BadRowError:
        if answered and not keys.wants_pair and is_a_preference(row):
            raise BadRowError(_A_PREFERENCE) from None
        raise
    if answered and parsed.ignored_keys and is_a_preference(row) and not parsed.texts("assistant"):
        raise BadRowError(_A_PREFERENCE)
    return parsed


def is_a_preference(row: Row) -> bool:
    return isinstance(row.value, dict) and any(str(key).strip().lower() in REJECTED_KEYS for key in row.value)


def _parse(row: Row, keys: Keys, answered: bool) -> Parsed:
    """Each step takes the keys that it uses out of `fields`; what is left is reported as ignored."""
    fields = row_fields(row.value)
    if fields.keys() >= _ROLLOUT_KEYS and not keys.text and not keys.wants_pair:
        return _rollout(row, fields, answered)
    if answered and not (keys.is_lenient or keys.text):
        fields = fields if keys.answer else generated.with_own_response(fields)
        if _is_answered_by_a_model(fields, keys):
            return _generated(row, fields, keys)
    ignored = {key: fields.pop(key) for key in keys.ignore if key in fields}
    chat_key = None if keys.wants_pair or keys.text else _chat_key(fields, keys)
    if chat_key:
        read = Pair(chat_key, parse_messages(as_turns(as_items(fields.pop(chat_key), chat_key)), fields))
    elif keys.wants_pair or (not keys.text and _is_pair(fields, keys, answered)):
        read = read_pair(fields, keys, answered, row.in_cells)
    elif keys.text or first_filled(fields, ("text",)):
        return Parsed(row, "text", Passage(row.line, _take_text(fields, keys, answered)), _unused(fields | ignored))
    else:
        raise _unknown_shape(fields, keys)
    conversation = _conversation(fields, read.messages)
    conversation = replace(conversation, passage=read.passage) if read.passage else conversation
    if answered and fields:
        _take_verdict(
            fields, VERDICT_KEYS if keys.is_lenient else _VERDICT_KEYS, as_truth if keys.is_lenient else as_verdict
        )
    unused = _unused(fields | ignored)
    return Parsed(row, read.shape, conversation, unused, None, read.prompt_keys, references=read.references)


def _is_answered_by_a_model(fields: Fields, keys: Keys) -> bool:
    """Where `generate` has answered a row that had an answer, that one stands, unless the user names the other."""
    if not generated.is_generated(fields, "response") or "response" in keys.ignore:
        return False
    if keys.answer or keys.answer_template:
        return keys.column("answer") == ("response",)
    chat_key = None if keys.wants_pair else _chat_key(fields, keys)
    if chat_key:
        return parse_messages(as_turns(as_items(fields[chat_key], chat_key)), dict(fields))[-1]["role"] != "assistant"
    return not first_filled(fields, tuple(key for key in keys.answers if key not in ("response", *keys.ignore)))


def _generated(row: Row, fields: Fields, keys: Keys) -> Parsed:
    """Its prompt is read as `generate` read it."""
    generated.refuse_unfinished(fields)
    answer = {"role": "assistant", "content": as_text(fields["response"], "response")}
    if not answer["content"].strip():
        raise BadRowError('"response" is empty')
    rest = {key: value for key, value in fields.items() if key not in generated.ADDED}
    asked = _parse(replace(row, value=rest), replace(keys, answer=None), answered=False)
    prompt = asked.prompt(Path())
    prompt = Conversation([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    content, shape = replace(prompt, messages=[*prompt.messages, answer]), "generated"
    unused = tuple(key for key in asked.ignored_keys if key not in ANSWER_KEYS)
    return replace(asked, row=row, shape=shape, content=content, ignored_keys=unused, references=())


def inner_rows(row: Row, keys: ColumnNames) -> list[Row]:
    """The row itself, or the rows in its one list of objects. Those also get the keys that stand beside the list."""
    fields = row.value if isinstance(row.value, dict) else {}
    if _holds_rows_by_id(fields, keys):
        return [replace(row, value=item, item=row.item or n) for n, item in enumerate(fields.values(), 1)]
    lists = [key for key, value in fields.items() if type(value) is list and value and isinstance(value[0], dict)]
    if len(lists) != 1 or not _holds_rows(fields, lists[0], keys):
        return [row]
    beside = {key: value for key, value in fields.items() if key != lists[0]}
    items = (replace(row, value=beside | item, item=row.item or n) for n, item in enumerate(fields[lists[0]], 1))
    return [inner for item in items for inner in inner_rows(item, keys)]


def _holds_rows_by_id(fields: Fields, keys: ColumnNames) -> bool:
    if len(fields) < 3 or not all(isinstance(item, dict) for item in fields.values()):
        return False
    shared = set.intersection(*map(set, fields.values()))
    return len(shared) > 1 and not keys.suit({key.lower() for key in fields})


def _holds_rows(fields: Fields, key: str, keys: ColumnNames) -> bool:
    items = fields[key]
    if not _HOLDS_ROWS.fullmatch(key) or is_a_dialogue(key, items):
        return False
    if not all(isinstance(item, dict) and item for item in items):
        return False
    names = {name.strip().lower() for name in fields}
    if key.lower() == "instances" and "instruction" in names and isinstance(keys, Keys):
        return first_filled(lowered(fields, "the row"), keys.answers) is None
    return not keys.suit(names)


def without_arrows_nulls(row: Row) -> Row:
    """Only where they would be learned. Other keys go to the user's own reward functions as they are."""
    if not isinstance(row.value, dict):
        return row
    value = {key: without_null_fields(v) if key.lower() in _STRUCTURED_KEYS else v for key, v in row.value.items()}
    return replace(row, value=value)


def _unused(fields: Fields) -> tuple[str, ...]:
    return tuple(key for key, value in fields.items() if value not in (None, "", [])) if fields else ()


def _chat_key(fields: Fields, keys: Keys) -> str | None:
    """A usual one; or, in a row with no prompt or text, that of its one list of messages, as in Gemini's."""
    key = first_filled(fields, CHAT_KEYS)
    if key or first_filled(fields, keys.prompts) or first_filled(fields, ("text",)):
        return key
    lists = [key for key, value in fields.items() if is_a_dialogue(key, value)]
    return lists[0] if len(lists) == 1 and "rejected" not in fields else None


def _is_pair(fields: Fields, keys: Keys, answered: bool) -> bool:
    if first_filled(fields, PROMPT_KEYS):
        return True
    if not first_filled(fields, RARER_PROMPT_KEYS):
        return False
    has_text = first_filled(fields, ("text",))
    return not has_text or (answered and bool(first_filled(fields, ANSWER_KEYS)))


def _unknown_shape(fields: Fields, keys: Keys) -> BadRowError:
    empty = next((key for key in (*CHAT_KEYS, *PROMPT_KEYS, "text") if key in fields), None)
    if empty:
        return BadRowError(f'"{empty}" is empty')
    if first_filled(fields, ANSWER_KEYS):
        return missing(fields, keys.prompts, "prompt_key")
    key = next((key for key, value in fields.items() if isinstance(value, list) and value), None)
    if key and isinstance(fields[key][0], dict):
        return BadRowError(
            f'its keys ({listed(fields)}) fit no known shape. If "{printable(key, 40)}" holds the rows, save that '
            f'list as the file; if it holds messages, name it "messages". {HINT}'
        )
    return BadRowError(f"its keys ({listed(fields)}) fit no known shape. {HINT}")


def _take_verdict(fields: Fields, keys: Sequence[str], read: Callable[[Any], bool | None] = as_truth) -> None:
    """A "label" such as 0 or no may also be a class or a score, and is left to the reader of the whole file."""
    for key in keys:
        truth = read(fields.get(key))
        if truth is None or (key == "label" and str(fields[key]).strip().lower() not in _PLAIN_VERDICTS):
            continue
        if not truth:
            raise UnwantedRowError(
                f'its "{key}" is {printable(str(fields[key]).lower(), 20)}, which marks a bad example'
            )
        del fields[key]


def _rollout(row: Row, fields: Fields, answered: bool) -> Parsed:
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    given = {"prompt": fields["prompt"]} | {key: metadata.get(key) for key in ("tools", "chat_template_kwargs")}
    messages = read_pair(given, Keys(), answered=False).messages
    answer = {"role": "assistant", "content": as_text(fields["response"], "response")}
    if answered:
        messages.append(answer)
    return Parsed(row, "rollout", _conversation(given, messages), (), fields)


def _take_text(fields: Fields, keys: Keys, answered: bool) -> str:
    """A text's "label" is more likely its class than a verdict on it."""
    label = first_filled(fields, _LABEL_KEYS)
    if answered and label and not keys.text:
        raise BadRowError(f'it has "text" and "{label}", which may be plain text or a pair. {HINT}')
    [key] = keys.column("text") or ["text"]
    for column in keys.resolve(fields, "text"):
        fields.pop(column, None)
    if not as_text(fields.get(key), key).strip():
        raise missing(fields, (key,), "text_key")
    text = str(as_text(fields.pop(key), key))
    title = None if keys.text or keys.is_lenient else first_filled(fields, TITLE_KEYS)
    if title and isinstance(fields[title], str):
        heading = fields.pop(title)
        text = text if text.lstrip("# ").startswith(heading) else f"{heading}\n\n{text}"
    if answered and fields:
        _take_verdict(fields, VERDICT_KEYS[1:])
    return text


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    if not messages:
        raise BadRowError("the conversation is empty")
    key = first_filled(fields, _SYSTEM_KEYS) if fields and messages[0]["role"] != "system" else None
    system = _system(fields.pop(key), key) if key else ""
    if system:
        messages.insert(0, {"role": "system", "content": system})
    attach_media(messages, fields)
    if not fields:
        return Conversation(messages)
    fields.pop("schemaversion", None)
    tools = fields.pop("tools", None) or fields.pop("functions", None)
    if not tools and isinstance(fields.get("toolconfig"), dict) and "tools" in fields["toolconfig"]:
        tools = fields.pop("toolconfig")["tools"]
    return Conversation(messages, parse_tools(tools), _template_kwargs(fields.pop("chat_template_kwargs", None)))


def _system(value: Any, key: str) -> str:
    parts = value["parts"] if isinstance(value, dict) and "parts" in value else value
    return read_parts(parts)["content"] if isinstance(parts, list) else as_text(parts, key)


def _template_kwargs(value: Any) -> dict[str, Any]:
    kwargs = decoded(value, "chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise BadRowError(f'"chat_template_kwargs" is {describe(kwargs)}, not an object')
    reserved = kwargs.keys() & GIVEN_TO_TEMPLATES
    if reserved:
        raise BadRowError(f'"chat_template_kwargs" cannot set {min(reserved)}')
    return {name: item for name, item in kwargs.items() if item not in (None, "", [])}
