"""Where a table has its texts and its labels."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stagelm.decisions.labels import SEPARATORS, Labels, as_vector, read_cell, weights_of
from stagelm.errors import BadRowError, printable
from stagelm.reading.guessing import key_for
from stagelm.reading.json_values import Fields, as_text, as_written
from stagelm.reading.keys import PASSAGE_KEYS, TITLE_KEYS
from stagelm.reading.row_templates import RowTemplate, as_lines, row_template

LABEL_KEYS = ("label", "category", "intent", "class", "target", "answer", "labels", "gold_label")

TEXT_KEYS = ("text", "prompt", "sentence", "query", "input", "question")
_RARER_TEXT_KEYS = ("content", "review", "tweet", "message", "utterance", "comment_text", "comment")
_PAIRS = (
    *("sentence1", "sentence2", "sentence_1", "sentence_2", "sentence_a", "sentence_b", "question1", "question2"),
    *("text1", "text2", "text_1", "text_2", "text_a", "text_b"),
)
_HEADINGS = (*TITLE_KEYS, "subject")
# All that a row has of these are joined, in this order.
_JOINED = (
    "question",
    "query",
    "claim",
    "prompt",
    "text",
    "sentence",
    "input",
    *PASSAGE_KEYS,
    *_PAIRS,
    "hypothesis",
    "text_pair",
)


@dataclass(frozen=True)
class Columns:
    """The keys of a plain table. Left out, they are detected."""

    text: str | None = None
    label: str | None = None
    usual_text: str | None = None  # what was detected in training, which then comes first
    multi_label: bool = False
    label_columns: tuple[str, ...] = ()  # where each label has a column of its own
    positions: tuple[str, ...] = ()  # where a cell has a flag for each label: those labels
    separators: str = SEPARATORS  # between the labels in a cell
    ignore: tuple[str, ...] = ()
    is_lenient: bool = False  # one column is the text, each spelling is a class, and no doubt stops the reading

    hint: ClassVar[str] = "Set text_key, and for training label_key."

    def __post_init__(self) -> None:
        for name in ("label_columns", "positions", "ignore"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def _text(self) -> RowTemplate | None:
        return row_template(self.text, "text_key") if self.text else None

    @property
    def _label(self) -> RowTemplate | None:
        return row_template(self.label, "label_key") if self.label else None

    @property
    def _label_columns(self) -> dict[str, str]:
        return {name.strip().lower(): name for name in self.label_columns}

    @property
    def whole_text_key(self) -> str:
        """For a text that comes without a row around it."""
        named = self.text or self.usual_text or "text"
        return "text" if "{" in named else named

    def knows(self, name: str) -> bool:
        texts = self._text.columns if self._text else (*_JOINED, *_RARER_TEXT_KEYS, *TITLE_KEYS)
        labels = self._label.columns if self._label else LABEL_KEYS
        return name.lower() in (*texts, *labels, *self._label_columns, "state", "questions")

    def suit(self, names: Collection[str]) -> bool:
        return any(self.knows(name) and name not in TITLE_KEYS for name in names)

    def label_cells(self, fields: Fields) -> list[Any]:
        if not self._label:
            return [fields[name] for name in LABEL_KEYS if name in fields and name not in self.ignore]
        fields = dict(fields)
        try:
            self._label.resolve(fields)
        except BadRowError:
            return []
        return [fields[self._label.name]] if self._label.name in fields else []

    def take(self, fields: Fields, labelled: bool, is_label: Callable[[str], bool] = bool) -> tuple[str, Labels, str]:
        """A row's text, its labels, and the key or template of the text. They are removed from `fields`."""
        sources = self._label.resolve(fields) if self._label and labelled else set()
        names = list(fields)
        text, key = self._take_text(fields)
        labels = self._take_labels(fields, is_label, names) if labelled else {}
        for name in sources:
            fields.pop(name, None)
        if not text.strip() and not fields.get("media"):
            raise BadRowError(f'"{key}" is empty')
        return text, {label: weight for label, weight in labels.items() if weight}, key

    def _take_text(self, fields: Fields) -> tuple[str, str]:
        template = self._text
        if template and not template.is_a_key and fields.keys() == {"text"} and not template.is_served_by(fields):
            template = None
        if template:
            for name in template.resolve(fields):
                fields.pop(name, None)
        names = [_present(fields, [template.name], "text_key")] if template else self._text_keys(fields)
        if len(names) == 1:
            return shown(fields.pop(names[0])), names[0]
        texts = [shown(as_lines(fields.pop(name), name)) for name in names]
        return "\n\n".join(dict.fromkeys(text for text in texts if text.strip())), key_for(names)

    def _text_keys(self, fields: Fields) -> list[str]:
        present = [name for name in fields if name not in self.ignore and name != self.label]
        trained = row_template(self.usual_text, "text_key").names if self.usual_text else []
        if any(name in present and name not in _HEADINGS for name in trained):
            for name in (name for name in trained if name not in present and name not in _HEADINGS):
                raise BadRowError(f'it has no "{name}", though the model was trained on {" and ".join(trained)}')
            return [name for name in trained if name in present]
        if self.is_lenient:
            return [_present(fields, TEXT_KEYS, "text_key")]
        texts = [name for name in _JOINED if name in present]
        if set(texts) <= set(PASSAGE_KEYS):
            texts += [name for name in _RARER_TEXT_KEYS if name in present][:1]
        for name in (name for name in trained if name not in _HEADINGS and not texts and set(present) & {*TITLE_KEYS}):
            raise BadRowError(f'it has no "{name}", though the model was trained on it; set text_key')
        headings = _HEADINGS if {"body", "message"} & set(texts) else TITLE_KEYS
        return [name for name in headings if name in present] + texts or [_present({}, TEXT_KEYS, "text_key", fields)]

    def _take_labels(self, fields: Fields, is_label: Callable[[str], bool], listed: list[str]) -> Labels:
        if fields.keys().isdisjoint(self._label_columns):
            names = [self._label.name] if self._label else [name for name in LABEL_KEYS if name not in self.ignore]
            name = _present(fields, names, "label_key", listed)
            cell = fields.pop(name)
            vector = as_vector(cell) if self.positions else []
            if vector and len(vector) != len(self.positions):
                raise BadRowError(f'"{name}" has {len(vector)} flags, but there are {len(self.positions)} labels')
            cell = dict(zip(self.positions, vector, strict=True)) if vector else cell
            labels = read_cell(cell, name, self.multi_label, is_label, self.separators)
        else:
            lacking = [name for key, name in self._label_columns.items() if key not in fields]
            if lacking:
                raise BadRowError(f'it has columns for other labels, but none for "{printable(lacking[0], 60)}"')
            labels = weights_of({name: fields.pop(key) for key, name in self._label_columns.items()})
        if self.multi_label and max(labels.values(), default=0) > 1:
            raise BadRowError("with multi_label a weight is a probability, but one of its weights is above 1")
        if not self.multi_label and not any(labels.values()):
            raise BadRowError("it gives no label any weight")
        return labels


def _present(fields: Fields, names: Sequence[str], setting: str, listed: Collection[str] = ()) -> str:
    """The first of the names that the row has."""
    for name in (name for name in names if name in fields):
        return name
    keys = printable(", ".join(listed or fields), 200)
    raise BadRowError(f'it has no "{names[0]}" among its keys ({keys}); set {setting}')


def shown(value: Any) -> str:
    value = None if isinstance(value, float) and math.isnan(value) else value  # as pandas has a missing value
    text = as_written(value) if isinstance(value, dict | list | tuple) else str(as_text(value, "state"))
    if not text.isascii() and text != text.encode(errors="ignore").decode():
        raise BadRowError("it holds text that is not valid Unicode")
    return text
