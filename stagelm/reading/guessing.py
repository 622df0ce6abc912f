"""Which columns are likeliest to be a prompt, an answer or the sides of a preference. It is only ever a hint."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from stagelm.errors import printable
from stagelm.reading import columns
from stagelm.reading.columns import AN_ANSWER, NOT_FOR_THE_MODEL, OPTIONS, REASONING, Column
from stagelm.reading.keys import (
    ANSWER_KEYS,
    CHAT_KEYS,
    PASSAGE_KEYS,
    PROMPT_KEYS,
    RARER_ANSWER_KEYS,
    RARER_PROMPT_KEYS,
    TITLE_KEYS,
    Keys,
    joined,
)
from stagelm.reading.messages import as_verdict, if_structured
from stagelm.reading.options import Option, options_in, readings
from stagelm.reading.pairs import BESIDE_A_PROMPT
from stagelm.reading.reader import Hint

A_LABEL = columns.named(
    *("label", "class", "category", "categories", "intent", "sentiment", "polarity", "stance", "emotion", "judgment"),
    *("target", "tag", "topic", "rating", "star", "verdict", "decision", "cop"),
)
_A_PROMPT = columns.named(
    *PROMPT_KEYS, *RARER_PROMPT_KEYS, *PASSAGE_KEYS, "q", "src", "source", "request", "ctx", "dialog(ue)?"
)
_A_QUESTION = columns.named("question")
_A_TEXT = columns.named("text", "sentence")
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
_READINGS = {0: "0 is the first option", 1: "1 is the first option", None: "it is the answer's own text"}


def for_answers(found: list[Column], keys: Keys, answered: bool) -> list[Hint]:
    if any(column.name in (*CHAT_KEYS, "dialog", "dialogue") and not column.is_text for column in found):
        return []  # what is wrong lies within the conversation
    options = _options(found)
    others = [column for column in found if column not in options]
    answers = _answers(others, keys, bool(options))
    if not answered:
        prompt = _prompt(
            [column for column in others if column not in answers[:1] or not AN_ANSWER.search(column.name)],
            keys,
            options,
        )
        return [Hint("If that is the prompt", prompt)] if prompt else []
    hints = []
    for answer in answers:
        shown = options or _unnamed_options(others, answer)
        prompt = _prompt([column for column in others if column is not answer and column not in shown], keys, shown)
        hints += [Hint(why, prompt | setting) for why, setting in _answer_settings(answer, shown, keys) if prompt]
        reasoning = [column.name for column in others if REASONING.search(column.name) and column.is_prose]
        if prompt and reasoning and answer is answers[0] and answer.is_scalar and not (shown and answer.is_numeric):
            setting = _setting("answer", joined([reasoning[0], answer.name]), keys)
            hints.append(Hint(f"To learn {quoted(reasoning[:1])} before the answer", prompt | setting))
    texts = [column.name for column in found if column.is_prose and column.is_scalar]
    return hints or ([Hint("To learn it as plain text", {"text_key": key_for(texts)})] if 0 < len(texts) < 3 else [])


def for_preferences(found: list[Column], keys: Keys) -> list[Hint]:
    if keys.candidates[1:]:
        return [Hint("If that is the prompt", _prompt([c for c in found if c.name not in dict(keys.candidates)], keys))]
    texts = [
        c for c in found if not (c.is_numeric or c.is_flag or c.is_about_the_row or (c.is_categorical and c.values[4:]))
    ]

    def side(name: str, pattern: re.Pattern[str]) -> Column | None:
        named = [c for c in found if c.name in keys.column(name)] or [c for c in texts if pattern.search(c.name)]
        return min(named, key=lambda column: (column.name.endswith("s"), len(column.name)), default=None)

    def as_pair(chosen: Column, rejected: Column) -> Hint:
        prompt = _prompt([column for column in found if column not in (chosen, rejected)], keys)
        better, worse = (f"{c.name}[0]" if c.is_text and not c.is_scalar else c.name for c in (chosen, rejected))
        condition = f"If {quoted([better])} is the better answer and {quoted([worse])} the worse"
        return Hint(condition, prompt | {"chosen_key": better, "rejected_key": worse})

    rejected = side("rejected", _WORSE)
    texts = [column for column in texts if not (rejected and _WORSE.search(column.name))]
    chosen = side("chosen", _BETTER)
    if rejected:
        rest = [column for column in found if column is not rejected]
        is_clear = chosen and not chosen.name.endswith("s")
        likely = [] if is_clear else _answers(rest, keys, False)[:1]
        return [as_pair(better, rejected) for better in dict.fromkeys([*likely, *filter(None, [chosen])])]
    verdicts = [c for c in found if {as_verdict(value) for value in c.values} >= {True, False} and len(c.distinct) < 4]
    answers = [c for c in texts if c.is_prose and not (_A_PROMPT.search(c.name) or REASONING.search(c.name))]
    answers = [c for c in answers if AN_ANSWER.search(c.name)] or answers[-2:]
    for column in (c for c in found if {label.strip("()") for label in c.distinct} - {"equal", "tie"} == {"a", "b"}):
        labels = sorted(column.distinct - {"equal", "tie"})
        settings = {
            "label_key": column.name,
            "candidates": {c.name: label for c, label in zip(answers, labels, strict=False)},
        }
        condition = f"If {quoted([column.name])} says which of {quoted([c.name for c in answers])} is the better"
        return [Hint(condition, _prompt([c for c in found if c not in answers], keys) | settings)]
    if len(answers) == 2 and (len(texts) == 3 or (texts[3:] and not answers[0].name.isdigit())):
        return _with_winners(answers, verdicts, found, keys) or [as_pair(*answers), as_pair(*answers[::-1])]
    grades = [c for c in found if A_LABEL.search(c.name) and c.is_categorical and c.is_scalar and len(c.distinct) < 6]
    grades.sort(key=lambda column: "label" not in column.name)
    hints = for_answers([column for column in found if column not in (verdicts or grades)], keys, True)[:1]
    if not verdicts and hints and "answer_key" in hints[0].settings:
        prompt, answer = dict(hints[0].settings), hints[0].settings["answer_key"]
        del prompt["answer_key"]
        return [
            Hint(
                f"If an answer is good just where {quoted([c.name])} is {printable(value, 60)}",
                prompt | {"label_key": c.name, "candidates": {answer: value}},
            )
            for c in grades[:1]
            for value in sorted(c.distinct)
        ]
    return [_judged_by(column, settings, found, keys) for _, settings in hints for column in verdicts]


def _judged_by(verdict: Column, settings: dict[str, Any], found: list[Column], keys: Keys) -> Hint:
    """Of several models' answers, a verdict is on the one whose name ends as its own does."""
    ending = "_" + verdict.name.rpartition("_")[2]
    for column in (column for column in found if AN_ANSWER.search(column.name) and column.name.endswith(ending)):
        settings = settings if column is verdict else settings | _setting("answer", column.name, keys)
    answer = settings.get("answer_key", "the answer")
    return Hint(
        f"If {quoted([verdict.name])} says whether {quoted([answer])} is good", settings | {"label_key": verdict.name}
    )


