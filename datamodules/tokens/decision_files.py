"""One file of decision records, tokenised and held in memory. Equal questions are held once."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stagelm.datamodules.tokens.example_files import HeldFile
from stagelm.datamodules.tokens.media_check import expanded_lengths
from stagelm.decisions.layout import BaseLayout, EncodedRecord
from stagelm.decisions.records import Columns, is_table_row, parse_record
from stagelm.errors import BadRowError, StagelmError
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed
from stagelm.reading.json_values import lowered
from stagelm.reading.messages import decoded
from stagelm.reading.rows import Notice, Row
from stagelm.reading.sources import Source


def read_rows(source: Source) -> Iterator[Row | Notice]:
    if source.kind == "text":
        raise StagelmError(f"{source.path} is plain text, which has no labels. Use JSONL or CSV.")
    yield from source.rows_or_lines("text")


def fields_of(row: Row, source: Source) -> dict[str, Any]:
    """In a table's cells, questions and media are JSON text."""
    fields = lowered(row.value, "the row")
    questions = fields.get("questions")
    if isinstance(questions, dict) and source.kind == "parquet":
        asked = [entry for entry in questions.values() if isinstance(entry, dict) and entry.get("type") == "choice"]
        if any(isinstance(entry.get("criteria"), dict) and None in entry["criteria"].values() for entry in asked):
            raise BadRowError(
                'a null among its criteria may be an option of another row; store "questions" as JSON text'
            )
    is_listed = isinstance(fields.get("media"), str) and fields["media"].lstrip().startswith(("[", "{"))
    return fields | {key: decoded(fields[key], key) for key in ("questions", "media")[: 1 + is_listed] if key in fields}


class DecisionFile(HeldFile):
    def __init__(
        self, source: Source, layout: BaseLayout, adapter: BackboneAdapter, max_length: int, cache: Path, labelled: bool
    ) -> None:
        super().__init__(source.path)
        self._max_length = max_length
        read = list(self._read(source, layout, labelled))
        with_media = [(record.state, record.media) for _, _, _, record in read if record.media]
        measured = iter(expanded_lengths(adapter, with_media, cache, self.path.name))
        for row, shape, digest, record in read:
            state = next(measured) if record.media else len(record.state)
            if self.admits(row, state if isinstance(state, str) else state + layout.beside_state(record), max_length):
                tokens = len(record.state) + sum(question.length + 1 for _, question in record.asked)
                self.hold(record, row.line, shape, digest, tokens, len(record.asked))
        self.close()

    def _read(
        self, source: Source, layout: BaseLayout, labelled: bool
    ) -> Iterator[tuple[Row, str, int, EncodedRecord]]:
        assert isinstance(source.keys, Columns)
        label_columns = () if source.keys.label else source.keys.label_columns or layout.columns.label_columns
        columns = replace(source.keys, label_columns=label_columns)
        for row in read_rows(source) if labelled else source.rows_or_lines(source.keys.text or "text"):
            if isinstance(row, Notice):
                self._notices.append(row)
                continue
            try:
                fields = fields_of(row, source)
                record = parse_record(fields, columns, layout.table, labelled)
                placed = replace(record, media=tuple(item.under(self.path.parent) for item in record.media))
                encoded = layout.encode(placed, str(self.path), row.line, self._max_length)
            except BadRowError as error:
                self._notices.append(row.notice("skipped", str(error)))
                continue
            self.summary.note_unused(record.unused_keys)
            # Without the labels, so that a record and its relabelled copy are held out together.
            digest = derive_seed(record.state, repr(record.media), *(question.key for _, question in encoded.asked))
            yield replace(row, value=None), "text and label" if is_table_row(fields) else "questions", digest, encoded
