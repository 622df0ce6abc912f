"""A state with typed questions about it, from JevAny's JSON or from a row with a text and a label."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from stagelm.decisions.columns import Columns, shown
from stagelm.decisions.labels import (
    Labels,
    canonical,
    may_be_missing,
    read_weight,
    weighted_parts,
)
from stagelm.decisions.sparse import Sparse
from stagelm.errors import BadRowError, printable
from stagelm.media import Media
from stagelm.reading.json_values import as_text, describe, lowered
from stagelm.reading.labelling_tools import as_plain_row
from stagelm.reading.media_fields import parse_media
from stagelm.reading.messages import if_structured
from stagelm.reading.rows import UnwantedRowError

TABLE_QUESTION = "label"  # the id of the one question that a plain table asks
UNKNOWN = -1  # in place of a label that is not among the options

_TYPES = {"choice": "choice", "noul": "noul", "boolean": "noul", "score": "score"}
_QUESTION_KEYS = {"type", "instructions", "criteria", "label", "target"}


class UnknownLabelError(BadRowError):
    def __init__(self, message: str, label: str = "") -> None:
        super().__init__(message)
        self.label = label


@dataclass(frozen=True)
class Question:
    type: str
    instructions: str
    keys: tuple[str, ...]  # how labels and answers name the options
    texts: tuple[str, ...]  # how the model sees them

    @classmethod
    def of_table(cls, instructions: str, options: Mapping[str, str | None]) -> "Question":
        """Labels such as card_arrival are shown as words, which a model knows better, and in fewer tokens."""
        names = [key.replace("_", " ") for key in options]
        names = names if len(set(names)) == len(names) else list(options)
        return cls("choice", instructions, tuple(options), tuple(map(_described, names, options.values())))

    @cached_property
    def _places(self) -> dict[str, int]:
        """By each key as it is written, and by its other spellings."""
        spellings = {canonical(key): i for i, key in reversed(list(enumerate(self.keys))) if self.type == "choice"}
        return spellings | {key: i for i, key in enumerate(self.keys)}

    @cached_property
    def one_by_one(self) -> list[tuple["Asked", "Asked"]]:
        """For each option, the question whether it applies, with the label no and with the label yes."""
        asked = (
            Question("noul", f"{self.instructions} {text}", ("false", "true"), ("no", "yes")) for text in self.texts
        )
        return [(Asked(key, one, 0), Asked(key, one, 1)) for key, one in zip(self.keys, asked, strict=True)]

    @cached_property
    def none_applies(self) -> list["Asked"]:
        return [no for no, _ in self.one_by_one]

    def has(self, key: str) -> bool:
        return key in self._places or canonical(key) in self._places

    def place_of(self, option: Any, what: str) -> int:
        key = as_text(option, what)
        if self.type != "choice":
            key = key.strip().lower().removesuffix(".0")
        if self.type == "noul":
            key = {"0": "false", "1": "true"}.get(key, key)
        key = canonical(key) if self.type == "choice" and key not in self._places and self.has(key) else key
        if key not in self._places and may_be_missing(key):
            raise UnwantedRowError(f'it has no label: "{key}" stands for none')
        if key not in self._places:
            known = printable(", ".join(self.keys), 200)
            raise UnknownLabelError(f'its {what} "{printable(key, 60)}" is not among the options: {known}', key)
        return self._places[key]

    def answer(self, probabilities: Sequence[float], out_of_scope: bool | None, least: float | None) -> dict[str, Any]:
        """It abstains below the `least` confidence."""
        answer = self._answer(probabilities) | {"out_of_scope": out_of_scope}
        if least is not None:
            answer["abstained"] = max(probabilities) < least
            if answer["abstained"] and self.type != "noul":
                answer[self.type] = None
        return answer

    def _answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        by_key = dict(zip(self.keys, probabilities, strict=True))
        if self.type == "noul":
            return {"type": "noul", "noul": by_key["true"]}
        best = max(by_key, key=by_key.__getitem__)
        value = best if self.type == "choice" else sum(level * p for level, p in enumerate(probabilities))
        return {"type": self.type, self.type: value, "confidence": by_key[best], "probabilities": by_key}


@dataclass(frozen=True)
class Asked:
    id: str
    question: Question
    label: int = 0  # an index into the options; it means nothing unless labels were asked for
    target: tuple[float, ...] | None = None  # sums to 1


@dataclass(frozen=True)
class Record:
    state: str
    asked: Sequence[Asked]
    media: tuple[Media, ...] = ()
    unused_keys: tuple[str, ...] = ()
    is_from_table: bool = False


def is_table_row(fields: Mapping[str, Any]) -> bool:
    return fields.get("questions") in (None, "")


def parse_record(value: Any, columns: Columns, table: Question | None, labelled: bool) -> Record:
    """`table` is the question that a plain row asks. Without `labelled`, labels and targets are passed over."""
    fields = as_plain_row(lowered(value, "the row"))
    is_table = is_table_row(fields)
    if is_table:
        state, labels, _ = columns.take(fields, labelled, table.has if table else bool)
        if table is None:
            raise BadRowError('it has no "questions", and the model was not trained on a table of texts and labels')
        asked = _asked_one_by_one(table, labels) if columns.multi_label else [_asked_to_choose(table, labels)]
    else:
        questions = fields.pop("questions")
        if not isinstance(questions, dict):
            raise BadRowError(f'"questions" is {describe(questions)}, not an object from id to question')
        if "state" not in fields and not fields.get("media"):
            raise BadRowError('it has no "state"')
        state = shown(fields.pop("state", None))
        asked = [
            _parse_asked(str(key), entry, labelled, fields) for key, entry in questions.items() if entry is not None
        ]
        if not asked:
            raise BadRowError('"questions" is empty')
    is_plain_column = isinstance(fields.get("media"), str) and is_table  # a table's own column, such as "mail"
    media = () if is_plain_column else _parse_media(fields.pop("media", None))
    unused = tuple(key for key, item in fields.items() if item not in (None, ""))
    return Record(state, asked, media, unused, is_table)


def with_unknown_label(value: Any, columns: Columns, table: Question | None) -> Record:
    """A table's row whose one label the model lacks."""
    record = parse_record(value, columns, table, labelled=False)
    return replace(record, asked=[replace(asked, label=UNKNOWN) for asked in record.asked])


