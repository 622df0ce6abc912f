"""A row with a chosen and a rejected answer, or with one answer and a verdict on it.

Each side is rewritten as a row of a usual shape, and read as any other is.
"""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from stagelm.errors import BadRowError
from stagelm.reading import shapes
from stagelm.reading.conversation import Conversation, Message
from stagelm.reading.json_values import Fields, are_turns, is_turn, lowered
from stagelm.reading.keys import CHAT_KEYS, CHOSEN_KEYS, REJECTED_KEYS, VERDICT_KEYS, Keys
from stagelm.reading.messages import as_items, as_truth, if_structured, parse_messages
from stagelm.reading.pairs import first_filled, listed
from stagelm.reading.rows import Row, UnwantedRowError
from stagelm.reading.shapes import Parsed

_USUAL_KEYS = {"chosen": CHOSEN_KEYS, "rejected": REJECTED_KEYS, "label": VERDICT_KEYS}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_UP_TO_A_WORDS_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_VERDICTS = {"yes": True, "good": True, "desirable": True, "no": False, "bad": False, "undesirable": False}
_OTHER_PROMPTS = "its two sides differ in their prompt"


@dataclass(frozen=True)
class PreferenceKeys(Keys):
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None

    def names(self, side: str) -> tuple[str, ...]:
        given = vars(self)[side]
        return (given.strip().lower(),) if given else _USUAL_KEYS[side]

    def knows(self, name: str) -> bool:
        return any(name.lower() in self.names(side) for side in _USUAL_KEYS) or super().knows(name)


def parse(row: Row, keys: PreferenceKeys) -> list[Parsed]:
    """The chosen side and then the rejected one, or the only one. Only their last answers bear loss."""
    fields = lowered(row.value, "the row")
    rejected = next((key for key in keys.names("rejected") if fields.get(key) is not None), None)
    if rejected is None or (not keys.rejected and fields[rejected] in ("", []) and first_filled(fields, VERDICT_KEYS)):
        return [_with_a_verdict(row, fields, keys)]
    chosen = next((key for key in keys.names("chosen") if key in fields), None)
    if chosen is None:  # as ms-swift has it: the row's own answer is the better one
        fields, chosen = _with_answer_as_chosen(fields, keys), "chosen"
    values = [_as_written(fields.pop(key), key, row) for key in (chosen, rejected)]
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's
        fields |= fields.pop("input")
    if not _prompt_key(fields, keys) and all(isinstance(value, str) for value in values):
        fields["prompt"], values = _split_off_prompt(*values)
    sides = [_side(row, fields, keys, value) for value in values]
    first, second = (side.content for side in sides)
    assert isinstance(first, Conversation) and isinstance(second, Conversation)
    start = _answer_start(first.messages, second.messages)
    return [_judged(side, start, is_rejected) for side, is_rejected in zip(sides, (False, True), strict=True)]


def _prompt_key(fields: Fields, keys: Keys) -> str | None:
    if keys.prompt_template:
        return "prompt_template"
    return keys.prompt or first_filled(fields, (*CHAT_KEYS, *keys.prompts))


def _as_written(value: Any, key: str, row: Row) -> Any:
    """A list of messages, if that is what the value spells in any way. Otherwise the value itself."""
    spelled = if_structured(value) if row.in_cells else value
    spelled = [spelled] if is_turn(spelled) else spelled
    if are_turns(spelled):
        return spelled
    if value in (None, []) or (isinstance(value, str) and not value.strip()):
        raise BadRowError(f'"{key}" is empty')
    return _transcript(value) or value


