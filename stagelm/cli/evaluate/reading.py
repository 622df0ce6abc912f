"""The rows that language models are evaluated on. All of them get the same prompts."""

import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from stagelm.cli.run_folder import RunFolder
from stagelm.decisions.records import Columns
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.comparison import RowKey
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.json_values import lowered
from stagelm.reading.keys import Keys
from stagelm.reading.preferences import PreferenceKeys
from stagelm.reading.rows import Passage, Remark
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)

_ROWS_TRIED = 5
_NAMED_ROWS = 10


@dataclass(frozen=True)
class TestRow:
    key: RowKey
    parsed: Parsed
    rejected: Parsed | None = None

    @property
    def conversation(self) -> Conversation | None:
        """None for plain text, which has a loss and nothing to answer."""
        return None if isinstance(self.parsed.content, Passage) else self.parsed.content

    @property
    def expected(self) -> str | None:
        messages = self.conversation.messages if self.conversation else []
        return messages[-1]["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None


@dataclass
class Input:
    name: str  # as it was given
    path: Path
    encoding: str | None
    rows: list[TestRow] = field(default_factory=list)
    has_sides: bool = False

    def read(self, source: Source) -> None:
        remarks, places, self.has_sides = [], Counter[int](), isinstance(source.keys, PreferenceKeys)
        for entry in source.preferences() if self.has_sides else source.samples():
            if isinstance(entry, Remark):
                remarks.append(entry)
                places[entry.line] += entry.action == "skipped"
            else:
                first, *others = entry if isinstance(entry, list) else [entry]
                self.rows.append(TestRow((first.row.line, places[first.row.line], ""), first, *others))
                places[first.row.line] += 1
        self.report(remarks, has_rows=bool(self.rows))

    def report(self, remarks: Sequence[Remark], has_rows: bool) -> None:
        lines = "".join(printable(f"  {self.name}:{own.line}: {own.cause}") + "\n" for own in remarks[:_NAMED_ROWS])
        if not has_rows:
            raise StagelmError(f"{self.name} has no row with an answer to evaluate on.\n{lines}".rstrip())
        for action, count in Counter(remark.action for remark in remarks).items():
            log.warning(printable(f"{self.name}: {action}: {counted(count, 'row')}"))
        if remarks:
            log.warning(lines.rstrip())

    def name_rows(self, keys: Iterable[RowKey], what: str) -> None:
        lines = sorted(line for line, _ in {key[:2] for key in keys})
        if lines:
            listed = ", ".join(map(str, lines[: 2 * _NAMED_ROWS])) + ", ..." * (len(lines) > 2 * _NAMED_ROWS)
            log.warning(
                printable(f"{self.name}: {counted(len(lines), 'row')} {what}: line{'s' * (len(lines) > 1)} {listed}")
            )


def keys_for(own: Input, arguments: Namespace, sources: Sequence[ModelSource]) -> Keys:
    """Those of the flags; or else the first that suit the file: a run's, the usual ones, or a table's."""
    if Keys.of(arguments) != Keys():
        is_for_a_decider = arguments.text_key and any("decider" in source.record for source in sources)
        return Keys(arguments.text_key, arguments.label_key or "label") if is_for_a_decider else Keys.of(arguments)
    for keys in _candidates(own, arguments, sources):
        with suppress(StagelmError):
            entries = Source(own.path, keys, own.encoding).samples()
            if any(isinstance(entry, Parsed) for entry in islice(entries, _ROWS_TRIED)):
                chosen = ", ".join(f"{name} {value}" for name, value in vars(keys).items() if value)
                if chosen:
                    log.info(printable(f"{own.name} is read by these keys: {chosen}"))
                return keys
    return Keys()


def trained_keys(source: ModelSource) -> Keys:
    with suppress(StagelmError):
        if source.run and "decider" not in source.record:
            return RunFolder(source.run).keys()
    return Keys(prompt_template=source.record.get("prompt_template"))


def _candidates(own: Input, arguments: Namespace, sources: Sequence[ModelSource]) -> Iterator[Keys]:
    yield from (keys for keys in map(trained_keys, sources) if keys != Keys())
    tables = [Columns(**source.record["decider"]["columns"]) for source in sources if "decider" in source.record]
    for columns in tables:
        with suppress(StagelmError):
            for row in islice(Source(own.path, columns, own.encoding).rows_or_lines("text"), _ROWS_TRIED):
                fields = {} if isinstance(row, Remark) else lowered(row.value, "the row")
                names = set(fields)
                text_key = Columns(columns.text, arguments.label_key or columns.label).take(fields, labelled=True)[2]
                yield Keys(text_key, (names - {*fields, text_key}).pop())


def shown(conversation: Conversation) -> str:
    """Its prompt, without any template."""
    messages = conversation.without_answer().messages
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