def _asked_to_choose(table: Question, labels: Labels) -> Asked:
    places = {table.place_of(label, "label"): weight for label, weight in labels.items()}
    target = _parse_target(labels, table) if len(places) > 1 else None
    return Asked(TABLE_QUESTION, table, max(places, key=places.__getitem__, default=0), target)


def _asked_one_by_one(table: Question, labels: Labels) -> Sequence[Asked]:
    asked = {}
    for label, weight in labels.items():
        place = table.place_of(label, "label")
        likelier = table.one_by_one[place][weight >= 0.5]
        asked[place] = likelier if weight == 1 else replace(likelier, target=(1 - weight, weight))
    return Sparse(table.none_applies, asked)


def state_of(fields: dict[str, Any], columns: Columns) -> str:
    """A row's text, with the names of its media."""
    text = columns.take(dict(fields), labelled=False)[0] if is_table_row(fields) else shown(fields.get("state"))
    media = _parse_media(fields["media"]) if isinstance(fields.get("media"), list) else ()
    return with_media_names(text, media)


def with_media_names(text: str, media: Sequence[Media]) -> str:
    return " ".join([text, *(f"[{str(item)[-200:]}]" for item in media)])


def _described(name: str, description: Any) -> str:
    text = shown(description)
    return f"{name}: {text}" if text else name


def _parse_media(items: Any) -> tuple[Media, ...]:
    if items and not isinstance(items, list | tuple):
        raise BadRowError(f'"media" is {describe(items)}, not a list')
    entries = [lowered(item, "an item of its media") for item in items or ()]
    if not all(entry.get("type") for entry in entries):
        raise BadRowError('an item of its media has no "type"')
    return tuple(parse_media(as_text(entry["type"], "type").lower(), entry) for entry in entries)


def _parse_asked(key: str, entry: Any, labelled: bool, unused: dict[str, Any]) -> Asked:
    try:
        fields = lowered(entry, "it")
        unused |= {f"{name} (in a question)": fields[name] for name in sorted(fields.keys() - _QUESTION_KEYS)}
        question = _parse_question(fields)
        if not labelled:
            return Asked(key, question)
        target = None if fields.get("target") is None else _parse_target(fields["target"], question)
        if fields.get("label") is not None:
            return Asked(key, question, question.place_of(fields["label"], "label"), target)
        if target is None:
            raise BadRowError('it has no "label"')
        return Asked(key, question, target.index(max(target)), target)
    except BadRowError as error:
        raise BadRowError(f'question "{printable(key, 40)}": {error}') from error


def _parse_question(fields: dict[str, Any]) -> Question:
    written, criteria = as_text(fields.get("type"), "type"), fields.get("criteria")
    kind = _TYPES.get(written.strip().lower())
    if kind is None:
        raise BadRowError(f'its type is "{printable(written, 40)}", but must be one of {", ".join(_TYPES)}')
    if kind == "choice":
        if not isinstance(criteria, dict) or not criteria:
            raise BadRowError('a choice needs "criteria", an object from key to description')
        options = {str(key): _described(shown(key), description) for key, description in criteria.items()}
    elif kind == "noul":
        given = lowered(criteria or {}, '"criteria"')
        others = sorted(given.keys() - {"false", "true"})
        if others:
            raise BadRowError(f'its criteria may describe "false" and "true", but not "{printable(others[0], 40)}"')
        options = {key: _described(word, given.get(key)) for key, word in (("false", "no"), ("true", "yes"))}
    else:
        if not isinstance(criteria, list | tuple) or len(criteria) < 2:
            raise BadRowError('a score needs "criteria", a list of two or more levels')
        options = {str(level): shown(text) for level, text in enumerate(criteria)}
    return Question(kind, shown(fields.get("instructions")), tuple(options), tuple(options.values()))


def _parse_target(value: Any, question: Question) -> tuple[float, ...]:
    value = weighted_parts(if_structured(value)) or if_structured(value)
    if not isinstance(value, dict):
        raise BadRowError(f'"target" is {describe(value)}, not an object from option to weight')
    weights = [0.0] * len(question.keys)
    for key, weight in value.items():
        if weight is None:
            continue
        what = f'its target for "{printable(str(key), 60)}"'
        weights[question.place_of(key, "target")] += read_weight(weight, what)
    total = math.fsum(weights)
    if not total:
        raise BadRowError("its target gives no option any weight")
    return tuple(weight / total for weight in weights)