def _with_winners(answers: list[Column], verdicts: list[Column], found: list[Column], keys: Keys) -> list[Hint]:
    prompt, hints = _prompt([column for column in found if column not in answers], keys), []
    for column in verdicts[:2]:
        labels = {as_verdict(value): value for value in column.values}
        for first, second in (answers, answers[::-1]):
            candidates = {first.name: labels[True], second.name: labels[False]}
            condition = f"If {quoted([column.name])} says whether {quoted([first.name])} is the better"
            hints.append(Hint(condition, prompt | {"label_key": column.name, "candidates": candidates}))
    return hints


def quoted(names: Sequence[str]) -> str:
    """Columns without a header go by their numbers."""
    return " and ".join(f"column {name}" if name.isdigit() else f'"{printable(name, 60)}"' for name in names)


def key_for(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else joined(names)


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
    lettered = r"\n".join(f"{letter}. {{{c.field}}}" for letter, c in zip(ascii_uppercase, options, strict=False))
    listed = f"{{{options[0].name}:options}}" if len(options) == 1 else lettered
    text = r"\n\n".join(filter(None, [joined([column.field for column in parts]), listed]))
    return _setting("prompt", text, keys) if parts else {}


def inputs_among(found: Sequence[Column], answers_too: bool = False) -> list[Column]:
    """Those that a model should see, in the order in which it should see them."""

    def is_wanted(name: str) -> bool:
        unwanted = (NOT_FOR_THE_MODEL, REASONING, _READ_BY_THEMSELVES, _WORSE, *([] if answers_too else [AN_ANSWER]))
        return not any(pattern.search(name.rpartition(".")[2]) for pattern in unwanted)

    usual = {*PROMPT_KEYS, *RARER_PROMPT_KEYS, *BESIDE_A_PROMPT} - {"history", "user", "human"}
    texts = [column for column in found if not column.is_numeric and not column.is_flag and is_wanted(column.name)]
    parts = [
        column
        for column in texts
        if (column.is_prose and (column.is_text or column.holds_turns)) or column.name in usual
    ]
    asking = [column for column in parts if _A_QUESTION.search(column.name)]
    if asking[1:]:  # such as a question's title and its text, beside which there is little else to see
        parts = [column for column in parts if _is_named_an_input(column.name) or column.name in usual]
    if not parts:
        short = [c for c in texts if _is_named_an_input(c.name) and (len(texts) == 1 or not c.is_about_the_row)]
        short = short or [column for column in texts if not column.is_about_the_row]
        parts = sorted(short, key=lambda column: -len(column.distinct))[:1]
    parts = parts or [column for column in found if column.name == "history"]
    if len(parts) > 2 and not any(_is_named_an_input(column.name) for column in parts):
        parts = parts[:1]  # as among many translations
    parts += [c for c in found if (c.is_needed or columns.A_CONDITION.fullmatch(c.name)) and c not in parts]
    if not any(column.is_text or column.holds_turns for column in parts):
        return []  # to learn from raw JSON is seldom meant

    def place(column: Column) -> int:
        name, first = column.name.rpartition(".")[2], ("instruction", *TITLE_KEYS, *PASSAGE_KEYS)
        is_an_answer = answers_too and AN_ANSWER.search(name)
        return first.index(name) if name in first else len(first) + (2 if is_an_answer else name in PROMPT_KEYS)

    return sorted(parts, key=place)


def _is_named_an_input(name: str) -> bool:
    return bool(_A_PROMPT.search(name) or _A_TEXT.search(name) or name in TITLE_KEYS)


def _options(found: Sequence[Column]) -> list[Column]:
    """One column that lists them, or one column for each."""
    has_an_answer = any(column.name in (*ANSWER_KEYS, "label", "correct", "right") for column in found)
    listed = [c for c in found if OPTIONS.search(c.name) and (c.name != "answers" or has_an_answer)]
    return [column for column in listed if options_in(column.values[0], column.name)][:1] or columns.lettered(found)


def _unnamed_options(found: list[Column], answer: Column) -> list[Column]:
    """Without a header, they are the columns between the question and the letter of the right one."""
    before = found[1 : found.index(answer)]
    is_a_letter = answer.name.isdigit() and answer.distinct <= set(ascii_uppercase[: len(before)].lower())
    return before if is_a_letter and len(before) > 1 else []


def _answers(found: Sequence[Column], keys: Keys, has_options: bool) -> list[Column]:
    """The likeliest first. Without a name to go by, either of two texts may be it."""
    prompt, template = keys.template("prompt"), keys.template("answer")
    names = {c.name: c for c in found if not (prompt and c.name in prompt.columns) and not c.is_needed}
    if template and template.names[0] in names:
        return [names[template.names[0]]]
    usual = [*ANSWER_KEYS, *RARER_ANSWER_KEYS, *(["query"] if "question" in names else ["a"] if "q" in names else [])]
    wanted = [c for c in names.values() if not NOT_FOR_THE_MODEL.search(c.name) and not REASONING.search(c.name)]
    if sum(column.is_prose for column in names.values()) == 2 and not any(name in names for name in usual):
        wanted += [column for column in names.values() if column.is_prose and column not in wanted]
    named = [c for c in wanted if AN_ANSWER.search(c.name.rpartition(".")[2]) and not re.search("start|end|id", c.name)]
    named = sorted(named, key=lambda column: (column.is_about_the_row, not column.is_scalar))
    labels = [column for column in wanted if A_LABEL.search(column.name) or (has_options and column.name == "right")]
    texts = [column for column in wanted if not column.is_about_the_row and not column.is_numeric and column.is_text]
    prose = [column for column in texts if column.is_prose]
    letters = [column for column in texts[3:] if column.name.isdigit() and column.distinct <= set("abcde")]
    by_name = [*letters, *(names[name] for name in usual if name in names), *named]
    if by_name:
        others = [column for column in (*by_name, *labels) if column.is_prose or "decision" in column.name]
        return list(dict.fromkeys([by_name[0], *(c for c in others if c.is_scalar or c is by_name[0])]))
    if labels and (has_options or len(texts) < 2):
        return labels[:1]
    unnamed = [column for column in (prose if prose[1:] else texts) if not _A_PROMPT.search(column.name)]
    is_open = len(unnamed) > 1 and not prompt and not any(_A_PROMPT.search(column.name) for column in texts)
    return [*([*unnamed[1:3], unnamed[0]] if is_open else unnamed[::-1][:2]), *labels[:1]]


def _answer_settings(answer: Column, options: Sequence[Column], keys: Keys) -> list[Hint]:
    name, values = answer.name, [if_structured(value) for value in answer.values]
    if (
        isinstance(values[0], list)
        and name != "answers"
        and not answer.holds_turns
        and Column(name, values[0]).is_scalar
    ):
        return [
            Hint(f"If each item of {quoted([name])} is a right answer", _setting("answer", f"{{{name}:any}}", keys)),
            Hint(f"If all of {quoted([name])} is the answer", _setting("answer", f"{{{name}:json}}", keys)),
        ]
    if not (options and answer.is_numeric):
        return [Hint(f"If {quoted([name])} is the answer", _setting("answer", name, keys))]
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
        Hint(
            f"If {quoted([name])} is the answer, and {_READINGS[first]}",
            _setting("answer", f"{{{name}{forms[first]}}}", keys),
        )
        for first in possible
    ]
