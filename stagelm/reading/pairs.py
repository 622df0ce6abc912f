"""A row with a prompt and an answer, and with what belongs to them: a passage, options, earlier turns."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagelm.errors import BadRowError, printable
from stagelm.reading.conversation import Message
from stagelm.reading.json_values import Fields, are_turns, as_json, as_text, is_message, is_scalar, is_turn
from stagelm.reading.keys import PASSAGE_KEYS, RARER_ANSWER_KEYS, TITLE_KEYS, Keys
from stagelm.reading.messages import as_items, as_truth, if_structured, parse_messages
from stagelm.reading.options import OPTION_KEYS, Option, as_index, evident_options
from stagelm.reading.row_templates import Filled, as_lines, as_options

_BEFORE = (*TITLE_KEYS, *PASSAGE_KEYS)
_AFTER = ("input", "hypothesis", *OPTION_KEYS)
_AFTER_AN_INSTRUCTION = ("input", *_BEFORE, "hypothesis", *OPTION_KEYS)  # as in Alpaca and Dolly
_JOINED_LENIENTLY = ("input", "context", "body", *OPTION_KEYS)
BESIDE_A_PROMPT = {*_AFTER_AN_INSTRUCTION, "history"}
_NO_VALUE = {"nan", "NaN", "NULL", "null", "#N/A", "N/A", "<noinput>", "<no input>"}  # as programs fill an empty cell
_LISTS_OF_ANSWERS = ("answers", "references")
_LABEL_IN_A_PROMPT = re.compile(r"(?:^|[\s(])[A-Da-d1-4][.):]\s")
_MARKS_THE_RIGHT_ONE = re.compile(
    r"correct|label|gold|answer_?(id|index|idx|key|num)|(?<![a-z])(right|true|best)(?![a-z])|^solution$"
)


class Pair(NamedTuple):
    shape: str
    messages: list[Message]
    prompt_keys: Sequence[str] = ()  # in the order of their texts
    answer_key: str | None = None
    passage: str | None = None
    references: tuple[str, ...] = ()


def read_pair(fields: Fields, keys: Keys, answered: bool, in_cells: bool = False) -> Pair:
    """It takes the keys that it uses out of `fields`."""
    prompt_keys, answer_keys, sources = keys.prompts, keys.answers, set[str]()
    options = options_of(fields, keys)
    if keys.wants_pair:
        template = keys.template("answer")
        has_answer = answered or (template and template.is_served_by(fields))
        sources = keys.resolve(fields, "prompt", "answer") if has_answer else keys.resolve(fields, "prompt")
        prompt_keys, answer_keys = _without(prompt_keys, sources), _without(answer_keys, sources)
    prompt_key, answer_key = first_filled(fields, prompt_keys), first_filled(fields, answer_keys)
    if keys.answer and answer_key and _is_whole(fields, prompt_key, answer_key, in_cells):
        whole = _turns(fields, answer_key, "assistant", in_cells)
        fields.pop(prompt_key or answer_key, None)
        return Pair(answer_key, whole, answer_key=answer_key)
    if prompt_key is None:
        raise missing(fields, prompt_keys, "prompt_key")
    if prompt_key == answer_key:
        raise BadRowError(f'"{prompt_key}" cannot be both prompt and answer; for plain text, set text_key')
    if answered and answer_key and fields[answer_key] in ("#N/A", "nan") and not keys.is_lenient:
        raise BadRowError(f'"{answer_key}" is {fields[answer_key]}, which stands for no value')
    if answer_key is None and answered:
        raise missing(fields, answer_keys, "answer_key")
    passage = fields[prompt_key].passage if isinstance(fields[prompt_key], Filled) else None
    # A prompt that is itself a conversation is context: only the answer that follows it is learned.
    messages: list[Message] = [message | {"weight": 0} for message in _turns(fields, prompt_key, "user", in_cells)]
    try:
        references = _take_references(fields, answer_key, in_cells) if answer_key else ()
        if options and answered and answer_key and not (isinstance(fields[answer_key], Filled) or keys.is_lenient):
            fields[answer_key] = as_label(fields[answer_key], options, keys.first_option)
        answers = _turns(fields, answer_key, "assistant", in_cells) if answer_key else []
    except BadRowError:
        if answered or answer_key not in RARER_ANSWER_KEYS:
            raise
        answers, answer_key, references = [], None, ()
    for column in sources:
        fields.pop(column, None)
    used = [prompt_key]
    if not BESIDE_A_PROMPT.isdisjoint(fields):
        if _takes_companions(keys) and messages[-1]["role"] == "user" and "parts" not in messages[-1]:
            texts = _companions(messages[-1]["content"], fields, prompt_key, answers[-1:], keys)
            messages[-1]["content"], used = "\n\n".join(texts.values()), list(texts)
            passage = max((texts[key] for key in used if key not in (prompt_key, *OPTION_KEYS)), key=len, default=None)
        messages = _history(fields, is_required=prompt_key == "instruction") + messages
    shape = "alpaca" if prompt_key == "instruction" else f"{prompt_key}/{answer_key}" if answer_key else prompt_key
    return Pair(shape, messages + answers, used, answer_key, passage, references)


def _takes_companions(keys: Keys) -> bool:
    return not keys.names_the_input or keys.prompts == ("instruction",)


def options_of(fields: Fields, keys: Keys) -> list[Option]:
    """Those that the row's prompt will show."""
    for key in OPTION_KEYS:
        template = keys.template("prompt") if key in fields else None
        if key in fields and (_takes_companions(keys) or (template and key in template.columns)):
            return evident_options(fields[key], key)
    return []


