"""What the training files say of a table as a whole: where its labels stand, and which there are."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stagelm.datamodules.tokens.decision_files import fields_of, read_rows
from stagelm.decisions.labels import is_probability, read_weight, split_labels, weighted_parts
from stagelm.decisions.records import Columns, Question, is_table_row
from stagelm.errors import BadRowError, StagelmError, counted, printable
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)

_FEW_CLASSES = 11  # as many as a scale from 0 to 5 in halves has
_A_WEIGHT = re.compile(r"""[:=][\s"']*[\d.]""")
_MOSTLY = 0.9  # a column with a few stray cells is a label's all the same, and those rows are named as bad


class TableRows:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._spellings: dict[str, str] = {}
        self._rows = [fields for source in sources for fields in self._read(source)]

    def _read(self, source: Source) -> Iterator[dict[str, Any]]:
        for row in read_rows(source):
            with suppress(BadRowError):  # it is named when the file is opened
                fields = fields_of(row, source) if isinstance(row, Row) else None
                if isinstance(row, Row) and fields is not None and is_table_row(fields):
                    if not fields.keys() <= self._spellings.keys():
                        self._spellings |= {str(key).strip().lower(): str(key).strip() for key in row.value}
                    yield fields

    def columns(self, given: Columns) -> Columns:
        """With those that each hold a label, if that is how they are written."""
        for name in given.label_columns:
            if name.strip().lower() not in self._spellings:
                raise StagelmError(f'data.label_columns names "{printable(name, 60)}", but no training file has it.')
        is_settled = given.label or given.label_columns or any(map(given.label_cells, self._rows))
        columns = given if is_settled else self._with_label_columns(given)
        if columns.label_columns and not columns.multi_label and self._has_several(columns.label_columns):
            raise StagelmError(
                f"The columns {_listed(columns.label_columns)} look like labels, several to a row. If so, set "
                "data.multi_label to true. If not, set data.label_key."
            )
        return columns

    def _has_several(self, names: Sequence[str]) -> bool:
        """Whether those are flags of which a row may have several, or probabilities that do not sum to 1. Not votes."""
        rows = [[fields.get(name.strip().lower()) for name in names] for fields in self._rows]
        weights = [[read_weight(cell, "") for cell in row] for row in rows if all(map(is_probability, row))]
        sums = [sum(row) for row in weights]
        is_off = [total > 1.05 or 0 < total < 0.95 for total in sums]
        are_flags = {weight for row in weights for weight in row} <= {0, 1}
        return len(weights) > _MOSTLY * len(rows) and sum(is_off) > (0 if are_flags else (1 - _MOSTLY) * len(rows))

    def _with_label_columns(self, given: Columns) -> Columns:
        """Without a column of labels, those that hold flags or probabilities are the labels."""
        by_column = defaultdict[str, list[Any]](list)
        for fields in self._rows:
            for name, cell in fields.items():
                by_column[name] += [] if cell in (None, "") or given.knows(name) else [cell]
        names = [name for name, cells in by_column.items() if sum(map(is_probability, cells)) > _MOSTLY * len(cells)]
        return replace(given, label_columns=tuple(map(self._spellings.__getitem__, names))) if len(names) > 1 else given

    def _has_weights_as_text(self, columns: Columns) -> bool:
        """It takes a fraction to tell them from labels such as John 3:16; or most rows, if a row has one label."""
        cells = [cell for fields in self._rows for cell in columns.label_cells(fields)]
        several = [parts for parts in map(weighted_parts, cells) if len(parts) > 1]
        if not columns.multi_label and len(several) > len(cells) / 2:
            return True
        return any(is_probability(text) and read_weight(text, "") % 1 for parts in several for text in parts.values())

    def count(self, columns: Columns, options: Collection[str]) -> tuple[Columns, dict[str, float]]:
        """The columns with the text's usual key; and the rows of each label, a soft one counting by its share."""
        counts, text_keys = dict.fromkeys(map(str.strip, columns.label_columns), 0.0), Counter[str]()
        has_weights = self._has_weights_as_text(columns)

        def is_label(text: str) -> bool:
            is_weighted = _A_WEIGHT.search(text) and (has_weights or text.startswith("{"))
            return text in options or not is_weighted

        for fields in self._rows:
            with suppress(BadRowError):
                _, labels, key = columns.take(dict(fields), True, is_label)
                total = 1 if columns.multi_label else sum(labels.values())
                for label in filter(is_label, labels):  # the others are weights that could not be read
                    counts[label] = counts.get(label, 0) + labels[label] / total
                text_keys[key] += 1
        return (replace(columns, usual_text=text_keys.most_common(1)[0][0]), counts) if text_keys else (columns, {})


