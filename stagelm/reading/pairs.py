"""A row with a prompt and an answer, and with what belongs to them: a passage, options, earlier turns."""

import re
from typing import Any, NamedTuple

from stagelm.errors import BadRowError, printable
from stagelm.reading.conversation import Message
from stagelm.reading.json_values import Fields, are_turns, as_json, as_text, is_message, is_scalar, is_turn
from stagelm.reading.keys import RARER_ANSWER_KEYS, Keys
from stagelm.reading.messages import as_items, as_truth, if_structured, parse_messages
from stagelm.reading.row_templates import as_lines, as_options, option_lines

_BEFORE = ("context", "body")
_AFTER = ("input", "options", "choices")
_AFTER_AN_INSTRUCTION = ("input", "context", "body", "options", "choices")  # as in Alpaca and Dolly
BESIDE_A_PROMPT = {*_AFTER_AN_INSTRUCTION, "history"}
_OPTIONS = ("options", "choices")
_LABEL_IN_A_PROMPT = re.compile(r"(?:^|[\s(])[A-Da-d1-4][.):]\s")
_MARKS_THE_RIGHT_ONE = re.compile("correct|label|gold|answer_?(id|index|idx)")


class Pair(NamedTuple):
    shape: str
    messages: list[Message]
    prompt_keys: list[str]  # in the order of their texts
    answer_key: str | None
    doubt: str | None = None  # why it may not be meant as it was read


def read_pair(fields: Fields, keys: Keys, answered: bool, in_cells: bool = False) -> Pair:
    """It takes the keys that it uses out of `fields`."""
    prompt_keys, answer_keys, in_templates = keys.prompts, keys.answers, set[str]()
    if keys.prompt_template or keys.answer_template:
        in_templates = _fill_templates(fields, keys, answered)
        prompt_keys = ("prompt_template",) if keys.prompt_template else _without(prompt_keys, in_templates)
        answer_keys = ("answer_template",) if keys.answer_template else _without(answer_keys, in_templates)
    prompt_key, answer_key = first_filled(fields, prompt_keys), first_filled(fields, answer_keys)
    if keys.answer and answer_key and _is_whole(fields, prompt_key, answer_key, in_cells):
        whole = _turns(fields, answer_key, "assistant", in_cells)
        fields.pop(prompt_key or answer_key, None)
        return Pair(answer_key, whole, [], answer_key)
    if prompt_key is None:
        raise missing(fields, prompt_keys, "prompt_key")
    if prompt_key == answer_key:
        raise BadRowError(f'"{prompt_key}" cannot be both prompt and answer; for plain text, set text_key')
    if answer_key is None and answered:
        raise missing(fields, answer_keys, "answer_key")
    # A prompt that is itself a conversation is context: only the answer that follows it is learned.
    messages: list[Message] = [message | {"weight": 0} for message in _turns(fields, prompt_key, "user", in_cells)]
    try:
        answers = _turns(fields, answer_key, "assistant", in_cells) if answer_key else []
    except BadRowError:
        if answered or answer_key not in RARER_ANSWER_KEYS:
            raise
        answers, answer_key = [], None
    for column in in_templates:
        fields.pop(column, None)
    used, doubt = [prompt_key], None
    if not BESIDE_A_PROMPT.isdisjoint(fields):
        is_chosen = keys.prompt_template or (keys.prompt and prompt_key != "instruction")
        if not is_chosen and messages[-1]["role"] == "user" and "parts" not in messages[-1]:
            answer = answers[-1]["content"] if answers else ""
            used = _join(messages[-1], fields, prompt_key, answer)
            prompt = messages[-1]["content"] + "\n"
            if used[-1] in _OPTIONS and answer.isdigit() and "\nA. " in prompt and f". {answer}\n" not in prompt:
                doubt = "its options are shown with letters, but its answer is a number, and is learned as one"
        messages = _history(fields, is_required=prompt_key == "instruction") + messages
    shape = "alpaca" if prompt_key == "instruction" else f"{prompt_key}/{answer_key}" if answer_key else prompt_key
    return Pair(shape, messages + answers, used, answer_key, doubt)


