"""Any file that `fit` reads, as rows to audit."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from stagelm.auditing.findings import Finding
from stagelm.auditing.rows import AuditedRow
from stagelm.datamodules.stages import DataSetting
from stagelm.datamodules.tokens.decision_tables import TableRows, as_classes
from stagelm.decisions.columns import LABEL_KEYS, Columns
from stagelm.decisions.labels import canonical
from stagelm.decisions.reader import TableRow, read_rows
from stagelm.decisions.records import TABLE_QUESTION, Question, UnknownLabelError, parse_record
from stagelm.decisions.scope import is_out_of_scope
from stagelm.errors import StagelmError, printable
from stagelm.reading.columns import Column, columns_of, fields_of
from stagelm.reading.conversation import Message
from stagelm.reading.guessing import A_LABEL
from stagelm.reading.json_values import as_text, as_written
from stagelm.reading.keys import ANSWER_KEYS, CHAT_KEYS, Keys, PreferenceKeys
from stagelm.reading.left_out import SAMPLE
from stagelm.reading.rows import Notice, Passage, Row
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source, as_entries, find_sources

_A_PARAGRAPH = re.compile(r"(?:.*\S.*\n?)+")
_SHORTEST_PARAGRAPH = 100  # characters; headings and the like may well repeat
_WELL_READ = 0.8  # of a file's first rows


@dataclass
class File:
    source: Source
    is_test: bool  # its rows need no label or answer
    rows: list[AuditedRow] = field(default_factory=list)
    left_out: list[Notice] = field(default_factory=list)

    def findings(self) -> Iterator[Finding]:
        for notice in self.left_out:
            is_empty = any(f'"{key}" is empty' in notice.cause for key in (*ANSWER_KEYS, "chosen", "rejected"))
            kind = "empty" if is_empty else "length_only" if "sides are equal" in notice.cause else "unusable"
            yield Finding(str(self.source.path), notice.line, kind, 1, f"It would be left out: {notice.cause}.")


class Reading:
    """The training files decide whether rows are texts with labels, and which labels there are."""

    def __init__(
        self,
        given: DataSetting,
        *,
        preferences: bool | None = None,
        encoding: str | None = None,
        multi_label: bool = False,
        label_columns: Sequence[str] = (),
        options: Sequence[Any] = (),
        **keys: Any,
    ) -> None:
        self._keys, self._encoding, self._preferences = Keys.named(**keys), encoding, preferences
        own = self._keys
        text = own.text or own.prompt or own.prompt_template
        self.columns: Columns | None = Columns(
            text, own.label, None, multi_label, tuple(label_columns), ignore=own.ignore
        )
        self._table: Question | None = None
        is_told = bool(own.label or multi_label or label_columns or options)
        is_ruled_out = preferences or own.answer or own.answer_template or own.chosen or own.rejected or own.candidates
        if is_ruled_out or not (is_told or self._seems_a_table(given)):
            self.columns = None
            return
        labels, table = [as_text(option, "options") for option in options], TableRows(self._sources(given, "FILE"))
        self.columns, counts = table.count(table.columns(self.columns, labels), labels)
        if not (self.columns.label_columns or self.columns.positions):
            counts = as_classes(counts, labels, is_open=not labels)
        self._table = Question.of_table("", dict.fromkeys(labels or self.columns.positions or sorted(counts)))

    def _sources(self, given: DataSetting, name: str) -> list[Source]:
        entries = as_entries(given, "test" if name == "--test" else "train")
        found = [
            source
            for entry in entries
            for source in find_sources(entry, name, self.columns or self._keys, self._encoding)
        ]
        return list({source.path: source for source in found}.values())

    def _seems_a_table(self, given: DataSetting) -> bool:
        """By its first rows. What is wrong with a file that has a column of labels is said in a table's terms."""
        for source in self._sources(given, "FILE")[:1]:
            if (
                source.kind in ("text", "tagged")
                or replace(source, keys=self._keys).as_preferences(None).keys != self._keys
            ):
                return False
            with suppress(StagelmError):
                found = columns_of(fields_of(row) for row in islice(source.rows(), SAMPLE) if isinstance(row, Row))
                names = {column.name for column in found} - set(self._keys.ignore)
                rest = [column for column in found if column.name in names and column.name not in ANSWER_KEYS]
                has_labels = sum(column.is_flag for column in rest) > 1 or any(map(_may_be_the_label, rest))
                if {"questions", "state"} <= names or (has_labels and names.isdisjoint((*ANSWER_KEYS, *CHAT_KEYS))):
                    return True
            with suppress(StagelmError):
                read = list(islice(read_rows(source, lambda read: read), SAMPLE))
                rows = [row for row in read if isinstance(row, TableRow)]
                classes = {canonical(label) for row in rows for label in row.labels}
                return len(rows) > _WELL_READ * len(read) and 1 < len(classes) <= len(rows) / 10
        return False

    def files(self, given: DataSetting, name: str) -> list[File]:
        files = [self._read(source, name == "--test") for source in self._sources(given, name)]
        if files and not any(file.rows for file in files):
            path, notices = files[0].source.path, files[0].left_out[:5]
            causes = "".join(f"\n  {path}:{notice.line}: {printable(notice.cause)}" for notice in notices)
            raise StagelmError(f"{path} has no row to audit{':' if causes else '.'}{causes}")
        return files

    def _read(self, source: Source, is_test: bool) -> File:
        source = source if self.columns else source.as_preferences(self._preferences)
        file = File(source, is_test)
        for entry in (self._of_a_table if self.columns else _of_conversations)(source, not is_test):
            if isinstance(entry, AuditedRow):
                file.rows.append(entry)
            elif entry.action in ("skipped", "filtered"):
                file.left_out.append(entry)
        sharing, places = Counter(row.stored.line for row in file.rows), Counter[int]()
        for i, row in enumerate(file.rows):
            places[row.stored.line] += 1
            file.rows[i] = replace(row, item=places[row.stored.line]) if sharing[row.stored.line] > 1 else row
        return file

    def _of_a_table(self, source: Source, labelled: bool) -> Iterator[AuditedRow | Notice]:
        columns = source.keys
        assert isinstance(columns, Columns)

        def audited(read: TableRow) -> AuditedRow:
            try:
                record = parse_record(read.fields, columns, self._table, labelled)
            except UnknownLabelError as error:
                if not is_out_of_scope(error.label):
                    raise
                return AuditedRow(source, read.row, read.text, labels={TABLE_QUESTION: error.label})
            questions = [] if record.is_from_table else [repr(one.question) for one in record.asked]
            asked = [one for one in record.asked if labelled and (one.label or questions or not columns.multi_label)]
            row = AuditedRow(source, read.row, record.state, "".join([*questions, *map(str, record.media)]))
            labels = {one.id: one.question.keys[one.label] for one in asked}
            return replace(row, labels=labels, is_soft=any(one.target for one in record.asked))

        return read_rows(source, audited, labelled)

    def copy_of(self, file: File, path: Path) -> File:
        [copy] = find_sources(str(path), "--output", self.columns or self._keys, file.source.encoding)
        return self._read(copy, file.is_test)


