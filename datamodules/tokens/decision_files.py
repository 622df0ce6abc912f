"""One file of decision records, tokenised and held in memory. Equal questions are held once."""

from dataclasses import replace
from pathlib import Path

from stagelm.datamodules.tokens.example_files import Candidate, HeldFile
from stagelm.decisions.columns import Columns
from stagelm.decisions.layout import BaseLayout
from stagelm.decisions.reader import TableRow, read_rows
from stagelm.decisions.records import is_table_row, parse_record, with_media_names
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed
from stagelm.reading.sources import Source
from stagelm.reading.twins import prompt_key


class DecisionFile(HeldFile):
    def __init__(
        self, source: Source, layout: BaseLayout, adapter: BackboneAdapter, max_length: int, cache: Path, labelled: bool
    ) -> None:
        assert isinstance(source.keys, Columns)
        trained = layout.columns
        label_columns = () if source.keys.label else source.keys.label_columns or trained.label_columns
        found = {name: getattr(trained, name) for name in ("usual_text", "positions", "separators")}
        columns = replace(source.keys, label_columns=label_columns, **found)

        def parse(read: TableRow) -> Candidate:
            row, fields = read.row, read.fields
            record = parse_record(fields, columns, layout.table, labelled)
            if labelled and not columns.is_lenient:
                layout.check_readable(record.state)
            placed = replace(record, media=tuple(item.under(source.path.parent) for item in record.media))
            encoded = layout.encode(placed, str(source.path), row.line, max_length)
            self.summary.note_unused(record.unused_keys + tuple(key for key in read.unused_keys if key not in fields))
            shape = "text and label" if is_table_row(fields) else "questions"
            questions = [question for _, question in encoded.asked]
            # Without the labels, so that a record and its relabelled copy are held out together.
            digest = derive_seed(record.state, repr(record.media), *(question.key for question in questions))
            size = len(encoded.state) + sum(question.length + 1 for question in questions)
            beside = layout.beside_state(encoded)
            key = prompt_key(with_media_names(record.state, record.media))
            return Candidate(
                row, shape, encoded, encoded.state, encoded.media, digest, key, len(questions), beside, size
            )

        super().__init__(
            source.path, read_rows(replace(source, keys=columns), parse, labelled), adapter, max_length, cache
        )
