"""The number that a text ends on. Plain ones are compared exactly, and those in LaTeX by Math-Verify."""

import re
import threading
from decimal import Decimal
from fractions import Fraction

Number = Fraction | str  # the text is LaTeX

_SECONDS = 2  # for parsing an expression, and again for comparing two
_LONGEST = 1000  # characters of an expression
# A minus between two terms is an operator, and a comma counts only before exactly three digits.
_PLAIN = re.compile(
    r"(?:(?<![\w)])[-−])?\$?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b|/0*[1-9]\d*)?",
    re.ASCII,
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_MATH = re.compile(r"(?<!\\)\$\$?([^$]{1,1000})\$|\\[(\[](.{1,1000}?)\\[)\]]", re.DOTALL)
_LAYOUT = re.compile(r"\\(?:text\w{0,2}|math[a-z]{2}|mbox)\b|\\[$%,;! ]|\^\{?\\circ\}?")
_LATEX = re.compile(r"\\[a-zA-Z]|[\^√π]")
_UNIT = re.compile(r"\s(?:[a-zA-Z]{2,}|[amg])\b")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}")


def final(text: str) -> Number | None:
    """What the last box holds; or else the last number, with any LaTeX that it is a part of."""
    boxes = list(_BOX.finditer(text))
    if boxes:
        return _read(_up_to_closing_brace(text[boxes[-1].end() :][:_LONGEST]))
    numbers = list(_PLAIN.finditer(text))
    if not numbers:
        return None
    last = numbers[-1]
    for math in _MATH.finditer(text):
        inner = math[1] or math[2]
        if math.start() <= last.start() < math.end() and _is_latex(inner) and not _WORD.search(inner):
            return _read(inner.rpartition("=")[2])
    word = text[: last.end()].split()[-1] + re.split(r"\s", text[last.end() :], maxsplit=1)[0]
    word = word.rpartition("=")[2].strip("$.,*")
    return _read(word) if _is_latex(word) or "{,}" in word else _fraction(last[0])


def in_label(text: str) -> Number | None:
    """A label is often an expression alone, with nothing to mark it as LaTeX."""
    text = text.rpartition("####")[2].strip()
    is_bare = (_is_latex(text) or _PLAIN.search(text)) and not (_BOX.search(text) or _WORD.search(text))
    return _read(text.strip("$") if _is_latex(text) else text.rpartition("=")[2]) if is_bare else final(text)


def is_marked_or_bare(text: str) -> bool:
    """Whether a text is evidently meant to be judged by its number."""
    return bool("####" in text or _BOX.search(text) or _PLAIN.fullmatch(text.strip()))


def ends_on(expected: Number, text: str) -> bool:
    given = final(text)
    if isinstance(expected, str) and not _BOX.search(text):  # such as 3:45, which nothing marks as one expression
        spelled = re.escape("".join(expected.split()))
        if re.search(rf"(?<![\d.,:+*/^-]){spelled}[.!$*]*$", "".join(text[-_LONGEST:].split())):
            return True
    if given is None or expected == given or not (isinstance(expected, str) or isinstance(given, str)):
        return expected == given
    fractions = [number for number in (expected, given) if isinstance(number, Fraction)]
    if any((number.numerator * number.denominator).bit_length() > _LONGEST for number in fractions):
        return False
    from math_verify import parse, verify  # only now, since it takes a while

    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None  # its limit is a signal
    gold, answer = (parse(rf"\boxed{{{_latex(number)}}}", parsing_timeout=seconds) for number in (expected, given))
    return verify(gold, answer, timeout_seconds=seconds)


def _is_latex(text: str) -> bool:
    return bool(_LATEX.search(_LAYOUT.sub("", text)))


def _read(expression: str) -> Number:
    """One number, with at most a unit or a sign of currency, needs no parser."""
    bare = re.sub("[{}]", "", _LAYOUT.sub(lambda layout: " " * layout[0][1].isalpha(), expression))
    numbers = _PLAIN.findall(bare)
    is_plain = len(numbers) == 1 and not _PLAIN.sub("", _UNIT.sub("", bare)).strip(" .%") and not _is_latex(bare)
    return _fraction(numbers[0]) if is_plain else expression[:_LONGEST]


def _fraction(number: str) -> Fraction:
    above, _, below = re.sub("[,$]", "", number).replace("−", "-").partition("/")
    return Fraction(Decimal(above)) / Fraction(Decimal(below or 1))


def _latex(number: Number) -> str:
    if isinstance(number, str):
        return number.replace("π", r"\pi ").replace("√", r"\sqrt")
    return str(number) if number.denominator == 1 else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for i, letter in enumerate(text):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return text[:i]
    return text
