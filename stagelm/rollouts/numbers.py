"""The number that a text ends on. Plain ones are compared exactly, and those in LaTeX by Math-Verify."""

import math
import re
import threading
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

T = TypeVar("T")

_SECONDS = 2  # for parsing an expression, and again for comparing two
_LONGEST = 1000  # characters of an expression

_SCALES: dict[Fraction | int, str] = {
    Fraction(1, 10**9): "billionths?",
    Fraction(1, 10**6): "millionths?",
    Fraction(1, 1000): "thousandths?",
    Fraction(1, 100): "hundredths?",
    Fraction(1, 10): "tenths?",
    Fraction(1, 3): "thirds",
    10**2: "hundreds?|百(?!分)",
    10**3: "thousands?|grand(?! total)|tausend|mille|mil|千(?![克米瓦卡])",
    10**4: "万|萬",
    10**5: "lakhs?",
    10**6: "million(?:s|en)?|mill[oó]n(?:es)?|milion[ei]|milh(?:ão|ões)|mio|mill|ml?n",
    10**7: "crores?",
    10**8: "亿|億",
    10**9: "billions?|milliard(?:s|en?)?|mrd|bl?n",
    10**12: "trillions?|billionen|tn",
    10**15: "quadrillions?",
}
_SCALE_LETTERS = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
# Two numbers differ if both have one of these units, and not the same. Any other word after a number is passed over.
_UNITS = {
    "%": "%|per ?cent|pct|prozent",
    "‰": "‰|per ?mille",
    "dozen": "dozens?",
    "$": "dollars?|usd",
    "€": "€|euros?|eur",
    "£": "£|gbp",
    "¢": "¢|cents?",
    "am": r"a\.?m",
    "pm": r"p\.?m",
    "°C": "(?:° ?|degrees )c(?:elsius)?",
    "°F": "(?:° ?|degrees )f(?:ahrenheit)?",
    "mm": "mm|millimet(?:er|re)s?",
    "cm": "cm|centimet(?:er|re)s?",
    "dm": "dm|decimet(?:er|re)s?",
    "km": "km|kilomet(?:er|re)s?",
    "m": "m|met(?:er|re)s?",
    "in": r"inch(?:es)?|in(?=\}?\^)",
    "ft": "ft|f(?:oo|ee)t",
    "yd": "yd|yards?",
    "mi": "mi|miles?",
    "mg": "mg|milligrams?",
    "kg": "kg|kilo(?:gram)?s?",
    "g": "g|grams?",
    "lb": "lbs?",
    "oz": "oz|ounces?",
    "ml": "ml|millilit(?:er|re)s?",
    "l": "lit(?:er|re)s?",
    "s": "s|sec(?:ond)?s?",
    "min": "min(?:ute)?s?",
    "h": "h(?:ou)?rs?",
    "day": "days?",
    "week": "weeks?",
    "month": "months?",
    "year": "y(?:ea)?rs?",
}
# These are both a unit and a scale: 50% may answer how many percent, or what share.
_FACTORS = {"%": Fraction(1, 100), "‰": Fraction(1, 1000), "dozen": Fraction(12)}