def as_label(answer: Any, options: list[Option], first: int | None) -> Any:
    """An answer that is the number of an option becomes that option's label."""
    number = as_index(answer)
    if number is None or (first is None and any(str(number) in option for option in options)):
        return answer
    if first is None or not 0 <= number - first < len(options):
        raise BadRowError(f"its answer is {number}, which is none of its {len(options)} options")
    return options[number - first].label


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
    return BadRowError(f'it has no "{names[0]}" among its keys ({listed(fields)}); {setting} can name another')


def _is_whole(fields: Fields, prompt_key: str | None, answer_key: str, in_cells: bool) -> bool:
    """Whether the answer is a conversation that has its prompt in it, as the "chosen" side of a preference often is."""
    turns = if_structured(fields[answer_key]) if in_cells else fields[answer_key]
    if not (are_turns(turns) and len(turns) > 1):
        return False
    asked = [message["content"] for message in parse_messages(turns, {}) if message["role"] == "user"]
    return bool(asked) and (prompt_key in (None, answer_key) or fields[prompt_key or ""] in asked)


def _without(names: tuple[str, ...], sources: set[str]) -> tuple[str, ...]:
    """A column that one side is built from is not also taken for the other, unless the user named it."""
    return names if len(names) == 1 else tuple(name for name in names if name not in sources)


def _turns(fields: Fields, key: str, role: str, in_cells: bool) -> list[Message]:
    value = fields.pop(key)
    if isinstance(value, Filled if in_cells else str) and value.strip():
        return [{"role": role, "content": str(value)}]
    spelled = if_structured(value) if in_cells else value
    if are_turns(spelled):
        return parse_messages(spelled, fields)
    if isinstance(value, list) and any(map(is_message, value)):
        return parse_messages(value, fields)
    if isinstance(value, dict) and is_turn(value):
        return parse_messages([value], fields)
    if isinstance(value, dict) and role == "user":
        value = _stem_and_choices(value, key, fields)
    is_structured = isinstance(value, dict) or (isinstance(value, list) and not any(map(is_scalar, value)))
    if isinstance(value, list) and not is_structured:
        side, form = ("prompt", "") if role == "user" else ("answer", ":any")
        raise BadRowError(f'"{key}" is a list, not text; set {side}_template to "{{{key}{form}}}" or "{{{key}:json}}"')
    text = as_json(value, key) if is_structured else str(as_text(value, key))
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


def _take_references(fields: Fields, key: str, in_cells: bool) -> tuple[str, ...]:
    """SQuAD lists all answers that are right. Other files list wrong ones too, and mark the right one.

    The first stays in the row, and the others are returned.
    """
    if key not in _LISTS_OF_ANSWERS:
        return fields[key].references if isinstance(fields[key], Filled) else ()
    value = if_structured(fields[key]) if in_cells else fields[key]
    texts = value["text"] if isinstance(value, dict) and "text" in value else value
    texts = texts if isinstance(texts, list) else [texts]
    objects = [item for item in texts if isinstance(item, dict)]
    marks = {
        name
        for item in objects
        for name, value in item.items()
        if _MARKS_THE_RIGHT_ONE.search(name.lower()) or type(value) is bool
    }
    if marks:
        texts = [item for item in objects if any(as_truth(item.get(name)) for name in marks)]
    texts = [item["text"] if isinstance(item, dict) and "text" in item else item for item in texts]
    fields[key] = texts[0] if texts else None
    others = [text for text in texts if text != texts[0]]
    if others and not marks and any(map(_MARKS_THE_RIGHT_ONE.search, fields)):
        raise BadRowError(f'its "{key}" may be options to choose from; set prompt_template and answer_key')
    return tuple(dict.fromkeys(as_lines(text, key) for text in others))


def _companions(prompt: str, fields: Fields, prompt_key: str, answers: list[Message], keys: Keys) -> dict[str, str]:
    """The prompt's parts: a passage goes before its question, and an input or options after it.

    Logs of an API use these names for token ids, settings and the answer itself. Those stay unused.
    """
    is_alpaca, texts = prompt_key == "instruction", {}
    for key in (prompt_key, *_AFTER_AN_INSTRUCTION) if is_alpaca else (*_BEFORE, prompt_key, *_AFTER):
        if key == prompt_key:
            texts[key] = prompt
        elif key in fields and (key in _JOINED_LENIENTLY or not keys.is_lenient):
            if isinstance(fields[key], str) and fields[key].strip() in _NO_VALUE and not keys.is_lenient:
                del fields[key]
                continue
            text, is_in_alpaca = (
                _companion(fields[key], key, keys.is_lenient),
                is_alpaca and key in ("input", "context"),
            )
            if text and (is_in_alpaca or all(text != answer["content"] for answer in answers)):
                del fields[key]
                if is_in_alpaca or not _is_within(prompt, key, text):
                    texts[key] = text
    return texts


def _companion(value: Any, key: str, is_lenient: bool) -> str | None:
    is_written_out = isinstance(if_structured(value), str) and (is_lenient or not evident_options(value, key))
    if key in OPTION_KEYS and not is_written_out:
        return "\n".join(option.line for option in evident_options(value, key))
    is_text = is_scalar(value) or (isinstance(value, list) and all(isinstance(item, str) for item in value))
    return as_lines(value, key) if is_text else None


def _is_within(prompt: str, key: str, text: str) -> bool:
    """Many files have the finished prompt beside the parts that it was made of."""
    if key not in OPTION_KEYS:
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
