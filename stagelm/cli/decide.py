"""`stagelm decide`."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from stagelm import progress
from stagelm.cli.arguments import placing
from stagelm.cli.generate import with_added
from stagelm.datamodules.tokens.decision_files import fields_of
from stagelm.decisions.inference import LoadedDecider
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.records import Columns
from stagelm.errors import BadRowError, StagelmError, at_least, counted, printable
from stagelm.reading.finding import find_files
from stagelm.reading.json_values import as_written
from stagelm.reading.rows import Remark, Row, batched
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    """One line of output for each row, bad ones too, so that the two files stay side by side."""
    at_least(1, threads=arguments.threads, batch_size=arguments.batch_size)
    paths = [] if arguments.input is None else find_files(arguments.input, "--input")
    disable_progress_bar()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    decider = LoadedDecider(
        arguments.run,
        arguments.device,
        arguments.prefix_cache,
        arguments.trust_remote_code,
        arguments.base,
        **placing(arguments),
    )
    if arguments.text is not None:
        [answers] = decider.answer([decider.encode(arguments.text, Path())], 1, arguments.min_confidence)
        print(as_written({"text": arguments.text, "answers": answers}))
        return
    columns = decider.layout.columns
    columns = replace(columns, text=arguments.text_key or columns.text)
    entries = (entry for path in paths for entry in _read(Source(path, columns, arguments.encoding), columns, decider))
    rows = failed = 0
    for chunk in batched(progress.shown(entries, "Deciding"), arguments.batch_size):
        usable = [outcome for _, outcome in chunk if not isinstance(outcome, Remark)]
        found = iter(decider.answer(usable, arguments.batch_size, arguments.min_confidence))
        for value, outcome in chunk:
            if isinstance(outcome, Remark):
                print(as_written(with_added(value, {"answers": None, "line": outcome.line, "error": outcome.cause})))
            else:
                print(as_written(with_added(value, {"answers": next(found)})), flush=True)
        rows, failed = rows + len(chunk), failed + len(chunk) - len(usable)
    if failed or not rows:
        raise StagelmError(f"{counted(failed, 'row')} of {rows:,} could not be answered." if rows else "No records.")


def _read(
    source: Source, columns: Columns, decider: LoadedDecider
) -> Iterator[tuple[dict[str, object], EncodedRecord | Remark]]:
    for row in source.rows_or_lines(columns.text or columns.usual_text or "text"):
        outcome: EncodedRecord | Remark
        try:
            outcome = (
                row if isinstance(row, Remark) else decider.encode(fields_of(row, source), source.path.parent, columns)
            )
        except BadRowError as error:
            assert isinstance(row, Row)
            outcome = row.remark("skipped", str(error))
        if isinstance(outcome, Remark):
            log.warning(printable(f"{source.path}:{outcome.line}: {outcome.cause}"))
        if not isinstance(outcome, Remark) or outcome.action == "skipped":
            yield row.value if isinstance(row, Row) and isinstance(row.value, dict) else {}, outcome
