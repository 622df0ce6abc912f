"""Conversations as plain dicts, for use outside training."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagelm.errors import BadRowError
from stagelm.reading import keys, messages, shapes
from stagelm.reading.json_values import Fields, as_text, lowered
from stagelm.reading.rows import Notice, Passage, Row
from stagelm.reading.sources import Source


def read_conversations(path: str | Path, *, flatten: bool = False, encoding: str | None = None) -> Iterator[Fields]:
    """Yield each row with its conversation under "messages", and its other fields as they are.

    A message keeps every field that it has, and gains "role" (system, user, assistant or tool) and "content". A
    malformed line or message is skipped, with a warning that gives the line. A null conversation is an empty one.

    Args:
        path: A file in any format that `SupervisedData` reads, but plain text.
        flatten: Give all rows the same fields and each field one type, as `datasets.Dataset.from_generator` needs.
            A field that always holds the same kind of scalar is kept. Any other becomes text: JSON for lists and
            dicts, and "" where it is missing. To find the fields, the file is read once before the first row.
        encoding: Needed only if the file is not UTF-8 and has no byte-order mark.
    """
    source = Source(Path(path), encoding=encoding)
    row_columns, message_columns = _Columns(), _Columns()
    if flatten:
        for fields, turns in (entry for entry in _read(source) if not isinstance(entry, Notice)):
            row_columns.observe(fields)
            for message in turns:
                message_columns.observe(message)
    for entry in _read(source):
        if isinstance(entry, Notice):
            warnings.warn(f"{path}:{entry.line}: {entry.action}: {entry.cause}", stacklevel=2)
        elif flatten:
            yield row_columns.conform(entry[0]) | {"messages": [message_columns.conform(m) for m in entry[1]]}
        else:
            yield entry[0] | {"messages": entry[1]}


def _read(source: Source) -> Iterator[tuple[Fields, list[Fields]] | Notice]:
    for row in source.rows():
        if isinstance(row, Notice):
            yield row
        elif isinstance(row, Passage):
            yield Notice(row.line, "skipped", "plain text is no conversation")
        else:
            try:
                yield from _split(row)
            except BadRowError as error:
                yield row.notice("skipped", str(error))


def _split(row: Row) -> Iterator[tuple[Fields, list[Fields]] | Notice]:
    value = {"messages": row.value} if isinstance(row.value, list) else row.value
    fields = lowered(value, "the row")
    others = {key: item for key, item in value.items() if key.strip().lower() not in keys.CHAT_KEYS}
    key = next((key for key in keys.CHAT_KEYS if fields.get(key)), None)
    if key is None:
        try:
            content = shapes.parse(row, keys.Keys(), answered=False).content
        except BadRowError:
            if len(others) == len(value):
                raise
            yield others, []
            return
        if isinstance(content, Passage):
            raise BadRowError("plain text is no conversation")
        yield others, [{name: item for name, item in m.items() if name != "weight"} for m in content.messages]
        return
    kept = []
    for number, item in enumerate(messages.as_items(fields[key], key), 1):
        try:
            kept.append(_completed(item))
        except BadRowError as error:
            yield row.notice("part left out", f"message {number}: {error}")
    yield others, kept


def _completed(message: Any) -> Fields:
    fields = lowered(message, "it")
    name, role = messages.role_of(fields)
    content = messages.content_of(fields)
    if name in messages.CALLING_ROLES and not fields.get("tool_calls"):
        return message | {"role": role, "content": "", "tool_calls": messages.parse_calls(content)}
    return message | {"role": role, "content": content}


class _Columns:
    """The fields of many dicts, and which of them always hold one kind of scalar."""

    def __init__(self) -> None:
        self._kinds: dict[str, type] = {}
        self._is_first = True

    def observe(self, fields: Fields) -> None:
        for key in self._kinds | fields:
            kind = _scalar_kind(fields.get(key))
            self._kinds[key] = kind if self._is_first or self._kinds.get(key) is kind else str
        self._is_first = False

    def conform(self, fields: Fields) -> Fields:
        return {
            key: _as_text(fields.get(key)) if kind is str else kind(fields[key]) for key, kind in self._kinds.items()
        }


def _scalar_kind(value: Any) -> type:
    if isinstance(value, int):
        return type(value) if abs(value) < 2**63 else str
    return float if isinstance(value, float) else str


def _as_text(value: Any) -> str:
    return messages.to_json(value) if isinstance(value, dict | list | bytes) else as_text(value, "")
