"""A row with a chosen and a rejected answer, or with one answer and a verdict on it.

Each side is rewritten as a row of a usual shape, and read as any other is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from stagelm.errors import BadRowError
from stagelm.reading import candidates, guessing, implicit_prompts, shapes
from stagelm.reading.candidates import Candidates
from stagelm.reading.columns import Column, fields_of
from stagelm.reading.conversation import Conversation, Message
from stagelm.reading.dialogues import from_anthropic
from stagelm.reading.json_values import Fields, are_turns, is_turn, lowered
from stagelm.reading.keys import CHAT_KEYS, TITLE_KEYS, VERDICT_KEYS, Keys, PreferenceKeys
from stagelm.reading.left_out import Unused
from stagelm.reading.messages import as_items, as_verdict, if_structured, parse_messages
from stagelm.reading.pairs import first_filled, listed
from stagelm.reading.reader import Hint, Reader, shortened
from stagelm.reading.row_templates import Filled
from stagelm.reading.rows import Row, UnwantedRowError
from stagelm.reading.shapes import Parsed

_ANSWER = "its answer"  # a key that no row has
_OTHER_PROMPTS = "its two sides differ in their prompt"


class PreferenceReader(Reader[list[Parsed]]):
    """A row gives its chosen side and then its rejected one, or its only one. Only their last answers bear loss."""

    def __init__(self, path: Path, keys: PreferenceKeys) -> None:
        super().__init__(path)
        self.keys = keys
        self._marker: str | None = None
        self._candidates: Candidates | None = None

    @property
    def ignored(self) -> Sequence[str]:
        return self.keys.ignore

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return type(self)(self.path, self.keys.with_settings(settings))

    def survey(self) -> None:
        keys, rows = self.keys, [fields_of(row) for row in self.sample]
        if keys.candidates[1:]:
            (first, one), (second, other) = keys.candidates
            labels = candidates.plain(one), candidates.plain(other)
            self._candidates = Candidates((first, second), keys.names("label")[0], labels)
        elif keys.is_lenient or keys.candidates:
            return
        elif not (keys.rejected or keys.answer or any(first_filled(row, keys.names("rejected")) for row in rows)):
            self._find_candidates()
        texts: list[list[Any]] = [
            [row.get(first_filled(row, keys.names(side)) or "") for side in ("chosen", "rejected")] for row in rows
        ]
        self._marker = implicit_prompts.shared_marker(
            [(a, b) for row, (a, b) in zip(rows, texts, strict=True) if _are_texts(a, b) and not _prompt_key(row, keys)]
        )

        are_whole = (_are_texts(*pair) and not _as_messages(pair[0]) for pair in texts)
        if rows and self._marker is None and all(are_whole) and not any(_prompt_key(row, keys) for row in rows):
            self._refuse_short_prompt()

    def _refuse_short_prompt(self) -> None:
        """Beside two texts that merely begin alike, even a word may be the prompt."""
        sides = (*self.keys.names("chosen"), *self.keys.names("rejected"))
        for column in self.columns():
            is_varied = column.is_scalar and len(column.distinct) > len(column.values) / 2
            if is_varied and not (
                column.name in sides or column.is_bookkeeping or column.is_numeric or column.is_prose
            ):
                name = guessing.quoted([column.name])
                hints = [Hint(f"If {name} is the prompt", {"prompt_key": column.name})]
                hints.append(Hint("If it is what both begin with", {"ignore_keys": [*self.ignored, column.name]}))
                raise self.refusal(f"its rows have no usual prompt, but they have {name}.", hints)

    def _find_candidates(self) -> None:
        ways = candidates.possible(self.columns(), next(iter(self.keys.column("label")), None))
        self._candidates = ways[0] if ways else None
        if ways and (ways[1:] or not ways[0].is_sure):
            hints = []
            for way in ways:
                labels = [int(label) if label.lstrip("-").isdigit() else label for label in way.labels]
                settings = {"label_key": way.label, "candidates": dict(zip(way.answers, labels, strict=True))}
                [(_, prompt)] = guessing.for_preferences(self.columns(), self.keys.with_settings(settings))
                condition = f'If "{way.answers[0]}" is the better where "{way.label}" is {way.labels[0]}'
                hints.append(Hint(condition, prompt | settings))
            raise self.refusal("each row has two answers, and the file leaves open which is the better.", hints)

    def parse(self, row: Row) -> list[Parsed]:
        fields, keys = lowered(row.value, "the row"), self.keys
        for column in keys.resolve(fields, "chosen", "rejected", "label") - _sources_of_the_prompt(keys):
            fields.pop(column, None)
        rejected = next((key for key in keys.names("rejected") if fields.get(key) is not None), None)
        chosen = next((key for key in keys.names("chosen") if key in fields), None)
        if self._candidates:
            chosen, rejected = self._candidates.take_better_first(fields)
        elif rejected is None or (
            not keys.rejected and fields[rejected] in ("", []) and first_filled(fields, VERDICT_KEYS)
        ):
            return [_with_a_verdict(row, fields, keys)]
        elif chosen is None:  # as ms-swift has it: the row's own answer is the better one
            fields, chosen = _with_answer_as_chosen(fields, keys), "chosen"
        if chosen == rejected:
            raise BadRowError(f'"{chosen}" cannot be both the chosen and the rejected answer')
        values = [_as_written(fields.pop(key, None), key) for key in (chosen, rejected)]
        if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's
            fields |= fields.pop("input")
        if not _prompt_key(fields, keys) and _are_texts(*values):
            if values[0] == values[1]:
                raise UnwantedRowError("its two sides are equal")
            fields["prompt"], values = implicit_prompts.split(values[0], values[1], self._marker, keys.is_lenient)
            keys = keys if keys.is_lenient else replace(keys, prompt="prompt")  # a passage beside it may be the prompt
        sides = [_side(row, fields, keys, value) for value in values]
        first, second = (side.content for side in sides)
        assert isinstance(first, Conversation) and isinstance(second, Conversation)
        start = _answer_start(first.messages, second.messages)
        return [_judged(side, start, is_rejected) for side, is_rejected in zip(sides, (False, True), strict=True)]

    def unused(self, parsed: list[Parsed]) -> Unused | None:
        keys = [key for key in parsed[0].ignored_keys if key not in TITLE_KEYS or parsed[0].prompt_keys]
        if not keys or self.keys.names_the_input or self.keys.is_lenient:
            return None
        return Unused(
            parsed[0].row,
            keys,
            [text for side in parsed for text in side.texts()],
            "".join(parsed[0].texts("assistant")[-1:]),
        )

    def guess(self, found: list[Column]) -> list[Hint]:
        answers = self._candidates.answers if self._candidates else ()
        keys = replace(self.keys, candidates=tuple((name, "") for name in answers)) if answers else self.keys
        return [hint for hint in guessing.for_preferences(found, keys) if hint.settings or answers]

    def shown(self, parsed: list[Parsed]) -> str:
        prompt = shortened("".join(parsed[0].texts("user")[-1:]))
        answers = (
            f"{'rejected' if side.is_rejected else 'chosen'}: {shortened(''.join(side.texts('assistant')[-1:]))}"
            for side in parsed
        )
        return f"{prompt}  ->  {'  |  '.join(answers)}"


def _are_texts(*values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def _sources_of_the_prompt(keys: Keys) -> set[str]:
    template = keys.template("prompt")
    return template.columns if template else set()


def _prompt_key(fields: Fields, keys: Keys) -> str | None:
    return keys.prompts[0] if keys.column("prompt") else first_filled(fields, (*CHAT_KEYS, *keys.prompts))


def _as_written(value: Any, key: str) -> Any:
    """A list of messages, if that is what the value spells in any way. Otherwise the value itself."""
    if value in (None, []) or (isinstance(value, str) and not value.strip()):
        raise BadRowError(f'"{key}" is empty')
    if isinstance(value, list) and isinstance(value[0], str):
        if value[1:]:
            raise BadRowError(f'"{key}" is a list, not text; a key such as "{key}[0]" picks one of its items')
        return value[0]
    return _as_messages(value) or value


def _as_messages(value: Any) -> list[Any] | None:
    spelled = if_structured(value)
    spelled = [spelled] if is_turn(spelled) else spelled
    return spelled if are_turns(spelled) else from_anthropic(value)


def _side(row: Row, fields: Fields, keys: Keys, value: Any) -> Parsed:
    fields, key = dict(fields), _prompt_key(fields, keys)
    bare = Keys(ignore=keys.ignore, is_lenient=keys.is_lenient)
    for unused in set(keys.answers) - {key} - _sources_of_the_prompt(keys):  # such as what the pair was made from
        fields.pop(unused, None)
    if are_turns(value) and parse_messages(value[:1], {})[0]["role"] != "assistant":  # it has its prompt in it
        for name in (*CHAT_KEYS, *keys.prompts):
            fields.pop(name, None)
        return replace(shapes.parse(replace(row, value=fields | {"messages": value}), bare), row=row)
    prompt = fields.get(key or "")
    if key and key in fields and (key in CHAT_KEYS or (isinstance(prompt, str) and _as_messages(prompt))):
        value = value.removeprefix(" ") if from_anthropic(prompt) and isinstance(value, str) else value
        del fields[key]
        fields["prompt"], keys = _without_last_answer(_as_messages(prompt) or as_items(prompt, key)), bare
    named = replace(bare, prompt=keys.prompt, prompt_template=keys.prompt_template, answer=_ANSWER)
    return replace(
        shapes.parse(replace(row, value=fields | {_ANSWER: Filled(value) if isinstance(value, str) else value}), named),
        row=row,
    )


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
    is_good = as_verdict(verdict)
    if keys.candidates:
        [(answer, good)] = keys.candidates
        is_good, keys = candidates.plain(verdict) == candidates.plain(good), replace(keys, answer=answer, candidates=())
    if is_good is None:
        raise BadRowError(f'its "{key}" is neither true nor false')
    parsed = replace(shapes.parse(replace(row, value=fields), replace(keys, label=None)), row=row)
    if not isinstance(parsed.content, Conversation) or parsed.content.messages[-1]["role"] != "assistant":
        raise BadRowError("it has a verdict, but no prompt and answer")
    roles = [message["role"] for message in parsed.content.messages]
    start = max((i + 1 for i, role in enumerate(roles) if role in ("user", "system")), default=0)
    return replace(_judged(parsed, start, not is_good), shape="labelled answer")


def _judged(side: Parsed, start: int, is_rejected: bool) -> Parsed:
    assert isinstance(side.content, Conversation)
    messages = [message | {"weight": int(i >= start)} for i, message in enumerate(side.content.messages)]
    return replace(side, shape="preference", content=replace(side.content, messages=messages), is_rejected=is_rejected)
