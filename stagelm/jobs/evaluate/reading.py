"""The rows that language models are evaluated on. All of them get the same prompts."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from stagelm.datamodules.stages import DataSetting
from stagelm.decisions.columns import LABEL_KEYS, Columns
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.comparison import RowKey
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.stored_data import training_keys
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.keys import Keys, PreferenceKeys
from stagelm.reading.rows import Notice, Passage
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source, as_entries, find_sources
from stagelm.runs.run import Run

log = logging.getLogger(__name__)

_ROWS_TRIED = 5
_NAMED_ROWS = 10
_MOST_BAD = 0.1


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
        self.report(notices, len(self.rows))

    def report(self, notices: Sequence[Notice], rows: int) -> None:
        lines = "".join(printable(f"  {self.name}:{n.line}: {n.cause}") + "\n" for n in notices[:_NAMED_ROWS])
        if not rows:
            raise StagelmError(f"{self.name} has no row with an answer to evaluate on.\n{lines}".rstrip())
        for action, count in Counter(notice.action for notice in notices).items():
            log.warning(printable(f"{self.name}: {action}: {counted(count, 'row')}"))
        if notices:
            log.warning(lines.rstrip())
        bad = sum(notice.action == "skipped" for notice in notices)
        if bad > max(_MOST_BAD * (rows + bad), _NAMED_ROWS):  # a score on the rest would pass for one on the file
            raise StagelmError(f"{bad:,} of {rows + bad:,} rows in {self.name} are bad. Fix them, or take them out.")

    def name_rows(self, keys: Iterable[RowKey], what: str) -> None:
        lines = sorted(line for line, _ in {key[:2] for key in keys})
        if lines:
            listed = ", ".join(map(str, lines[: 2 * _NAMED_ROWS])) + (", ..." if len(lines) > 2 * _NAMED_ROWS else "")
            noun = "lines" if len(lines) > 1 else "line"
            log.warning(printable(f"{self.name}: {counted(len(lines), 'row')} {what}: {noun} {listed}"))


def read_inputs(
    given: DataSetting, options: Options, models: Sequence[ModelSource], has_served: bool = False
) -> list[Input]:
    """A decision model reads the rows by itself, later."""
    inputs, has_prompts = {}, has_served or any("decider" not in model.record for model in models)
    keys = Keys() if has_prompts else Columns()
    for entry in as_entries(given, "input"):
        for source in find_sources(entry, "--input", keys, options.encoding):
            name = entry if isinstance(entry, str) and Path(entry) == source.path else str(source.path)
            inputs[source.path] = Input(name, source)
    if not inputs:
        raise StagelmError("There is nothing to evaluate on. Give input a file or some rows.")
    for file in inputs.values() if has_prompts else ():
        file.read(replace(file.source, keys=_keys_for(file, options, models)).as_preferences(options.preferences))
    return list(inputs.values())


def _keys_for(file: Input, options: Options, models: Sequence[ModelSource]) -> Keys:
    """Those that were given; or else the first that suit the file: a run's, a table's, or the usual ones."""
    given = options.keys
    if given.text and any("decider" in model.record for model in models):
        return Keys(given.text, given.label or "label", ignore=given.ignore)
    if replace(given, ignore=(), label=None) != Keys():
        return given
    for keys in chain(map(_trained_keys, models), _table_keys(file, given, models)):
        keys = replace(keys, ignore=keys.ignore + given.ignore)
        with suppress(StagelmError):
            source = replace(file.source, keys=keys).as_preferences(options.preferences)
            entries = source.preferences() if isinstance(source.keys, PreferenceKeys) else source.samples()
            if keys != given and any(not isinstance(entry, Notice) for entry in islice(entries, _ROWS_TRIED)):
                chosen = ", ".join(f"{name} {value}" for name, value in vars(keys).items() if value)
                log.info(printable(f"{file.name} is read by these keys: {chosen}"))
                return keys
    return given


def _trained_keys(model: ModelSource) -> Keys:
    with suppress(StagelmError):
        run = Run.around(model.folder)
        if run and run.record() and "decider" not in model.record:
            return training_keys(run)
    return Keys.named(prompt_template=model.record.get("prompt_template"), ignore_keys=model.record.get("ignore_keys"))


def _table_keys(file: Input, given: Keys, models: Sequence[ModelSource]) -> Iterator[Keys]:
    for columns in (Columns(**model.record["decider"]["columns"]) for model in models if "decider" in model.record):
        for label in filter(None, (given.label, columns.label, *LABEL_KEYS)):
            yield Keys(columns.text or columns.usual_text or "text", label)


def shown(conversation: Conversation) -> str:
    """Its prompt, without any template."""
    messages = conversation.without_answer().messages
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
