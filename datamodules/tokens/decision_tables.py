"""What the training files say of a table as a whole: where its labels stand, and which there are."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stagelm.decisions.columns import Columns
from stagelm.decisions.labels import (
    SEPARATORS,
    as_vector,
    canonical,
    is_probability,
    may_be_missing,
    read_weight,
    split_labels,
    weighted_parts,
)
from stagelm.decisions.reader import TableRow, read_rows
from stagelm.decisions.records import Question, is_table_row
from stagelm.errors import BadRowError, StagelmError, counted, printable
from stagelm.reading.columns import named
from stagelm.reading.messages import if_structured
from stagelm.reading.reader import as_flags
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)

_FEW_CLASSES = 11  # as many as a scale from 0 to 5 in halves has
_A_WEIGHT = re.compile(r"""[:=][\s"']*[\d.]""")
_RARER_SEPARATORS = "#/+& "  # they count only where a label is made of others
_ADD_MULTI_LABEL = "If a row may have several labels, add:\n  --data.multi_label true"
_NO_LABEL = named(
    "id", "index", "train", "test", "valid", "split", "fold", "confidence", "weight", "unclear", "verified"
)
_MOSTLY = 0.9  # a column with a few stray cells is a label's all the same, and those rows are named as bad


class TableRows:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._spellings: dict[str, str] = {}
        self._rows = [fields for source in sources for fields in self._read(source)]

    def _read(self, source: Source) -> Iterator[dict[str, Any]]:
        """A bad row is named when the file is opened."""
        for read in read_rows(source, lambda read: read):
            if isinstance(read, TableRow) and is_table_row(read.fields):
                if not read.fields.keys() <= self._spellings.keys() and isinstance(read.row.value, dict):
                    self._spellings |= {str(key).strip().lower(): str(key).strip() for key in read.row.value}
                yield read.fields

    def columns(self, given: Columns, options: Sequence[str]) -> Columns:
        """With those that each hold a label, if that is how they are written."""
        for name in given.label_columns:
            if name.strip().lower() not in self._spellings:
                raise StagelmError(f'data.label_columns names "{printable(name, 60)}", but no training file has it.')
        is_settled = given.label or given.label_columns or any(map(given.label_cells, self._rows))
        columns = given if is_settled else self._with_label_columns(given)
        if columns.label_columns and not columns.multi_label and _has_several(self._cells(columns.label_columns)):
            raise StagelmError(
                f"The columns {_listed(columns.label_columns)} look like labels, several to a row. If not, set "
                f"data.label_key. {_ADD_MULTI_LABEL}"
            )
        return columns if columns.is_lenient or columns.label_columns else self._with_cells_read(columns, options)

    def _with_cells_read(self, columns: Columns, options: Sequence[str]) -> Columns:
        """With how a cell holds several labels: as a flag for each, or with a separator that is not a usual one."""
        cells = [cell for fields in self._rows for cell in columns.label_cells(fields)[:1] if cell not in (None, "")]
        vectors = [vector for vector in map(as_vector, cells) if vector]
        [(size, count)] = Counter(map(len, vectors)).most_common(1) or [(0, 0)]
        if count > _MOSTLY * len(cells):
            if options and len(options) != size:
                raise StagelmError(f"Each row has {size} flags, but data.options names {len(options)} labels.")
            if not columns.multi_label and _has_several(vectors):
                raise StagelmError(f"Each row has a flag for each label, and may have several. {_ADD_MULTI_LABEL}")
            return replace(columns, positions=tuple(options or map(str, range(size))))
        lists = [cell for cell in map(if_structured, cells) if isinstance(cell, list) and len(cell) > 1]
        if lists and not columns.multi_label:
            raise StagelmError(f"{counted(len(lists), 'row')} list several labels. {_ADD_MULTI_LABEL}")
        labels = {label for cell in cells if isinstance(if_structured(cell), str) for label in split_labels(cell)}
        joins = _RARER_SEPARATORS if columns.multi_label else ""
        found = (mark for mark in joins if any(_is_joined(label, mark, labels) for label in labels - set(options)))
        return replace(columns, separators=SEPARATORS + "".join(found))

    def _cells(self, names: Sequence[str]) -> list[list[Any]]:
        return [[fields.get(name.strip().lower()) for name in names] for fields in self._rows]

    def _with_label_columns(self, given: Columns) -> Columns:
        """Without a column of labels, those that hold flags or probabilities are the labels."""
        by_column = defaultdict[str, list[Any]](list)
        for fields in self._rows:
            for name, cell in fields.items():
                by_column[name] += (
                    []
                    if cell in (None, "") or given.knows(name) or name in given.ignore or _NO_LABEL.search(name)
                    else [cell]
                )
        names = [name for name, cells in by_column.items() if sum(map(is_probability, cells)) > _MOSTLY * len(cells)]
        return (
            replace(given, label_columns=tuple(self._spellings.get(name, name) for name in names))
            if len(names) > 1
            else given
        )

    def _has_weights_as_text(self, columns: Columns) -> bool:
        """It takes a fraction to tell them from labels such as John 3:16; or most rows, if a row has one label."""
        cells = [cell for fields in self._rows for cell in columns.label_cells(fields)]
        several = [parts for parts in map(weighted_parts, cells) if len(parts) > 1]
        if not columns.multi_label and len(several) > len(cells) / 2:
            return True
        return any(is_probability(text) and read_weight(text, "") % 1 for parts in several for text in parts.values())

    def count(self, columns: Columns, options: Collection[str]) -> tuple[Columns, dict[str, float]]:
        """The columns with the text's usual key; and the rows of each label, a soft one counting by its share."""
        counts, text_keys = (
            dict.fromkeys(map(str.strip, columns.label_columns or columns.positions), 0.0),
            Counter[str](),
        )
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


