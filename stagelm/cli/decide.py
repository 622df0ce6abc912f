"""`stagelm decide`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stagelm import progress
from stagelm.cli.generate import with_added
from stagelm.decisions import Predictor
from stagelm.decisions.columns import Columns
from stagelm.decisions.inference import LoadedDecider
from stagelm.decisions.layout import EncodedRecord
from stagelm.decisions.reader import fields_of
from stagelm.errors import BadRowError, StagelmError, at_least, counted, printable
from stagelm.jobs import overlap
from stagelm.jobs.boundary import job, use_threads
from stagelm.reading.finding import find_files
from stagelm.reading.json_values import as_written
from stagelm.reading.keys import as_key
from stagelm.reading.rows import Notice, Row, batched
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)


@job()
def run(
    input: str | None = None,
    text: str | None = None,
    min_confidence: float | None = None,
    max_error: float | None = None,
    calibration: list[str] | None = None,
    batch_size: int = 32,
    text_key: str | None = None,
    encoding: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> None:
    """One line of output for each row, bad ones too, so that the two files stay side by side."""
    at_least(1, batch_size=batch_size)
    use_threads(threads)
    paths = [] if input is None else find_files(input, "--input")
    predictor = Predictor(**options)
    decider = predictor.decider
    if calibration:
        trained = overlap.trained_prompts(decider.source.folder)
        if not trained.is_complete:
            log.warning("The model's training data is not here. Be sure that --calibration has none of its rows")
        predictor.calibrate(calibration, encoding, trained.keys)
    kept = None if max_error is None else predictor.promise(max_error)
    if kept:
        log.info(kept)
    if text is not None:
        [answers] = decider.answer([decider.encode(text, Path())], 1, min_confidence, kept)
        print(as_written({"text": text, "answers": answers}))
        return
    columns = decider.layout.columns
    columns = replace(columns, text=as_key(text_key) or columns.text)
    entries = (entry for path in paths for entry in _read(Source(path, columns, encoding), columns, decider))
    rows = failed = 0
    for chunk in batched(progress.shown(entries, "Deciding"), batch_size):
        usable = [outcome for _, outcome in chunk if not isinstance(outcome, Notice)]
        found = iter(decider.answer(usable, batch_size, min_confidence, kept))
        for value, outcome in chunk:
            if isinstance(outcome, Notice):
                print(as_written(with_added(value, {"answers": None, "line": outcome.line, "error": outcome.cause})))
            else:
                print(as_written(with_added(value, {"answers": next(found)})), flush=True)
        rows, failed = rows + len(chunk), failed + len(chunk) - len(usable)
    if failed or not rows:
        raise StagelmError(f"{counted(failed, 'row')} of {rows:,} could not be answered." if rows else "No records.")


def _read(
    source: Source, columns: Columns, decider: LoadedDecider
) -> Iterator[tuple[dict[str, object], EncodedRecord | Notice]]:
    for row in source.rows_or_lines(columns.whole_text_key):
        outcome: EncodedRecord | Notice
        try:
            outcome = (
                row
                if isinstance(row, Notice)
                else decider.encode(fields_of(row, source.kind == "parquet"), source.path.parent, columns)
            )
        except BadRowError as error:
            assert isinstance(row, Row)
            outcome = row.notice("skipped", str(error))
        if isinstance(outcome, Notice):
            log.warning(printable(f"{source.path}:{outcome.line}: {outcome.cause}"))
        if not isinstance(outcome, Notice) or outcome.action == "skipped":
            yield row.value if isinstance(row, Row) and isinstance(row.value, dict) else {}, outcome