def first_filled(fields: Fields, names: tuple[str, ...]) -> str | None:
    """Tables give every row every column, so empty ones do not count."""
    for name in names:
        if name in fields and fields[name] not in (None, "", []):
            return name
    return None


def listed(fields: Fields) -> str:
    """With those of any objects in it, as a template names them."""
    inner = {key: [f"{key}.{name}" for name in value] for key, value in fields.items() if isinstance(value, dict)}
    return printable(", ".join(name for key in fields for name in inner.get(key) or [key]), 200) or "none"


def missing(fields: Fields, names: tuple[str, ...], setting: str) -> BadRowError:
    present = next((name for name in names if name in fields), None)
    if present:
        return BadRowError(f'"{present}" is empty')
    if "." in names[0] and setting != "text_key":
        return BadRowError(f'for a key within another, set {setting.replace("key", "template")} to "{{{names[0]}}}"')
    return BadRowError(f'it has no "{names[0]}" among its keys ({listed(fields)}); {setting} can name another')


def _is_whole(fields: Fields, prompt_key: str | None, answer_key: str, in_cells: bool) -> bool:
    """Whether the answer is a conversation that has its prompt in it, as the "chosen" side of a preference often is."""
    turns = if_structured(fields[answer_key]) if in_cells else fields[answer_key]
    if not (are_turns(turns) and len(turns) > 1):
        return False
    asked = [message["content"] for message in parse_messages(turns, {}) if message["role"] == "user"]
    return bool(asked) and (prompt_key in (None, answer_key) or fields[prompt_key or ""] in asked)


def _fill_templates(fields: Fields, keys: Keys, answered: bool) -> set[str]:
    """Each text goes into `fields`, under its setting's name. Returns the columns that they were made of."""
    texts, columns = {}, set[str]()
    for side in ("prompt", "answer"):
        template = keys.template(side)
        if template and (answered or side == "prompt" or template.is_served_by(fields)):
            texts[f"{side}_template"] = template.fill(fields)
            columns |= template.columns
    fields |= texts
    return columns


def _without(names: tuple[str, ...], in_templates: set[str]) -> tuple[str, ...]:
    """A column that a template uses is not also taken for the other side, unless the user named it."""
    return names if len(names) == 1 else tuple(name for name in names if name not in in_templates)


def _turns(fields: Fields, key: str, role: str, in_cells: bool) -> list[Message]:
    value = fields.pop(key)
    if type(value) is str and not in_cells and value.strip():
        return [{"role": role, "content": value}]
    spelled = if_structured(value) if in_cells and not key.endswith("_template") else value
    if key == "answers":
        value = _first_answer(spelled, fields)
    elif are_turns(spelled):
        return parse_messages(spelled, fields)
    elif isinstance(value, list) and any(map(is_message, value)):
        return parse_messages(value, fields)
    if isinstance(value, dict) and is_turn(value):
        return parse_messages([value], fields)
    if isinstance(value, dict) and role == "user":
        value = _stem_and_choices(value, key, fields)
    is_structured = isinstance(value, dict) or (isinstance(value, list) and not any(map(is_scalar, value)))
    if isinstance(value, list) and not is_structured:
        side = "prompt" if role == "user" else "answer"
        raise BadRowError(f'"{key}" is a list, not text; set {side}_template to "{{{key}:json}}" or "{{{key}[0]}}"')
    text = as_json(value, key) if is_structured else as_text(value, key)
    if not text.strip():
        raise BadRowError(f'"{key}" is empty')
    return [{"role": role, "content": text}]


