"""One file of decision records, tokenised and held in memory. Equal questions are held once."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stagelm.datamodules.tokens.example_files import Candidate, HeldFile
from stagelm.decisions.layout import BaseLayout
from stagelm.decisions.records import Columns, is_table_row, parse_record
from stagelm.errors import BadRowError, StagelmError
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed
from stagelm.reading.json_values import lowered
from stagelm.reading.messages import decoded
from stagelm.reading.rows import Notice, Row, parse_each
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
    if "questions" in fields:
        fields["questions"] = decoded(questions, "questions")
    if isinstance(fields.get("media"), str) and fields["media"].lstrip().startswith(("[", "{")):
        fields["media"] = decoded(fields["media"], "media")
    return fields


class DecisionFile(HeldFile):
    def __init__(
        self, source: Source, layout: BaseLayout, adapter: BackboneAdapter, max_length: int, cache: Path, labelled: bool
    ) -> None:
        assert isinstance(source.keys, Columns)
        label_columns = () if source.keys.label else source.keys.label_columns or layout.columns.label_columns
        columns = replace(source.keys, label_columns=label_columns)

        def parse(row: Row) -> Candidate:
            fields = fields_of(row, source)
            record = parse_record(fields, columns, layout.table, labelled)
            placed = replace(record, media=tuple(item.under(source.path.parent) for item in record.media))
            encoded = layout.encode(placed, str(source.path), row.line, max_length)
            self.summary.note_unused(record.unused_keys)
            shape = "text and label" if is_table_row(fields) else "questions"
            questions = [question for _, question in encoded.asked]
            # Without the labels, so that a record and its relabelled copy are held out together.
            digest = derive_seed(record.state, repr(record.media), *(question.key for question in questions))
            size = len(encoded.state) + sum(question.length + 1 for question in questions)
            beside = layout.beside_state(encoded)
            return Candidate(row, shape, encoded, encoded.state, encoded.media, digest, len(questions), beside, size)

        rows = read_rows(source) if labelled else source.rows_or_lines(source.keys.text or "text")
        super().__init__(source.path, parse_each(rows, parse), adapter, max_length, cache)
