"""Rows that `generate` has written: a prompt, a model's answer, how that ended, and which model it was."""

from stagelm.errors import printable
from stagelm.reading.json_values import Fields
from stagelm.reading.rows import Row, UnwantedRowError

LABELLED_BY = "labelled_by"
ADDED = ("response", "finish_reason", LABELLED_BY, "input_response")


def is_generated(fields: Fields, answer_key: str) -> bool:
    return "finish_reason" in fields and answer_key in fields


def with_own_response(fields: Fields) -> Fields:
    """`generate` moves a row's own `response` aside. It comes back, unless it too was a model's."""
    if not is_generated(fields, "input_response") or "input_finish_reason" in fields or not fields["input_response"]:
        return fields
    return {key: value for key, value in fields.items() if key not in ADDED} | {"response": fields["input_response"]}


def refuse_unfinished(fields: Fields) -> None:
    reason = str(fields["finish_reason"] or "stop").strip().lower()
    if reason in ("length", "refused", "content_filter", "empty", "invalid", "error"):
        raise UnwantedRowError(f'its "finish_reason" is {reason}, so the model gave no whole answer')


def labeller_of(row: Row) -> str | None:
    name = row.value.get(LABELLED_BY) if isinstance(row.value, dict) else None
    return printable(name, 200) if name and isinstance(name, str) else None
