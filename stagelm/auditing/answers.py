"""Faults that an answer shows by itself. What most of a file's answers do is taken to be meant."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence

from stagelm.auditing.findings import Finding
from stagelm.auditing.rows import AuditedRow, folded
from stagelm.reading.messages import if_structured

_ENDS_A_SENTENCE = re.compile(r"""[.!?…。！？؟।][\s"'”’»)\]*_`]*$""")
_BROKEN_OFF = re.compile(
    r"(?:[\u3040-\u9fff][，、]?|[.!?]\s+\w+|\s[^\W\dA-Z_]+-?|,)$"
)  # a title or a list of names may well have no full stop
_A_LIST_ITEM = re.compile(r"\s*([-*•|#]|\d+[.)])")
_A_LOOP = re.compile(r"(\S.{1,200}?)\s*(?:\1\s*){4,}", re.DOTALL)
_LOOKED_AT = 1500  # characters, at the end of an answer


def faults(rows: Sequence[AuditedRow]) -> Iterator[Finding]:
    answers = [row.answer.strip() for row in rows if row.answer and row.answer.strip()]

    def is_usual(holds: Callable[[str], object], share: float) -> bool:
        return sum(map(bool, map(holds, answers))) >= share * len(answers)

    are_json = is_usual(_is_json, 0.8)
    are_sentences = is_usual(lambda text: _ENDS_A_SENTENCE.search(text[-20:]), 0.8)
    has_loops = len(answers) >= 20 and is_usual(_loop, 0.3)
    for row in rows:
        answer = (row.answer or "").strip()
        if row.answer is None:
            continue
        if not answer:
            yield Finding.of(row, "empty", 1, "Its answer is empty.", "remove")
        elif not has_loops and (loop := _loop(answer)) and loop not in row.text:
            yield Finding.of(row, "looping", 0.9, f'Its answer repeats "{loop[:60]}" over and over.', "remove")
        elif cause := _why_cut_off(answer, are_json, are_sentences):
            yield Finding.of(row, "cut_off", 0.9 if are_json else 0.6, f"Its answer {cause}.", "remove")
        elif row.rejected and (cause := _how_alike(answer, row.rejected)):
            yield Finding.of(row, "length_only", 0.7, f"Its two answers {cause}.", "remove")


def _is_json(text: str) -> bool:
    return isinstance(if_structured(text), dict | list)


def _loop(text: str) -> str | None:
    """What is said five times or more in a row, for a good part of the text."""
    end = text[-_LOOKED_AT:]
    if len(end) < 40 or len(zlib.compress(end[len(end) // 2 :].encode())) > 0.3 * len(end.encode()) / 2 + 30:
        return None
    loops = (m for m in _A_LOOP.finditer(end) if len(m[0]) >= max(len(end) / 3, 40) and any(map(str.isalpha, m[1])))
    return next((match[1].strip() for match in loops), None)


def _why_cut_off(answer: str, are_json: bool, are_sentences: bool) -> str | None:
    last = answer.rpartition("\n")[2]
    if are_json and answer[0] in "[{" and not _is_json(answer):
        return "is not whole JSON, as the others are"
    if len(re.findall(r"(?m)^\s*```", answer)) % 2 and not answer.endswith("```"):
        return "opens a block of code, and never closes it"
    if are_sentences and len(last.encode()) >= 20 and not _A_LIST_ITEM.match(last) and _BROKEN_OFF.search(last[-80:]):
        return "ends in the middle of a sentence"
    return None


def _how_alike(chosen: str, rejected: str) -> str | None:
    shorter, longer = sorted(map(folded, (chosen, rejected)), key=len)
    if chosen.split() == rejected.split():
        return "are the same"
    if longer != shorter and longer.startswith(shorter) and len(shorter) >= 20:
        return "are the same, but that one of them goes on for longer"
    return None
