"""The rows that language models are evaluated on. All of them get the same prompts."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from stagelm.datamodules.stages import DataSetting
from stagelm.decisions.records import Columns
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.comparison import RowKey
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.stored_data import training_keys
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.json_values import lowered
from stagelm.reading.keys import Keys
from stagelm.reading.preferences import PreferenceKeys
from stagelm.reading.rows import Notice, Passage
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source, as_entries, find_sources
from stagelm.runs.run import Run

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
    source: Source
    rows: list[TestRow] = field(default_factory=list)
    has_sides: bool = False

    def read(self, source: Source) -> None:
        notices, places, self.has_sides = [], Counter[int](), isinstance(source.keys, PreferenceKeys)
        for entry in source.preferences() if self.has_sides else source.samples():
            if isinstance(entry, Notice):
                notices.append(entry)
                places[entry.line] += entry.action == "skipped"
            else:
                first, *others = entry if isinstance(entry, list) else [entry]
                self.rows.append(TestRow((first.row.line, places[first.row.line], ""), first, *others))
                places[first.row.line] += 1
        self.report(notices, has_rows=bool(self.rows))

    def report(self, notices: Sequence[Notice], has_rows: bool) -> None:
        lines = "".join(printable(f"  {self.name}:{n.line}: {n.cause}") + "\n" for n in notices[:_NAMED_ROWS])
        if not has_rows:
            raise StagelmError(f"{self.name} has no row with an answer to evaluate on.\n{lines}".rstrip())
        for action, count in Counter(notice.action for notice in notices).items():
            log.warning(printable(f"{self.name}: {action}: {counted(count, 'row')}"))
        if notices:
            log.warning(lines.rstrip())

    def name_rows(self, keys: Iterable[RowKey], what: str) -> None:
        lines = sorted(line for line, _ in {key[:2] for key in keys})
        if lines:
            listed = ", ".join(map(str, lines[: 2 * _NAMED_ROWS])) + (", ..." if len(lines) > 2 * _NAMED_ROWS else "")
            noun = "lines" if len(lines) > 1 else "line"
            log.warning(printable(f"{self.name}: {counted(len(lines), 'row')} {what}: {noun} {listed}"))


def read_inputs(given: DataSetting, options: Options, models: Sequence[ModelSource]) -> list[Input]:
    """A decision model reads the rows by itself, later."""
    inputs = {}
    for entry in as_entries(given, "input"):
        for source in find_sources(entry, "--input", Keys(), options.encoding):
            name = entry if isinstance(entry, str) and Path(entry) == source.path else str(source.path)
            inputs[source.path] = Input(name, source)
    if not inputs:
        raise StagelmError("There is nothing to evaluate on. Give input a file or some rows.")
    for file in inputs.values() if any("decider" not in model.record for model in models) else ():
        source = replace(file.source, keys=_keys_for(file, options, models))
        file.read(source.as_preferences(options.preferences, options.chosen_key, options.rejected_key))
    return list(inputs.values())


def _keys_for(file: Input, options: Options, models: Sequence[ModelSource]) -> Keys:
    """Those that were given; or else the first that suit the file: a run's, a table's, or the usual ones."""
    if options.keys != Keys():
        is_for_a_decider = options.keys.text and any("decider" in model.record for model in models)
        return Keys(options.keys.text, options.label_key or "label") if is_for_a_decider else options.keys
    for keys in chain(map(_trained_keys, models), _table_keys(file, options, models)):
        with suppress(StagelmError):
            entries = replace(file.source, keys=keys).samples()
            if keys != Keys() and any(isinstance(entry, Parsed) for entry in islice(entries, _ROWS_TRIED)):
                chosen = ", ".join(f"{name} {value}" for name, value in vars(keys).items() if value)
                log.info(printable(f"{file.name} is read by these keys: {chosen}"))
                return keys
    return Keys()


def _trained_keys(model: ModelSource) -> Keys:
    with suppress(StagelmError):
        run = Run.around(model.folder)
        if run and run.record() and "decider" not in model.record:
            return training_keys(run)
    return Keys(prompt_template=model.record.get("prompt_template"))


def _table_keys(file: Input, options: Options, models: Sequence[ModelSource]) -> Iterator[Keys]:
    for columns in (Columns(**model.record["decider"]["columns"]) for model in models if "decider" in model.record):
        with suppress(StagelmError):
            for row in islice(replace(file.source, keys=columns).rows_or_lines("text"), _ROWS_TRIED):
                fields = {} if isinstance(row, Notice) else lowered(row.value, "the row")
                names = set(fields)
                text_key = Columns(columns.text, options.label_key or columns.label).take(fields, labelled=True)[2]
                yield Keys(text_key, (names - {*fields, text_key}).pop())


def shown(conversation: Conversation) -> str:
    """Its prompt, without any template."""
    messages = conversation.without_answer().messages
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