def _may_be_the_label(column: Column) -> bool:
    if column.name in LABEL_KEYS:
        return column.is_categorical or not column.is_prose
    return bool(A_LABEL.search(column.name)) and column.is_categorical


def _of_conversations(source: Source, answered: bool) -> Iterator[AuditedRow | Notice]:
    for entry in source.preferences() if isinstance(source.keys, PreferenceKeys) else source.samples(answered):
        if isinstance(entry, Notice):
            yield entry
            continue
        first, *others = entry if isinstance(entry, list) else [entry]
        if not isinstance(first.content, Passage):
            yield _of_a_conversation(source, first, others)
        elif first.row.value is not None:
            yield AuditedRow(source, first.row, first.content.text)
        else:
            yield from _paragraphs(source, first.content)


def _paragraphs(source: Source, passage: Passage) -> Iterator[AuditedRow]:
    line, at = passage.line, 0
    for paragraph in _A_PARAGRAPH.finditer(passage.text):
        line, at = line + passage.text.count("\n", at, paragraph.start()), paragraph.start()
        if len(paragraph[0]) >= _SHORTEST_PARAGRAPH or len(passage.text) < 2 * _SHORTEST_PARAGRAPH:
            yield AuditedRow(source, Row(line, None), paragraph[0].strip())


def _said(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], as_written(calls) if calls else ""]))


def _of_a_conversation(source: Source, first: Parsed, others: list[Parsed]) -> AuditedRow:
    """The last answer is the one that is checked, with all that was said since the user last spoke."""
    conversation: Any = first.content
    turns = conversation.without_answer().messages
    start = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    context = as_written([list(map(_said, turns[:start])), conversation.tools, list(map(str, conversation.media))])
    row = AuditedRow(source, first.row, "\n".join(map(_said, turns[start:])), context)
    sides: list[Any] = [side.content for side in (first, *others)]
    answers = [_said(side.messages[-1]) if len(side.messages) > len(turns) else None for side in sides]
    if first.is_rejected:
        return replace(row, rejected=answers[0])
    return replace(row, answer=answers[0], rejected=answers[1] if others else None)
