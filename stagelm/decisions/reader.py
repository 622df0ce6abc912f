"""A file of texts with labels, or of records with questions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from stagelm.decisions.columns import LABEL_KEYS, TEXT_KEYS, Columns
from stagelm.decisions.labels import as_vector, canonical, is_probability, split_labels
from stagelm.decisions.records import is_table_row
from stagelm.errors import BadRowError, StagelmError
from stagelm.reading import generated, guessing
from stagelm.reading.columns import Column, columns_of
from stagelm.reading.guessing import key_for, quoted
from stagelm.reading.json_values import Fields, is_scalar, lowered
from stagelm.reading.keys import TITLE_KEYS, as_columns, as_key
from stagelm.reading.labelling_tools import as_plain_row
from stagelm.reading.left_out import Unused
from stagelm.reading.messages import decoded, if_structured
from stagelm.reading.reader import Hint, Reader, shortened
from stagelm.reading.rows import Notice, Row
from stagelm.reading.sources import Source

T = TypeVar("T")

_MOST_HINTS = 3
_MARKS = ("1", "1.0", "true", "yes", "x")


class TableRow(NamedTuple):
    row: Row
    fields: Fields  # for `parse_record`
    text: str = ""
    labels: Sequence[str] = ()
    unused_keys: Sequence[str] = ()


def read_rows(source: Source, make: Callable[[TableRow], T], labelled: bool = True) -> Iterator[T | Notice]:
    """Without `labelled`, a text file has a text on each line."""
    assert isinstance(source.keys, Columns)
    if labelled and source.kind == "text":
        raise StagelmError(f"{source.path} is plain text, which has no labels. Use JSONL or CSV.")
    reader = LabelReader(source.path, source.keys, labelled, is_arrow=source.kind == "parquet")
    return reader.then(make, source.rows_or_lines(source.keys.whole_text_key))


def fields_of(row: Row, is_arrow: bool = False) -> Fields:
    """In a table's cells, questions and media are JSON text. A row that is a list has numbers for its keys."""
    is_a_list = isinstance(row.value, list) and all(map(is_scalar, row.value))
    fields = as_plain_row(lowered(dict(enumerate(row.value)) if is_a_list else row.value, "the row"))
    questions = fields.get("questions")
    if isinstance(questions, dict) and is_arrow:
        asked = [entry for entry in questions.values() if isinstance(entry, dict) and entry.get("type") == "choice"]
        if any(isinstance(entry.get("criteria"), dict) and None in entry["criteria"].values() for entry in asked):
            raise BadRowError(
                'a null among its criteria may be an option of another row; store "questions" as JSON text'
            )
    if "questions" in fields:
        fields["questions"] = decoded(questions, "questions")
    if isinstance(fields.get("media"), str) and fields["media"].lstrip().startswith(("[", "{")):
        fields["media"] = decoded(fields["media"], "media")
    return fields


