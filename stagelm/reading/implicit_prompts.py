"""Two whole texts that begin alike: where their prompt ends, and their answers begin."""

import re
from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix

from stagelm.errors import BadRowError
from stagelm.reading.dialogues import last_answer_start

_END_OF_A_MARKER = re.compile(r"[:：\]>】]")
_NAMES_AN_ANSWER = re.compile(
    r"(?i:answer|response|assistant|output|reply|summary|dr|\sbot|\sai|答|答案|답변?)\W*$|\sA[:：]$"
)
_LONGEST_MARKER = 12  # characters
_NEARLY_ALL = 0.9
_UP_TO_A_WORDS_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_UP_TO_A_QUESTIONS_END = re.compile(r".*(\?(?=\s)|？|\S(?=\n))", re.DOTALL)
_UP_TO_A_SENTENCES_END = re.compile(r".*\w{3}[.!](?=\s+[^\sa-z])", re.DOTALL)
_UP_TO_AN_UNSPACED_END = re.compile(r".*[。！、，]|[^\x00-\u0dff]+", re.DOTALL)


def shared_marker(pairs: Sequence[tuple[str, str]]) -> str | None:
    """What the rows have between a prompt and an answer, such as "Answer:". Of several, the first that names an
    answer, or else the last."""
    starts = [commonprefix(pair) for pair in pairs if pair[0] != pair[1]]
    opening = len(commonprefix(starts)) if len(set(starts)) > 1 else _LONGEST_MARKER  # which holds no row's prompt
    counts = Counter(marker for start in starts for marker in _markers(start[opening:][-2000:]))
    shared = [marker for marker, count in counts.items() if count >= _NEARLY_ALL * len(starts)]
    ends = {marker: sum(start.rfind(marker) + len(marker) for start in starts) for marker in shared}
    named = [marker for marker in shared if _NAMES_AN_ANSWER.search(marker)]
    end = min(map(ends.__getitem__, named)) if named else max(ends.values(), default=0)
    return max(
        (marker for marker in named or shared if ends[marker] == end), key=lambda text: (len(text), text), default=None
    )


def _markers(text: str) -> set[str]:
    ends = (found.end() for found in _END_OF_A_MARKER.finditer(text))
    return {text[max(end - size, 0) : end] for end in ends for size in range(2, _LONGEST_MARKER)}


def split(chosen: str, rejected: str, marker: str | None, at_a_word: bool = False) -> tuple[str, list[str]]:
    """The prompt and the two answers. Without a marker the prompt ends with a question, line, sentence or word."""
    start = commonprefix([chosen, rejected])
    rendered = None if at_a_word else last_answer_start(start)
    if rendered:
        return start[:rendered], [chosen[rendered:], rejected[rendered:]]
    question = None if at_a_word else _UP_TO_A_QUESTIONS_END.match(start) or _UP_TO_A_SENTENCES_END.match(start)
    if marker and marker in start:
        end = start.rindex(marker) + len(marker)
    elif question:
        end = question.end()
    elif words := _UP_TO_A_WORDS_END.match(start) or (not at_a_word and _UP_TO_AN_UNSPACED_END.match(start)):
        return words[0], [chosen[words.end() :], rejected[words.end() :]]
    else:
        raise BadRowError("its two sides have no prompt in common; if a column holds it, set prompt_key")
    return start[:end], [text[end:].removeprefix(" ").lstrip("\n") for text in (chosen, rejected)]