def _has_several(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether these are flags of which a row may have several, or probabilities that do not sum to 1. Not votes."""
    weights = [[read_weight(cell, "") for cell in row] for row in rows if all(map(is_probability, row))]
    is_off = [total > 1.05 or 0 < total < 0.95 for total in map(sum, weights)]
    are_flags = {weight for row in weights for weight in row} <= {0, 1}
    return len(weights) > _MOSTLY * len(rows) and sum(is_off) > (0 if are_flags else (1 - _MOSTLY) * len(rows))


def _is_joined(label: str, mark: str, labels: Collection[str]) -> bool:
    parts = set(split_labels(label, mark))
    return len(parts) > 1 and all(part in labels for part in parts)


def as_classes(counts: dict[str, float], known: Sequence[str], is_open: bool) -> dict[str, float]:
    """One for all spellings of a label: a known one, or else the commonest. If `is_open`, there may be new ones."""
    names = {canonical(label): label for label in reversed(known)}
    classes, exact = defaultdict[str, float](float), set(known)
    for label in sorted(counts, key=lambda label: -counts[label]):
        is_a_letter = label.lower() in ("y", "n") and len(set(map(canonical, counts))) > _FEW_CLASSES
        classes[label if label in exact or is_a_letter else names.setdefault(canonical(label), label)] += counts[label]
    missing = [label for label in classes if label not in exact and may_be_missing(label)]
    others = [label for label in classes if label not in missing]
    for label in missing if is_open else ():
        verdict = _is_a_class(label, others)
        if verdict is None:
            raise StagelmError(
                f'The label "{printable(label, 60)}" may be a class, or may stand for a row that has no label.\n'
                f"If it is a class, add:\n  {as_flags({'options': sorted([*others, label])})}\nIf not, add:\n  "
                + as_flags({"options": sorted(others)})
            )
        others += [label] if verdict else []
    return {label: classes[label] for label in others}


def _is_a_class(label: str, others: Sequence[str]) -> bool | None:
    """Of a label that stands for none in some files, going by the others. None where that is open."""
    name, rest = canonical(label), set(map(canonical, others))
    are_numbers = all(re.fullmatch(r"-?\d+", other) for other in rest)
    if name == "-1":  # as in -1 and 1, or -2 to 2
        return None if rest == {"0", "1"} else are_numbers and ("0" not in rest or "-2" in rest)
    if name == "none":
        is_spelled_alike = any(
            other.islower() == label.islower() and other[0].isupper() == label[0].isupper() for other in others
        )
        return False if are_numbers else is_spelled_alike or None
    if name in ("missing", "undefined", "nil", "tbd"):
        return False if are_numbers else None
    if name == "-" and "+" in rest:
        return True
    are_codes = all(other.isupper() and len(other) < 6 for other in others)
    return None if label == "NA" and are_codes else False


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
        is_a_list = len(set(parts)) > 1 and (alone.issuperset(parts) or sets[frozenset(parts)] > 1)
        if is_a_list or any(_is_joined(label, mark, counts) for mark in _RARER_SEPARATORS):
            raise StagelmError(f'The label "{printable(label, 60)}" looks like several. {remedy} {_ADD_MULTI_LABEL}')
    rows = round(sum(counts.values()))
    are_numbers = all(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", label) for label in counts)
    are_ids = {label.removesuffix(".0") for label in counts} <= set(map(str, range(len(counts) + 1)))
    has_fractions = any(re.search(r"[.,]\d*[1-9]", label) for label in counts)
    if are_numbers and not are_ids and len(counts) > max(_FEW_CLASSES, 0 if has_fractions else rows / 3):
        raise StagelmError(
            f"The labels are {len(counts):,} different numbers in {counted(rows, 'row')}, such as "
            f"{printable(max(counts), 20)}: these are measurements, not classes. Group them into a few levels, or set "
            f"data.label_key to another column. {remedy}"
        )


def refuse_forgetting(lacking: Sequence[str], remedy: str) -> None:
    if lacking:
        raise StagelmError(
            f"The new training data has no row for {len(lacking):,} of the labels that the model knows, and it would "
            f"forget them: {_listed(lacking)}\n{remedy}"
        )


def describe_labels(counts: dict[str, float], columns: Columns, inherited: Sequence[str]) -> None:
    rarest = min(counts, key=counts.__getitem__)
    rows = counted(math.ceil(counts[rarest]), "row")
    log.info(f"{len(counts):,} labels; the rarest is {printable(rarest, 60)}, in {rows}")
    if columns.positions:
        log.info(
            f"A row has a flag for each of these labels, which data.options can name: {_listed(columns.positions)}"
        )
    if columns.label_columns:
        log.info(f"Each label has a column: {_listed(columns.label_columns)}")
    new = [label for label in counts if inherited and label not in set(inherited)]
    dropped = [label for label in inherited if label not in counts]
    if new:
        log.info(f"The base's labels gain {counted(len(new), 'new one')}: {_listed(new)}")
    if dropped:
        log.warning(
            f"data.options leaves out {len(dropped):,} of the base's labels, so the model will no longer predict "
            f"them: {_listed(dropped)}"
        )


def _listed(labels: Sequence[str]) -> str:
    return printable(", ".join(labels), 300)
