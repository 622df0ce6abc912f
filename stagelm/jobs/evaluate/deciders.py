"""A decision model's answer to each labelled question."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stagelm import progress
from stagelm.decisions.columns import Columns
from stagelm.decisions.inference import LoadedDecider, as_answers
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.reader import TableRow, read_rows
from stagelm.decisions.records import is_table_row, state_of
from stagelm.errors import BadRowError
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.generation.answers import Answer
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input
from stagelm.models.placement import Spread
from stagelm.models.source import ModelSource
from stagelm.reading.rows import Notice, Row, UnwantedRowError, batched

_BATCH_SIZE = 32


def answer(name: str, model: ModelSource, inputs: Sequence[Input], options: Options) -> list[Entry]:
    spread = Spread.of(options.device, options.device_map, options.max_memory)
    decider = LoadedDecider(model, options.device, spread, options.dtype)
    trained = decider.layout.columns
    keys = options.keys
    text, label = keys.text or keys.prompt or keys.prompt_template, keys.label or keys.answer or keys.answer_template
    columns = replace(
        trained, text=text or trained.text, label=label or trained.label, ignore=trained.ignore + keys.ignore
    )
    columns = replace(columns, label_columns=()) if label else columns
    return [_answer_file(name, decider, columns, file, options.batch_size or _BATCH_SIZE) for file in inputs]


def _answer_file(name: str, decider: LoadedDecider, columns: Columns, file: Input, batch_size: int) -> Entry:
    source, entry = replace(file.source, keys=columns), Entry(name, {}, is_a_decider=True)
    notices, places, read = [], Counter[int](), list[tuple[RowKey, Row, dict[str, Any], EncodedRecord]]()
    for found in read_rows(source, lambda found: found):
        line = found.row.line if isinstance(found, TableRow) else found.line
        key = line, places[line], ""
        places[line] += isinstance(found, TableRow) or found.action == "skipped"
        if isinstance(found, Notice):
            notices.append(found)
            continue
        try:
            read.append((key, found.row, found.fields, _encode(decider, columns, file, found.fields, key, entry)))
        except BadRowError as error:
            if key not in entry.errors:
                notices.append(found.row.refused(error))
    file.report(notices, len(read))
    for chunk in batched(progress.shown(read, "Deciding"), batch_size):
        probabilities = iter(decider.probabilities([record for *_, record in chunk], batch_size))
        for key, row, fields, record in chunk:
            state = state_of(fields, columns)
            for made in as_answers([record], [next(probabilities) for _ in record.asked]):
                placed = replace(made, prompt=state, file=file.name, line=key[0], metadata=row.value)
                entry.answers[*key[:2], made.question] = placed
    file.name_rows(entry.errors, f"counted as wrong, as in: {next(iter(entry.errors.values()), '')}")
    return entry


def _encode(
    decider: LoadedDecider, columns: Columns, file: Input, fields: dict[str, Any], key: RowKey, entry: Entry
) -> EncodedRecord:
    """A table's row whose label the model has never seen is one that it gets wrong, not one to leave out."""
    try:
        return decider.encode(fields, file.source.path.parent, columns, labelled=True)
    except BadRowError as error:
        if (
            not isinstance(error, UnwantedRowError)
            and is_table_row(fields)
            and decider.layout.table
            and not columns.multi_label
        ):
            text, labels, _ = columns.take(dict(fields), labelled=True)
            label = max(labels, key=labels.__getitem__)
            entry.errors[key] = str(error)
            entry.answers[key] = Answer(text, label, "", has_ended=False, file=file.name, line=key[0])
            [probabilities] = decider.probabilities([decider.encode(fields, file.source.path.parent, columns)], 1)
            entry.answers[key] = replace(entry.answers[key], confidence=max(probabilities))
        raise
