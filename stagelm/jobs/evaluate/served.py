"""A served model's answer to each row. It has no loss."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.comparison import Entry
from stagelm.evaluation.metrics import Metric
from stagelm.generation import Response
from stagelm.generation.answers import without_reasoning
from stagelm.generation.labelling import Labelling
from stagelm.generation.loop import DEFAULT_NEW_TOKENS
from stagelm.generation.served import ServedModel
from stagelm.jobs.evaluate import language_models
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input
from stagelm.models.source import ModelSource

log = logging.getLogger(__name__)


def open_all(
    names: Sequence[str], others: Sequence[ModelSource], options: Options
) -> dict[str, tuple[ServedModel, Labelling | None]]:
    """Each chooses among the labels of a classifier beside it, or gets the system prompt of a tuned run."""
    if not names:
        if options.base_url:
            raise StagelmError("--base_url is the server of a model named openai:NAME, but there is none.")
        return {}
    deciders = [other.record["decider"] for other in others if "decider" in other.record]
    if any(not decider["table"] or decider["columns"].get("multi_label") for decider in deciders):
        raise StagelmError("A served model can stand beside a classifier only if that gives each text one label.")
    labelling = Labelling(deciders[0]["table"]["keys"]) if deciders else None
    learned = next(filter(None, (other.record.get("system") for other in others)), None)
    schema, system = options.json_schema, learned if options.system is None else options.system
    if labelling:
        schema, system = labelling.schema, labelling.system(options.system)
    settings = options.base_url, schema, system, options.timeout, options.reuse
    return {name: (ServedModel(name, *settings), labelling) for name in names}


def answer(
    name: str,
    model: ServedModel,
    labelling: Labelling | None,
    inputs: Sequence[Input],
    metrics: Sequence[Sequence[Metric]],
    options: Options,
) -> list[Entry]:
    for file, wanted in zip(inputs, metrics, strict=True):
        if file.has_sides or all(metric.name == "loss" for metric in wanted):
            raise StagelmError(printable(f"{name} gives no loss, so it cannot be scored on {file.name} in this way."))
    log.info(printable(f"Evaluating {name}"))
    try:
        return [_answer_file(name, model, labelling, file, options) for file in inputs]
    finally:
        log.info(printable(f"{name} {model.usage}"))


def _answer_file(name: str, model: ServedModel, labelling: Labelling | None, file: Input, options: Options) -> Entry:
    rows = [row for row in file.rows if row.expected is not None]
    answers = {row.key: language_models.unanswered(row, file, without_reasoning(row.expected or "")) for row in rows}
    longest = language_models.token_limit(rows, options, lambda text: len(text.encode()) // 2)
    entry, limit = Entry(name, answers), options.max_new_tokens or max(longest, DEFAULT_NEW_TOKENS)
    failed = language_models.generate(model, rows, file, entry, replace(options, max_new_tokens=limit))
    if failed:  # a score with those as wrong would be the server's, and not the model's
        raise StagelmError(
            printable(f"{name} gave no answer to {counted(len(failed), 'row')}, since {entry.errors[failed[0]]}. ")
            + "The others are kept, so the same command asks for those alone."
        )
    for key, made in answers.items() if labelling else ():
        if labelling and made.has_ended:
            answers[key] = replace(made, generated=labelling.unwrapped(Response(made.generated, "stop", False)).text)
    return entry