def with_inherited(inherited: Question, table: Question) -> Question:
    """The earlier labels, as they were described, and then the new ones."""
    texts = dict(zip(inherited.keys, inherited.texts, strict=True))
    texts |= {key: text for key, text in zip(table.keys, table.texts, strict=True) if key not in texts}
    return replace(table, keys=tuple(texts), texts=tuple(texts.values()))


def check_classes(counts: dict[str, float]) -> None:
    """Refuse labels that are evidently something else than one class each."""
    remedy = "If they are classes all the same, list them in data.options."
    split = {label: split_labels(label) for label in counts}
    alone, sets = {parts[0] for parts in split.values() if len(parts) == 1}, Counter(map(frozenset, split.values()))
    for label, parts in split.items():
        if len(set(parts)) > 1 and (alone.issuperset(parts) or sets[frozenset(parts)] > 1):
            raise StagelmError(
                f'The label "{printable(label, 60)}" looks like several. If a row may have several labels, set '
                f"data.multi_label to true. {remedy}"
            )
    rows = round(sum(counts.values()))
    are_numbers = all(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", label) for label in counts)
    are_ids = {label.removesuffix(".0") for label in counts} <= set(map(str, range(len(counts) + 1)))
    if are_numbers and not are_ids and len(counts) > max(_FEW_CLASSES, rows / 3):
        raise StagelmError(
            f"The labels are {len(counts):,} different numbers in {counted(rows, 'row')}, such as "
            f"{printable(max(counts), 20)}: these are measurements, not classes. Group them into a few levels, or set "
            f"data.label_key to another column. {remedy}"
        )


def describe_labels(counts: dict[str, float], columns: Columns, inherited: Sequence[str]) -> None:
    rarest = min(counts, key=counts.__getitem__)
    rows = counted(math.ceil(counts[rarest]), "row")
    log.info(f"{len(counts):,} labels; the rarest is {printable(rarest, 60)}, in {rows}")
    if columns.label_columns:
        log.info(f"Each label has a column: {_listed(columns.label_columns)}")
    spellings: dict[str, str] = {}
    for label in counts:
        other = spellings.setdefault(label.casefold().removesuffix(".0").replace("_", " "), label)
        if other != label:
            log.warning(printable(f'The labels "{other}" and "{label}" are learned as two. Is that meant?', 200))
    new = [label for label in counts if inherited and label not in set(inherited)]
    lacking = [label for label in inherited if counts.get(label) == 0]
    dropped = [label for label in inherited if label not in counts]
    if new:
        log.info(f"The base's labels gain {counted(len(new), 'new one')}: {_listed(new)}")
    if lacking:
        log.warning(
            f"The training data has no row for {len(lacking):,} of the base's labels. They are kept, but may be "
            f"forgotten unless some of their rows are mixed in: {_listed(lacking)}"
        )
    if dropped:
        log.warning(
            f"data.options leaves out {len(dropped):,} of the base's labels, so the model will no longer predict "
            f"them: {_listed(dropped)}"
        )


def _listed(labels: Sequence[str]) -> str:
    return printable(", ".join(labels), 300)
