"""Which columns are likeliest to be a prompt, an answer or the sides of a preference. It is only ever a hint."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from stagelm.reading import columns
from stagelm.reading.columns import AN_ANSWER, NOT_FOR_THE_MODEL, OPTION, OPTIONS, REASONING, Column
from stagelm.reading.keys import (
    ANSWER_KEYS,
    PASSAGE_KEYS,
    PROMPT_KEYS,
    RARER_ANSWER_KEYS,
    RARER_PROMPT_KEYS,
    TITLE_KEYS,
    Keys,
    joined,
)
from stagelm.reading.messages import if_structured
from stagelm.reading.options import Option, options_in, readings
from stagelm.reading.pairs import BESIDE_A_PROMPT
from stagelm.reading.reader import Hint

A_LABEL = columns.named(
    *("label", "class", "category", "categories", "intent", "sentiment", "polarity", "stance", "emotion", "judgment"),
    *("target", "tag", "topic", "rating", "star", "verdict", "decision", "cop"),
)
_A_QUESTION = columns.named(*PROMPT_KEYS, *RARER_PROMPT_KEYS, "src", "text", "sentence", "request", "ctx")
_READ_BY_THEMSELVES = columns.named("system", "tools", "functions", "history", "image", "video", "audio")
_BETTER = columns.named(
    "chosen", "preferred", "accepted", "good", "better", "best", "winner", "positive", "right", "correct", "j", "w"
)
_WORSE = columns.named(
    "rejected",
    "dispreferred",
    "bad",
    "worse",
    "worst",
    "loser",
    "negative",
    "wrong",
    "incorrect",
    "hallucinated",
    "k",
    "l",
)
READ_SO = "To read it so"
_READINGS = {0: "If 0 is the first option", 1: "If 1 is the first option", None: "If it is the answer's own text"}


def for_answers(found: list[Column], keys: Keys, answered: bool) -> list[Hint]:
    options = _options(found)
    others = [column for column in found if column not in options]
    answer = _answer(others, keys) if answered or any(AN_ANSWER.search(c.name) for c in others) else None
    options = options or (_unnamed_options(others, answer) if answer else [])
    prompt = _prompt([column for column in others if column is not answer and column not in options], keys, options)
    if not answered:
        return [Hint(READ_SO, prompt)] if prompt else []
    if not (answer and prompt):
        texts = [column.name for column in found if column.is_prose and column.is_scalar]
        return [Hint("To learn it as plain text", {"text_key": key_for(texts)})] if texts else []
    hints = [Hint(condition, prompt | setting) for condition, setting in _answer_settings(answer, options, keys)]
    for column in (column for column in others if column is not answer and column.is_prose and column.is_scalar):
        if REASONING.search(column.name) and answer.is_scalar and not (options and answer.is_numeric):
            setting = _setting("answer", joined([column.name, answer.name]), keys)
            hints.append(Hint(f'To learn "{column.name}" before the answer', prompt | setting))
        elif AN_ANSWER.search(column.name) and not NOT_FOR_THE_MODEL.search(column.name):
            hints.append(
                Hint(f'To learn "{column.name}" as the answer', prompt | _setting("answer", column.name, keys))
            )
    return hints


def for_preferences(found: list[Column], keys: Keys) -> list[Hint]:
    texts = [column for column in found if not (column.is_numeric or column.is_flag or column.is_about_the_row)]

    def side(name: str, pattern: re.Pattern[str]) -> Column | None:
        named = [c for c in found if c.name in keys.column(name)] or [c for c in texts if pattern.search(c.name)]
        return min(named, key=lambda column: len(column.name), default=None)

    chosen, rejected = side("chosen", _BETTER), side("rejected", _WORSE)
    if keys.candidates:
        return [Hint(READ_SO, _prompt([c for c in found if c.name not in dict(keys.candidates)], keys))]
    if rejected:
        chosen = chosen or _answer([column for column in found if column is not rejected], keys)
        prompt = _prompt([column for column in found if column not in (chosen, rejected)], keys)
        return [Hint(READ_SO, prompt | {"chosen_key": chosen.name, "rejected_key": rejected.name})] if chosen else []
    verdicts = [column for column in found if column.is_flag and len(column.distinct) == 2]
    answer = _answer([column for column in found if column not in verdicts], keys)
    prompt = _prompt([column for column in found if column is not answer], keys)
    settings = prompt | _setting("answer", answer.name, keys) if answer and prompt else {}
    return [Hint(f'If "{c.name}" says that an answer is good', settings | {"label_key": c.name}) for c in verdicts[:3]]


def _setting(side: str, value: str, keys: Keys) -> dict[str, Any]:
    """A key and a template exclude each other, so a hint takes the one that the user has set."""
    if vars(keys)[f"{side}_template"] or ("{" in value and not vars(keys)[side]):
        return {f"{side}_template": value if "{" in value else f"{{{value}}}"}
    return {f"{side}_key": value}


def _prompt(found: Sequence[Column], keys: Keys, options: Sequence[Column] = ()) -> dict[str, Any]:
    """Of columns that are not the answer. Empty if none of them would do."""
    template = keys.template("prompt")
    named = [column for column in found if template and column.name in template.columns]
    if named and keys.prompt_template:
        return {"prompt_template": keys.prompt_template}
    parts = named or inputs_among(found)
    turns = [column for column in parts if column.holds_turns]
    if turns or (len(parts) == 1 and parts[0].is_scalar and not options):
        return _setting("prompt", (turns or parts)[0].name, keys)
    lettered = r"\n".join(f"{letter}. {{{c.name}}}" for letter, c in zip(ascii_uppercase, options, strict=False))
    listed = f"{{{options[0].name}:options}}" if len(options) == 1 else lettered
    text = r"\n\n".join(filter(None, [joined([column.name for column in parts]), listed]))
    return _setting("prompt", text, keys) if parts else {}


def inputs_among(found: Sequence[Column], answers_too: bool = False) -> list[Column]:
    """Those that a model should see, in the order in which it should see them."""

    def is_wanted(name: str) -> bool:
        unwanted = (NOT_FOR_THE_MODEL, REASONING, _READ_BY_THEMSELVES, _WORSE, *([] if answers_too else [AN_ANSWER]))
        return not any(pattern.search(name.rpartition(".")[2]) for pattern in unwanted)

    usual = {*PROMPT_KEYS, *RARER_PROMPT_KEYS, *BESIDE_A_PROMPT} - {"history"}
    texts = [column for column in found if not column.is_numeric and not column.is_flag and is_wanted(column.name)]
    parts = [c for c in texts if c.is_prose or (c.name in usual and c.name not in ("user", "human"))]
    if not parts:
        short = [c for c in texts if _A_QUESTION.search(c.name)] or [c for c in texts if not c.is_about_the_row]
        parts = sorted(short, key=lambda column: -len(column.distinct))[:1] or [c for c in texts if c.name == "source"]
    parts = parts or [column for column in found if column.name == "history"]

    def place(column: Column) -> int:
        name = column.name.rpartition(".")[2]
        first = ("instruction", *TITLE_KEYS, *PASSAGE_KEYS)
        return (
            first.index(name)
            if name in first
            else len(first) + (name in PROMPT_KEYS) + 2 * bool(AN_ANSWER.search(name))
        )

    return sorted(parts, key=place)


def key_for(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else joined(names)


def _options(found: Sequence[Column]) -> list[Column]:
    """One column that lists them, or one column for each."""
    listed = [column for column in found if OPTIONS.search(column.name) and options_in(column.values[0], column.name)]
    apart = [column for column in found if OPTION.fullmatch(column.name) and not column.is_flag]
    return listed[:1] or (apart if len(apart) > 1 else [])


def _unnamed_options(found: list[Column], answer: Column) -> list[Column]:
    """Without a header, they are the columns between the question and the letter of the right one."""
    before = found[1 : found.index(answer)]
    is_a_letter = answer.name.isdigit() and answer.distinct <= set(ascii_uppercase[: len(before)].lower())
    return before if is_a_letter and len(before) > 1 else []


def _answer(found: Sequence[Column], keys: Keys) -> Column | None:
    prompt = keys.template("prompt")
    names = {column.name: column for column in found if not (prompt and column.name in prompt.columns)}
    template = keys.template("answer")
    usual = [*(template.columns if template else ()), *ANSWER_KEYS, *RARER_ANSWER_KEYS]
    usual += ["query"] if "question" in names else []
    wanted = [c for c in found if not NOT_FOR_THE_MODEL.search(c.name) and not REASONING.search(c.name)]
    named = [c for c in wanted if AN_ANSWER.search(c.name.rpartition(".")[2]) and not re.search("start|end|id", c.name)]
    texts = [column for column in wanted if not column.is_about_the_row and not column.is_numeric]
    likely = [
        *(names[name] for name in usual if name in names),
        *sorted(named, key=lambda column: (column.is_about_the_row, not column.is_scalar)),
        *(column for column in found if A_LABEL.search(column.name) and (len(texts) < 2 or "label" in column.name)),
        *(reversed([column for column in texts[1:] if column.is_prose])),
        *(reversed(texts[1:])),
    ]
    letters = [column for column in texts[3:] if column.name.isdigit() and column.distinct <= set("abcde")]
    return next((column for column in letters + likely if column.name in names), None)


def _answer_settings(answer: Column, options: Sequence[Column], keys: Keys) -> list[Hint]:
    name, values = answer.name, [if_structured(value) for value in answer.values]
    if (
        isinstance(values[0], list)
        and name != "answers"
        and not answer.holds_turns
        and Column(name, values[0]).is_scalar
    ):
        return [
            Hint("If each of the listed answers is right by itself", _setting("answer", f"{{{name}:any}}", keys)),
            Hint("If the whole list is the answer", _setting("answer", f"{{{name}:json}}", keys)),
        ]
    if not (options and answer.is_numeric):
        return [Hint(READ_SO, _setting("answer", name, keys))]
    if len(options) == 1:
        rows = [options_in(value, name) for value in options[0].values]
    else:
        rows = [
            [Option("", str(text), "") for text in texts] for texts in zip(*(c.values for c in options), strict=False)
        ]
    return numbered_answers(name, readings(list(zip(values, rows, strict=False))), keys)


def numbered_answers(name: str, possible: Sequence[int | None], keys: Keys) -> list[Hint]:
    forms = {0: ":letter", 1: ":letter1", None: ""}
    return [
        Hint(_READINGS[first] if possible[1:] else READ_SO, _setting("answer", f"{{{name}{forms[first]}}}", keys))
        for first in possible
    ]