class LabelReader(Reader[TableRow]):
    """It finds each row's text and labels. Which labels there are is for all the training files to say."""

    def __init__(self, path: Path, keys: Columns, labelled: bool, is_arrow: bool = False) -> None:
        super().__init__(path)
        self.keys, self._labelled, self._is_arrow = keys, labelled, is_arrow
        self._label: str | None = None  # of several columns that may be it
        self._has_flags = False  # a column for each label

    @property
    def ignored(self) -> Sequence[str]:
        return self.keys.ignore

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        changed = {name[:-4]: as_key(settings[name]) for name in ("text_key", "label_key") if name in settings}
        multi_label = self.keys.multi_label or "multi_label" in settings
        ignore = as_columns(settings.get("ignore_keys", self.ignored))
        keys = replace(self.keys, **changed, multi_label=multi_label, ignore=ignore)  # type: ignore[arg-type]
        return type(self)(self.path, keys, self._labelled, self._is_arrow)

    def fields(self, row: Row) -> Fields:
        with suppress(BadRowError):
            fields = fields_of(row, self._is_arrow)
            return fields if is_table_row(fields) else {}
        return {}

    def survey(self) -> None:
        self._has_flags = bool(self.keys.label_columns)
        if not (self.keys.text or self.keys.usual_text or self.keys.is_lenient):
            self._refuse_renderings()
        if not self._labelled or self.keys.label or self.keys.label_columns:
            return
        found = [column for column in columns_of(map(self.fields, self.sample)) if column.name not in self.ignored]
        likely = _likely_labels(found)
        if self.keys.is_lenient:
            likely = [column for column in found if column.name in LABEL_KEYS][:1]
        if likely[1:]:
            names = " or ".join(f'"{column.name}"' for column in likely[:_MOST_HINTS])
            raise self.refusal(f"its labels may be in {names}, so label_key must name one.", self.guess(self.columns()))
        self._label = next((column.name for column in likely if column.name in LABEL_KEYS), None)
        flags = [column for column in found if sum(map(is_probability, column.values)) > len(column.values) / 2]
        self._has_flags = not likely and bool(flags or self.keys.multi_label) and len(flags) != 1

    def _refuse_renderings(self) -> None:
        """A text that holds another is most likely a finished prompt, which may well end with the label."""
        rows = [fields for fields in map(self.fields, self.sample) if fields]
        names = [name for name in TEXT_KEYS if name not in self.ignored and rows and all(name in row for row in rows)]
        for inner, outer in permutations(names, 2):
            texts = [(str(row[inner]).strip(), str(row[outer]).strip()) for row in rows]
            if sum(part in whole and part != whole for part, whole in texts) > len(rows) / 2:
                hints = [Hint(f'If the text is "{name}"', {"text_key": name}) for name in (inner, outer)]
                raise self.refusal(f'its "{outer}" holds its "{inner}" and more, which may give the label away.', hints)

    def parse(self, row: Row) -> TableRow:
        fields = fields_of(row, self._is_arrow)
        if not is_table_row(fields):
            return TableRow(row, fields)
        if self._labelled and generated.is_generated(fields, "label") and (self.keys.label or "label") == "label":
            generated.refuse_unfinished(fields)
        others = [name for name in LABEL_KEYS if self._label in fields and name in fields and name != self._label]
        fields = {name: value for name, value in fields.items() if name not in others}
        rest, keys = dict(fields), self.keys
        has_labels = self._labelled and not (self._has_flags and not keys.label_cells(fields))
        if has_labels and any(
            as_vector(cell) or isinstance(if_structured(cell), list) for cell in keys.label_cells(fields)
        ):
            keys = replace(keys, multi_label=True)
        text, labels, _ = keys.take(rest, has_labels)
        return TableRow(row, fields, text, list(labels), [*others, *(name for name in rest if name != "media")])

    def unused(self, parsed: TableRow) -> Unused | None:
        if not parsed.unused_keys or self.keys.text or self.keys.is_lenient or not self._labelled:
            return None
        keys = [key for key in parsed.unused_keys if key not in TITLE_KEYS]
        return Unused(parsed.row, keys, [parsed.text], ", ".join(parsed.labels))

    def guess(self, found: list[Column]) -> list[Hint]:
        likely = [column for column in found if column.name == str(self.keys.label).lower()] or _likely_labels(found)
        flags = [column for column in found if column.is_flag and not column.is_about_the_row]
        if not likely and len(flags) < 2:
            repeating = [column for column in found if column.is_categorical and len(column.distinct) > 1]
            likely = sorted(
                repeating, key=lambda c: (c.is_about_the_row, c.is_numeric and not c.is_flag, len(c.distinct))
            )
            likely = likely or [column for column in found if not column.is_prose][-1:]
        if not (likely and self._labelled):
            rows = [[str(self.fields(row).get(column.name)).lower() for column in flags] for row in self.sample]
            has_several = self._labelled and any(sum(cell in _MARKS for cell in row) != 1 for row in rows)
            several = {"multi_label": True} if has_several else {}
            return [Hint(f"If the text is {names}", text | several) for names, text in self._texts(found, None)]
        texts = [self._texts(found, column) for column in likely[:_MOST_HINTS]]
        return [
            Hint(f"If the text is {names}, and {quoted([column.name])} its label", text | _labels_in(column))
            for place in range(2)
            for column, ways in zip(likely, texts, strict=False)
            for names, text in ways[place : place + 1]
        ]

    def _texts(self, found: list[Column], label: Column | None) -> list[tuple[str, dict[str, Any]]]:
        """All that may be of it; and then the first alone, since another may give the label away."""
        if any(column.name == str(self.keys.text).lower() for column in found) or "{" in str(self.keys.text):
            return [("as you named it", {"text_key": self.keys.text})]
        others = [column for column in found if column is not label]
        inputs = guessing.inputs_among(others, answers_too=True)
        inputs += [
            column
            for column in others
            if inputs and column.name == "target" and column not in inputs and not column.is_numeric
        ]
        ways = [inputs, inputs[:1]] if inputs[1:] else [inputs] if inputs else []
        return [
            (quoted([c.name for c in way]), {"text_key": key_for([c.field if way[1:] else c.name for c in way])})
            for way in ways
        ]

    def shown(self, parsed: TableRow) -> str:
        flags = [name for name, cell in parsed.fields.items() if str(cell).lower() in _MARKS]
        return f"{shortened(parsed.text)}  ->  {shortened(', '.join(flags if self._has_flags else parsed.labels))}"


def _labels_in(column: Column) -> dict[str, Any]:
    cells = [cell for cell in column.values if not as_vector(cell) and not isinstance(if_structured(cell), dict)]
    cells = [cell for cell in cells if is_scalar(items := if_structured(cell)) or all(map(is_scalar, items))]
    split = [split_labels(cell) for cell in cells]
    alone = {labels[0] for labels in split if len(labels) == 1}
    are_several = (
        len(labels) > 1 and (isinstance(cell, list) or alone.issuperset(labels))
        for cell, labels in zip(cells, split, strict=True)
    )
    return {"label_key": column.name} | ({"multi_label": True} if any(are_several) else {})


def _likely_labels(found: list[Column]) -> list[Column]:
    """By their names. Of columns that say the same in other words, one is enough."""
    names = [column.name for column in found]
    likely = [column for column in found if column.name in LABEL_KEYS]
    likely.sort(key=lambda column: LABEL_KEYS.index(column.name))
    if "label" not in names and "labels" not in names and "gold_label" not in names:
        others = [c for c in found if guessing.A_LABEL.search(c.name) and c not in likely and not c.is_prose]
        flags = [column for column in found if column.is_flag]
        likely += [c for c in others if "confidence" not in c.name and not (c.is_flag and len(flags) > 2)]
    if likely[1:]:
        likely = [column for column in likely if not column.is_prose or column.is_categorical] or likely
        likely = [column for column in likely if len(column.distinct) > 1] or likely[:1]
    return [column for i, column in enumerate(likely) if not any(_say_the_same(column, other) for other in likely[:i])]


def _say_the_same(one: Column, other: Column) -> bool:
    if len(one.values) != len(other.values) or len(one.values) < 2 * len(one.distinct):
        return False
    pairs = {(canonical(str(a)), canonical(str(b))) for a, b in zip(one.values, other.values, strict=True)}
    return len(pairs) == len(one.distinct) == len(other.distinct)