def _transcript(text: Any) -> list[Message] | None:
    """As Anthropic's data has a conversation. One that is a prompt ends by naming the assistant."""
    found = _SPEAKER.match(text) if isinstance(text, str) else None
    if not found or found[1] != "Human" or "\n\nAssistant:" not in text:
        return None
    parts = _SPEAKER.split(text)[1:]
    messages = [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    return messages[:-1] if not messages[-1]["content"].strip() and len(messages) % 2 == 0 else messages


def _split_off_prompt(chosen: str, rejected: str) -> tuple[str, list[Any]]:
    """Two texts whose prompt is what they begin with, up to the end of a word."""
    if chosen == rejected:
        raise UnwantedRowError("its two sides are equal")
    shared = _UP_TO_A_WORDS_END.match(commonprefix([chosen, rejected]))
    if not shared:
        raise UnwantedRowError(f"{_OTHER_PROMPTS}, or have none; if a column holds it, set prompt_key")
    return shared[0], [chosen[shared.end() :], rejected[shared.end() :]]


def _side(row: Row, fields: Fields, keys: Keys, value: Any) -> Parsed:
    fields, key = dict(fields), _prompt_key(fields, keys)
    if key not in keys.answers:
        for unused in keys.answers:  # such as the answer that the pair was made from
            fields.pop(unused, None)
    if are_turns(value) and parse_messages(value[:1], {})[0]["role"] != "assistant":  # it has its prompt in it
        for name in (*CHAT_KEYS, *keys.prompts):
            fields.pop(name, None)
        return shapes.parse(replace(row, value=fields | {"messages": value}), Keys())
    transcript = _transcript(fields.get(key or ""))
    if key and key in fields and (transcript or key in CHAT_KEYS):
        turns = transcript or as_items(fields[key], key)
        del fields[key]
        fields["prompt"], keys = _without_last_answer(turns), Keys()
        value = value.removeprefix(" ") if transcript and isinstance(value, str) else value
    named = Keys(keys.prompt, "answer", None, keys.prompt_template)
    return shapes.parse(replace(row, value=fields | {"answer": value}), named)


def _without_last_answer(turns: list[Any]) -> list[Any]:
    """Some files keep the chosen answer at the end of the conversation too."""
    return turns[:-1] if len(turns) > 1 and parse_messages(turns[-1:], {})[-1]["role"] == "assistant" else turns


def _with_answer_as_chosen(fields: Fields, keys: PreferenceKeys) -> Fields:
    chat, answer = first_filled(fields, CHAT_KEYS), first_filled(fields, keys.answers)
    turns = as_items(fields[chat], chat) if chat else []
    if keys.chosen or not (answer or len(_without_last_answer(turns)) < len(turns)):
        raise BadRowError(
            f'it has no "{keys.chosen or "chosen"}" among its keys ({listed(fields)}); chosen_key can name another'
        )
    return fields | {"chosen": fields[answer] if answer else turns[-1:]}


def _answer_start(first: list[Message], second: list[Message]) -> int:
    """An answer may be several messages, of tool calls and their results, but a user's turn belongs to the prompt."""
    first, second = ([message | {"weight": 0} for message in side] for side in (first, second))  # a weight is no text
    if first == second:
        raise UnwantedRowError("its two sides are equal")
    shared = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    start = min(len(first), len(second)) - 1 if shared is None else shared
    for rest in (first[start:], second[start:]):
        if rest[0]["role"] != "assistant" or any(message["role"] in ("user", "system") for message in rest):
            raise UnwantedRowError(_OTHER_PROMPTS)
    return start


def _with_a_verdict(row: Row, fields: Fields, keys: PreferenceKeys) -> Parsed:
    key = first_filled(fields, keys.names("label"))
    if key is None or keys.rejected:
        raise BadRowError(
            f'it has neither a "{keys.rejected or "rejected"}" answer nor a true or false "{keys.label or "label"}" '
            f"among its keys ({listed(fields)}); chosen_key and rejected_key, or label_key, can name others"
        )
    verdict = fields.pop(key)
    is_good = _VERDICTS.get(str(verdict).strip().lower(), as_truth(verdict))
    if is_good is None:
        raise BadRowError(f'its "{key}" is neither true nor false')
    parsed = shapes.parse(replace(row, value=fields), Keys(keys.prompt, keys.answer, None, keys.prompt_template))
    if not isinstance(parsed.content, Conversation) or parsed.content.messages[-1]["role"] != "assistant":
        raise BadRowError("it has a verdict, but no prompt and answer")
    roles = [message["role"] for message in parsed.content.messages]
    start = max((i + 1 for i, role in enumerate(roles) if role in ("user", "system")), default=0)
    return replace(_judged(parsed, start, not is_good), shape="labelled answer")


def _judged(side: Parsed, start: int, is_rejected: bool) -> Parsed:
    assert isinstance(side.content, Conversation)
    messages = [message | {"weight": int(i >= start)} for i, message in enumerate(side.content.messages)]
    return replace(side, shape="preference", content=replace(side.content, messages=messages), is_rejected=is_rejected)
