"""A decision model's answer to each labelled question."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stagelm import progress
from stagelm.cli.arguments import placing
from stagelm.cli.evaluate.reading import Input
from stagelm.datamodules.tokens.decision_files import fields_of, read_rows
from stagelm.decisions.inference import LoadedDecider, as_answers
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.records import Columns, is_table_row, state_of
from stagelm.errors import BadRowError
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.generation.answers import Answer
from stagelm.reading.rows import Remark, Row, batched
from stagelm.reading.sources import Source

_BATCH_SIZE = 32


def answer(name: str, base: str | None, inputs: Sequence[Input], arguments: Namespace) -> list[Entry]:
    decider = LoadedDecider(
        name, arguments.device, True, arguments.trust_remote_code, base, arguments.dtype, **placing(arguments)
    )
    trained = decider.layout.columns
    text, label = arguments.text_key or arguments.prompt_key, arguments.label_key or arguments.answer_key
    columns = replace(trained, text=text or trained.text, label=label or trained.label)
    columns = replace(columns, label_columns=()) if label else columns
    return [_answer_file(name, decider, columns, own, arguments.batch_size or _BATCH_SIZE) for own in inputs]


def _answer_file(name: str, decider: LoadedDecider, columns: Columns, own: Input, batch_size: int) -> Entry:
    source, entry = Source(own.path, columns, own.encoding), Entry(name, {}, is_a_decider=True)
    remarks, places, read = [], Counter[int](), list[tuple[RowKey, Row, dict[str, Any], EncodedRecord]]()
    for row in read_rows(source):
        key = row.line, places[row.line], ""
        places[row.line] += isinstance(row, Row) or row.action == "skipped"
        try:
            if isinstance(row, Remark):
                remarks.append(row)
            else:
                fields = fields_of(row, source)
                read.append((key, row, fields, _encode(decider, columns, own, fields, key, entry)))
        except BadRowError as error:
            if key not in entry.errors and isinstance(row, Row):
                remarks.append(row.remark("skipped", str(error)))
    own.report(remarks, has_rows=bool(read))
    for chunk in batched(progress.shown(read, "Deciding"), batch_size):
        probabilities = iter(decider.probabilities([record for *_, record in chunk], batch_size))
        for key, row, fields, record in chunk:
            state = state_of(fields, columns)
            for made in as_answers([record], [next(probabilities) for _ in record.asked]):
                placed = replace(made, prompt=state, file=own.name, line=key[0], metadata=row.value)
                entry.answers[*key[:2], made.question] = placed
    own.name_rows(entry.errors, f"counted as wrong, as in: {next(iter(entry.errors.values()), '')}")
    return entry


def _encode(
    decider: LoadedDecider, columns: Columns, own: Input, fields: dict[str, Any], key: RowKey, entry: Entry
) -> EncodedRecord:
    """A table's row whose label the model has never seen is one that it gets wrong, not one to leave out."""
    try:
        return decider.encode(fields, own.path.parent, columns, labelled=True)
    except BadRowError as error:
        if is_table_row(fields) and decider.layout.table and not columns.multi_label:
            text, labels, _ = columns.take(dict(fields), labelled=True)
            label = max(labels, key=labels.__getitem__)
            entry.errors[key] = str(error)
            entry.answers[key] = Answer(text, label, "", has_ended=False, file=own.name, line=key[0])
            [probabilities] = decider.probabilities([decider.encode(fields, own.path.parent, columns)], 1)
            entry.answers[key] = replace(entry.answers[key], confidence=max(probabilities))
        raise