_FONT = r"\\(?:text\w{0,2}|math[a-z]{2}|mbox)\b"
_GAP = rf"(?:[ *$}}]|\\\)|{_FONT} ?\{{){{0,8}}"  # spaces and markup, between a number and the words that belong to it
_SCALE = rf"(?i:{'|'.join(_SCALES.values())})(?![a-zA-Z])"
_SCALE_WORDS = rf"(?:-?{_GAP}{_SCALE}){{1,3}}"
_UNIT = rf"(?i:{'|'.join(_UNITS.values())})(?![a-zA-Z])"
_POWER = r"[}.]? ?\^[{(]?-?[1-4][})]?(?!\d)"
_NUMERAL = r"(?:(?!0)\d{1,3}(?: \d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,'_]\d+)*|(?<![\w.])\.\d+)"
_UNIT_POWER = re.compile(rf"(?<![a-zA-Z\\])(?:{_UNIT}|units?|[a-zA-Z]?m|mol|ha|Hz|m?L){_POWER}")
_SIGN = r"(?P<sign>(?<![a-zA-Z\d)%])-\*{0,2}|± ?)?"  # a minus between two terms is an operator
_START = r"(?:(?P<currency>[$€£¥₹]|Rs\.?|USD|EUR|GBP|CHF) ?(?P<inner_sign>-)?|(?<![a-zA-Z\d])|(?<=\dx))"
_CODE = rf"(?P<code>\d+(?:(?::\d+)+|(?:/\d+){{2,}}|(?:-\d+){{2,}})|{_NUMERAL}–{_NUMERAL})"  # a time, date or range
_VALUE = (
    r"(?:(?P<whole>\d+(?:,\d{3})*)(?: and |[ -])(?=\d{1,2}/\d))?"
    rf"(?P<above>{_NUMERAL})(?: ?/ ?(?P<below>{_NUMERAL})|[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d)"
    r"| ?(?:[x×*·]|\\times|\\cdot) ?10\^[{(]?(?P<power_of_ten>[-+]?\d{1,3})(?!\d)[})]?)?"
)
_QUANTITY = re.compile(
    rf"(?P<number>{_SIGN}{_START}(?:{_CODE}|{_VALUE}))"
    # 5m is five metres, and $5m five million dollars.
    rf"(?:(?P<scale>{_SCALE_WORDS})|(?P<letter> ?[kM]|[KBT]|(?(currency) ?[KmMbBT]|(?!)))(?![a-zA-Z^&]))?"
    rf"(?:{_GAP}(?P<shape>(?:square|sq\.?|cubic) )?(?P<unit>{_UNIT})(?P<power>{_POWER}|[23]\b)?)?"
)
_GROUPED = re.compile(r"(?!0)\d{1,3}([.,'_ ])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d+)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_MATH = re.compile(r"(?<!\\)\$\$?([^$]{1,1000})\$|\\[(\[](.{1,1000}?)\\[)\]]", re.DOTALL)
_FRACTION = re.compile(r"^\\[dt]?frac\{(\d+)\}\{(\d+)\}$")
_LAYOUT = re.compile(rf"{_FONT}|\\\$")
_LATEX = re.compile(r"\\[a-zA-Z]|\^")
_OTHER_UNIT = re.compile(r"\s(?:[a-zA-Z]{2,}|a)\b|[/·][a-zA-Z]*|°")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}")

_CHARACTERS = str.maketrans({"’": "'", "⁄": "/", "٫": ".", "٬": ",", "，": ", "} | dict.fromkeys("‐‑‒", "-"))
_RESPELLINGS = {
    r"\\[,;: ]|(?<=\d)~": " ",
    r"[ \t]{2,}": " ",
    r"\\!": "",
    r"\{,\}": ",",
    r"\\%": "%",
    r"\^\{?\\circ\}?": "°",
    r"\+/?-(?= ?\d)|\\pm\b": "±",
    r"(?<![\d)] )(?<![\d)])(?:− ?|\b(?i:minus|negative) )(?=[$€£.]?\d)|−|(?<!\d)[–—]": "-",
    r"\b((?i:step|day|week|month|year) \d+):": r"\1: ",
    r"(?<== )- (?=\d)": "-",
    r"(?<=\d) and a half\b": " 1/2",
    r"(?<=\d) and a quarter\b": " 1/4",
    r"(?<=[\dm])\*\*(?=\d)": "^",
    rf"(\d|\b{_UNIT}) squared\b": r"\1^2",
    rf"(\d|\b{_UNIT}) cubed\b": r"\1^3",
    r"(?:√|(?<![a-zA-Z\\])sqrt|square root of) ?(?:\(([\d.]+)\)|(\d+(?:\.\d+)?))": r"\\sqrt{\1\2}",
    "√": r"\\sqrt ",
    r"π(?=[a-zA-Z])": r"\\pi ",
    r"π|(?<=\d) ?pi\b": r"\\pi",
    r"(?<=\d) (?=\\(?:pi|sqrt|[dt]?frac))": "",
}


@dataclass(frozen=True)
class Quantity:
    value: Fraction | None  # None for a time, a date, a range or the like, which must be spelled the same
    spelling: str
    unit: str = ""

    def equals(self, other: "Quantity") -> bool:
        if self.unit and other.unit and self.unit != other.unit:
            return False
        if self.value is None or other.value is None:
            return self.spelling == other.spelling
        return self.value == other.value or self._scales_to(other) or other._scales_to(self)

    def _scales_to(self, other: "Quantity") -> bool:
        """A whole number is a count and no share, so 200% is not 2."""
        factor = _FACTORS.get(self.unit)
        if factor is None or other.unit or other.value is None or (factor < 1 and other.value.denominator == 1):
            return False
        return self.value == other.value / factor


