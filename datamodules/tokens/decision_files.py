"""One file of decision records, tokenised and held in memory. Equal questions are held once."""

from dataclasses import replace
from pathlib import Path

from stagelm.datamodules.tokens.example_files import Candidate, HeldFile
from stagelm.decisions.columns import Columns
from stagelm.decisions.layout import BaseLayout, EncodedRecord
from stagelm.decisions.reader import TableRow, read_rows
from stagelm.decisions.records import (
    UnknownLabelError,
    is_table_row,
    parse_record,
    with_media_names,
    with_unknown_label,
)
from stagelm.decisions.scope import is_out_of_scope
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed
from stagelm.reading.rows import UnwantedRowError
from stagelm.reading.sources import Source
from stagelm.reading.twins import prompt_key


class DecisionFile(HeldFile):
    """A table's row whose label is out of scope is set aside. If the file `validates`, so is any unknown label's."""

    def __init__(
        self,
        source: Source,
        layout: BaseLayout,
        adapter: BackboneAdapter,
        max_length: int,
        cache: Path,
        labelled: bool,
        validates: bool,
    ) -> None:
        self.unknown: list[EncodedRecord] = []
        assert isinstance(source.keys, Columns)
        trained = layout.columns
        label_columns = () if source.keys.label else source.keys.label_columns or trained.label_columns
        found = {name: getattr(trained, name) for name in ("usual_text", "positions", "separators")}
        columns = replace(source.keys, label_columns=label_columns, **found)

        def parse(read: TableRow) -> Candidate:
            row, fields = read.row, read.fields
            try:
                record = parse_record(fields, columns, layout.table, labelled)
            except UnknownLabelError as error:
                if columns.multi_label or not (validates or is_out_of_scope(error.label)):
                    raise
                record = with_unknown_label(fields, columns, layout.table)
                encoded = layout.encode(record, str(source.path), row.line, max_length)
                if not record.media and len(encoded.state) + layout.beside_state(encoded) <= max_length:
                    self.unknown.append(encoded)
                raise UnwantedRowError(f"it counts as out of scope, since {error}") from error
            if labelled and not columns.is_lenient:
                layout.check_readable(record.state)
            placed = replace(record, media=tuple(item.under(source.path.parent) for item in record.media))
            encoded = layout.encode(placed, str(source.path), row.line, max_length)
            self.summary.note_unused(record.unused_keys + tuple(key for key in read.unused_keys if key not in fields))
            if (columns.label or "label") == "label":
                self.summary.note_labeller(row)
            shape = "text and label" if is_table_row(fields) else "questions"
            questions = [question for _, question in encoded.asked]
            # Without the labels, so that a record and its relabelled copy are held out together.
            digest = derive_seed(record.state, repr(record.media), *(question.key for question in questions))
            beside = layout.beside_state(encoded)
            key = prompt_key(with_media_names(record.state, record.media))
            return Candidate(
                row, shape, encoded, encoded.state, encoded.media, digest, key, len(questions), beside, encoded.size
            )

        super().__init__(
            source.path, read_rows(replace(source, keys=columns), parse, labelled), adapter, max_length, cache
        )