def _stem_and_choices(question: Fields, key: str, unused: Fields) -> str:
    """As ARC and its kin have a question. Of any other object, only the user knows what the model is to see."""
    if not {"stem", "choices"} <= question.keys():
        remedy = f'set prompt_template to "{{{key}:json}}", or to some of its keys ({listed({key: question})})'
        raise BadRowError(f'"{key}" is an object, not text; {remedy}')
    unused |= {f"{key}.{name}": value for name, value in question.items() if name not in ("stem", "choices")}
    return f"{as_text(question['stem'], 'stem')}\n\n{as_options(question['choices'], 'choices')}"


def _first_answer(value: Any, unused: Fields) -> Any:
    """As in SQuAD, which lists all that would be right. Other files list wrong ones too, and mark the right one."""
    texts = value["text"] if isinstance(value, dict) and "text" in value else value
    if not isinstance(texts, list):
        return texts
    objects = [item for item in texts if isinstance(item, dict)]
    marks = {key for item in objects for key in item if _MARKS_THE_RIGHT_ONE.search(key.lower())}
    if marks:
        texts = [item for item in objects if any(as_truth(item.get(key)) for key in marks)]
    texts = [item["text"] if isinstance(item, dict) and "text" in item else item for item in texts]
    if any(text != texts[0] for text in texts):
        if not marks and any(map(_MARKS_THE_RIGHT_ONE.search, unused)):
            raise BadRowError('its "answers" may be options to choose from; set prompt_template and answer_key')
        unused["answers (after the first)"] = [text for text in texts[1:] if isinstance(text, str)]
    return texts[0] if texts else None


def _join(message: Message, fields: Fields, prompt_key: str, answer: str) -> list[str]:
    """A passage goes before its question, and an input or options after it. Returns the keys in that order.

    Logs of an API use these names for token ids, settings and the answer itself. Those stay unused.
    """
    is_alpaca = prompt_key == "instruction"
    prompt, texts = message["content"], {}
    for key in (prompt_key, *_AFTER_AN_INSTRUCTION) if is_alpaca else (*_BEFORE, prompt_key, *_AFTER):
        value = fields.get(key)
        text = prompt if key == prompt_key else option_lines(value, key) if key in _OPTIONS else _passage(value, key)
        is_in_alpaca = is_alpaca and key in ("input", "context")
        if text and (key == prompt_key or is_in_alpaca or text != answer):
            fields.pop(key, None)
            if key == prompt_key or is_in_alpaca or not _is_within(prompt, key, text):
                texts[key] = text
    message["content"] = "\n\n".join(texts.values())
    return list(texts)


def _passage(value: Any, key: str) -> str | None:
    is_text = is_scalar(value) or (isinstance(value, list) and all(isinstance(item, str) for item in value))
    return as_lines(value, key) if is_text else None


def _is_within(prompt: str, key: str, text: str) -> bool:
    """Many files have the finished prompt beside the parts that it was made of."""
    if key not in _OPTIONS:
        return not text.strip() or (len(text) > 15 and text.strip() in prompt)
    options = (line.partition(" ")[2] for line in text.splitlines())
    return len(_LABEL_IN_A_PROMPT.findall(prompt)) > 1 and all(option in prompt for option in options)


def _history(fields: Fields, is_required: bool) -> list[Message]:
    """Beside any prompt but an instruction, a history of another form is something else, and stays unused."""
    value = if_structured(fields.get("history"))
    is_pairs = isinstance(value, list) and all(isinstance(item, list) and len(item) == 2 for item in value)
    if not (is_required or is_pairs or are_turns(value)):
        return []
    items = as_items(fields.pop("history", None), "history")
    if items and all(map(is_message, items)):
        return parse_messages(items, fields)
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in items):
        raise BadRowError('"history" must be a list of [instruction, output] pairs, or of messages')
    turns = (zip(("user", "assistant"), exchange, strict=True) for exchange in items)
    return [{"role": role, "content": as_text(text, "history")} for exchange in turns for role, text in exchange]