Number = Quantity | str  # the text is LaTeX


def final(text: str) -> Number | None:
    """What the last box holds; or else the last number, with any LaTeX that it is a part of."""
    text = _respelled(text)
    boxes = list(_BOX.finditer(text))
    if boxes:
        rest = text[boxes[-1].end() :][:_LONGEST]
        inner = _up_to_closing_brace(rest)
        return _read(inner + _scale_at(rest, len(inner)))
    found = list(_quantities(text))
    if not found:
        return None
    last, quantity = found[-1]
    for span in _MATH.finditer(text):
        inner = span[1] or span[2]
        if span.start() <= last.start() < span.end() and _is_latex(inner) and not _WORD.search(inner):
            return _read(inner.rpartition("=")[2] + _scale_at(text, span.end()))
    before = re.split(r"[\s=]", text[: last.start()])[-1]
    after, unit_end = (re.split(r"\s", text[end:], maxsplit=1)[0] for end in (last.end("number"), last.end()))
    word = (before + last["number"] + after).strip("$.,*")
    is_a_point = re.fullmatch(r"[(\[]-?\d+,\d{1,2}[)\]]", word)
    if is_a_point or _is_latex(f"{before} {_UNIT_POWER.sub('', unit_end)}") or re.match(r"[ixyz]\b", unit_end):
        return _read(word + _scale_at(text, last.end("number") + len(after)))
    return quantity


def in_label(text: str) -> Number | None:
    """A label is often an expression alone, with nothing to mark it as LaTeX."""
    label = text.rpartition("####")[2].strip()
    text = _respelled(label)
    is_bare = (_is_latex(text) or _QUANTITY.search(text)) and not (_BOX.search(text) or _WORD.search(text))
    return _read(text.strip("$") if _is_latex(text) else text.rpartition("=")[2]) if is_bare else final(label)


def is_marked(text: str) -> bool:
    """Whether a worked answer marks its result, as those of GSM8K and MATH do."""
    return bool(re.search(r"####[^\n\w]*\d[^\n]{0,30}\Z", text.strip()) or _BOX.search(text))


def is_amount(text: str) -> bool:
    """Whether it is one number, with at most a unit."""
    found = _QUANTITY.fullmatch(_respelled(text).strip())
    return found is not None and _quantity(found).value is not None


def ends_on(expected: Number, text: str) -> bool:
    given = final(text)
    if isinstance(expected, str) and not _BOX.search(text):  # such as 3 + 4i, which nothing marks as one expression
        spelled, end = ("".join(part.split()) for part in (expected, _respelled(text[-_LONGEST:])))
        if re.search(rf"(?<![\d.,:+*/^-]){re.escape(spelled)}[.!$*]*$", end):
            return True
    if isinstance(expected, Quantity) and isinstance(given, Quantity):
        return expected.equals(given)
    if given is None:
        return False
    spellings = {"".join((n if isinstance(n, str) else n.spelling).split()) for n in (expected, given)}
    if len(spellings) == 1 and not any(isinstance(n, Quantity) and n.unit for n in (expected, given)):
        return True
    expressions = [_latex(expected), _latex(given)]
    if None in expressions:
        return False
    from math_verify import parse, verify  # only now, since it takes a while

    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None  # its limit is a signal
    gold, answer = (parse(rf"\boxed{{{expression}}}", parsing_timeout=seconds) for expression in expressions)
    return verify(gold, answer, timeout_seconds=seconds)


