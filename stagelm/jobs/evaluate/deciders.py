"""A decision model's answer to each labelled question."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stagelm import progress
from stagelm.decisions.columns import Columns
from stagelm.decisions.inference import BaseDecider, LoadedDecider, as_answers
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.onnx_decider import OnnxDecider
from stagelm.decisions.reader import TableRow, read_rows
from stagelm.decisions.records import state_of
from stagelm.decisions.scope import is_out_of_scope
from stagelm.errors import BadRowError, printable
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.generation.answers import Answer
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input
from stagelm.models.placement import Spread
from stagelm.models.source import ModelSource
from stagelm.reading.rows import Notice, batched

_BATCH_SIZE = 32


def answer(name: str, model: ModelSource, inputs: Sequence[Input], options: Options) -> list[Entry]:
    spread = Spread.of(options.device, options.device_map, options.max_memory)
    decider = OnnxDecider(model) if model.is_onnx else LoadedDecider(model, options.device, spread, options.dtype)
    trained = decider.layout.columns
    keys = options.keys
    text, label = keys.text or keys.prompt or keys.prompt_template, keys.label or keys.answer or keys.answer_template
    columns = replace(
        trained, text=text or trained.text, label=label or trained.label, ignore=trained.ignore + keys.ignore
    )
    columns = replace(columns, label_columns=()) if label else columns
    return [_answer_file(name, decider, columns, file, options.batch_size or _BATCH_SIZE) for file in inputs]


def _answer_file(name: str, decider: BaseDecider, columns: Columns, file: Input, batch_size: int) -> Entry:
    source, entry = replace(file.source, keys=columns), Entry(name, {}, is_a_decider=True)
    notices, places, read = [], Counter[int](), list[tuple[RowKey, TableRow, EncodedRecord]]()
    for found in read_rows(source, lambda found: found):
        line = found.row.line if isinstance(found, TableRow) else found.line
        key = line, places[line], ""
        places[line] += isinstance(found, TableRow) or found.action == "skipped"
        if isinstance(found, Notice):
            notices.append(found)
            continue
        try:
            read.append((key, found, decider.encode(found.fields, source.path.parent, columns, labelled=True)))
        except BadRowError as error:
            notices.append(found.row.refused(error))
    file.report(notices, len(read))
    for chunk in batched(progress.shown(read, "Deciding"), batch_size):
        readings = decider.read_and_flag([record for *_, record in chunk], batch_size)
        for (key, found, _), (reading, is_flagged) in zip(chunk, readings, strict=True):
            state = state_of(found.fields, columns)
            for made in as_answers(reading, is_flagged):
                answer = replace(made, prompt=state, file=file.name, line=key[0], metadata=found.row.value)
                if answer.expected is None:
                    answer = _of_an_unknown_label(answer, found, columns, entry, key)
                entry.answers[*key[:2], made.question] = answer
    file.name_rows(entry.errors, f"counted as wrong, as in: {next(iter(entry.errors.values()), '')}")
    return entry


def _of_an_unknown_label(answer: Answer, found: TableRow, columns: Columns, entry: Entry, key: RowKey) -> Answer:
    """The model gets it wrong; it is not left out. Unless the label says that no class is right."""
    _, labels, _ = columns.take(dict(found.fields), labelled=True)
    label = max(labels, key=labels.__getitem__)
    if is_out_of_scope(label):
        return answer
    entry.errors[key] = f'its label "{printable(label, 60)}" is not among the options'
    return replace(answer, expected=label, generated="", has_ended=False)