def _respelled(text: str) -> str:
    """With one spelling for each sign, space, power and root."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text.translate(_CHARACTERS))
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)).replace("⁄", "/")
    for pattern, replacement in _RESPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


def _quantities(text: str) -> Iterator[tuple[re.Match[str], Quantity]]:
    """The exponent of a unit is none, and the parts of `2 million 500 thousand` are one."""
    exponents = {place for power in _UNIT_POWER.finditer(text) for place in range(*power.span())}
    end, scale, total = 0, Fraction(1), Fraction(0)
    for found in (found for found in _QUANTITY.finditer(text) if found.start() not in exponents):
        quantity = _quantity(found)
        if scale > 1 and text[end : found.start()] in ("", " ", " and ") and 0 < (quantity.value or 0) < scale:
            quantity = replace(quantity, value=total + (quantity.value or 0) * (-1 if total < 0 else 1))
        end, scale, total = found.end(), _scale(found["scale"] or ""), quantity.value or Fraction(0)
        yield found, quantity


def _quantity(found: re.Match[str]) -> Quantity:
    unit = _key_of(_UNITS, found["unit"]) if found["unit"] else ""
    power = found["power"] or {"s": "2", "c": "3"}.get((found["shape"] or " ")[0], "")
    is_math = found.string.startswith("$", found.end("number"))  # as in $5$
    currency = "" if is_math else found["currency"] or ""
    currency = _key_of(_UNITS, currency) if re.fullmatch(_UNIT, currency) else currency
    spelling = found["number"] + (found["scale"] or found["letter"] or "")
    return Quantity(_value(found), re.sub(r"^0(?=\d:)|\s", "", spelling), unit + power.strip("^{}(). ") or currency)


def _value(found: re.Match[str]) -> Fraction | None:
    if found["code"] or "±" in (found["sign"] or ""):
        return None
    whole, above, below = (
        _decimal(found[part] or usual) for part, usual in (("whole", "0"), ("above", ""), ("below", "1"))
    )
    if whole is None or above is None or not below:
        return None
    value = above / below + (whole if above < below else 0)
    value *= Fraction(10) ** int(found["exponent"] or found["power_of_ten"] or 0)
    value *= _SCALE_LETTERS[found["letter"].strip().lower()] if found["letter"] else _scale(found["scale"] or "")
    return -value if found["sign"] or found["inner_sign"] else value


def _decimal(numeral: str) -> Fraction | None:
    """One point is a decimal point. One comma is too, unless it can part thousands. Of a list, the last counts."""
    grouped = _GROUPED.fullmatch(numeral)
    if grouped and not re.fullmatch(r"\d+\.\d+", numeral):
        numeral = numeral.replace(grouped[1], "")
    if re.fullmatch(r"\d*[.,]\d+|\d+", numeral):
        return Fraction(Decimal(numeral.replace(",", ".")))
    return _decimal(numeral.rpartition(",")[2]) if "," in numeral else None


def _key_of(patterns: Mapping[T, str], word: str) -> T:
    return next(key for key, pattern in patterns.items() if re.match(rf"(?i:{pattern})(?![a-zA-Z])", f"{word}^"))


def _scale(words: str) -> Fraction:
    return Fraction(math.prod(_key_of(_SCALES, word) for word in re.findall(_SCALE, words)))


def _scale_at(text: str, place: int) -> str:
    found = re.compile(_SCALE_WORDS).match(text, place)
    return "".join(f" {word}" for word in re.findall(_SCALE, found[0])) if found else ""


def _is_latex(text: str) -> bool:
    return bool(_LATEX.search(_LAYOUT.sub("", text)))


def _read(expression: str) -> Number:
    """One number, with at most a unit or a sign of currency, needs no parser."""
    bare = _FRACTION.sub(r"\1/\2", expression)
    bare = re.sub("[{}]", "", _LAYOUT.sub(lambda layout: "$" if layout[0] == r"\$" else " ", bare))
    bare = " ".join(bare.split())
    found = list(_quantities(bare))
    if len(found) == 1:
        [(match, quantity)] = found
        if not _OTHER_UNIT.sub("", _UNIT_POWER.sub("", bare[: match.start()] + bare[match.end() :])).strip(" .$+"):
            return quantity
    return expression[:_LONGEST]


def _latex(number: Number) -> str | None:
    if isinstance(number, str):  # Math-Verify would drop a scale, as it does a unit
        scale = re.search(rf"(?:{_FONT} ?\{{ ?{_SCALE} ?\}}| {_SCALE})", number)
        return rf"({number[: scale.start()].rpartition('=')[2]}) \cdot {_scale(scale[0])}" if scale else number
    value = number.value
    if value is None or (value.numerator * value.denominator).bit_length() > _LONGEST:
        return None
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for i, letter in enumerate(text):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return text[:i]
    return text
