"""The labels of a table's row, each with a weight, in the ways that people write them."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stagelm.errors import BadRowError, printable
from stagelm.reading.json_values import as_text
from stagelm.reading.messages import if_structured
from stagelm.reading.rows import UnwantedRowError

Labels = dict[str, float]

_WORDS = dict.fromkeys(("true", "yes", "y", "x"), 1.0) | dict.fromkeys(("false", "no", "n", ""), 0.0)
_MISSING = re.compile(r"n[ ./]?a\.?|<na>|null|nan|\\n|#(n/?a|[\w/]+[!?])|[?.]+|-+|\(?blank\)|unlabell?ed")
_MAYBE_MISSING = {"none", "-1", "-9", "-99", "-100", "-999", "missing", "undefined", "nil", "tbd"}
SEPARATORS = ",;|"

_BETWEEN_WORDS = re.compile(r"_|(?<=[^\W\d])-(?=[^\W\d])|(?<=[^\W\d]{2})\.$")
_TRUTHS = dict.fromkeys(("true", "yes", "y"), "1") | dict.fromkeys(("false", "no", "n"), "0")
_NAMES_A_LABEL = ("label", "name", "class", "value", "id")
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0{1,2})?", re.ASCII)
_NUMBER = re.compile(r"((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)", re.ASCII)
_A_PROBABILITY = re.compile(r"[01]\.?0*|0?\.\d+|true|false")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_WEIGHTED = re.compile(r"(.+)[:=]\s*([\d.,]+(?:[eE][-+]?\d+)?\s*%?)")
_BETWEEN_PARTS = re.compile(r"[;|]|,(?![\d\s%]*(?:[,;|]|$))")  # but for a decimal comma


def canonical(label: str) -> str:
    """The same for all spellings of a class: Billing and billing; card_arrival and card-arrival; 1, 1.0 and true."""
    plain = " ".join(_BETWEEN_WORDS.sub(" ", unicodedata.normalize("NFKC", label).casefold()).split())
    whole = _WHOLE_NUMBER.fullmatch(plain)
    return whole[1] if whole else _TRUTHS.get(plain, plain)


def is_missing(label: str) -> bool:
    """Whether programs write this where a row has no label."""
    return bool(_MISSING.fullmatch(label.strip().casefold()))


def may_be_missing(label: str) -> bool:
    return is_missing(label) or canonical(label) in _MAYBE_MISSING


def read_weight(value: Any, what: str) -> float:
    """A number, perhaps as text, with a decimal comma or in percent; or a word such as yes. Nothing is 0."""
    is_nan = isinstance(value, float) and math.isnan(value)  # as pandas has it
    text = "" if is_nan else as_text(value, what).strip().lower()
    if text in _WORDS:
        return _WORDS[text]
    number = _NUMBER.fullmatch(text)
    weight = float(number[1].replace(",", ".")) / (100 if number[2] else 1) if number else math.inf
    if _THOUSANDS.fullmatch(text):
        raise BadRowError(f"{what} is {text}, whose comma may stand for thousands or for decimals")
    if weight > 1e300:
        raise BadRowError(f'{what} is "{printable(text, 40)}", which is not a number of 0 or more')
    return weight


def is_probability(value: Any) -> bool:
    with suppress(BadRowError):
        return read_weight(value, "") <= 1
    return False


def split_labels(value: Any, separators: str = SEPARATORS) -> list[str]:
    """Of a list, or of a cell with any of the separators between them."""
    value = if_structured(value)
    value = None if isinstance(value, float) and math.isnan(value) else value
    items = value if isinstance(value, list) else re.split(f"[{re.escape(separators)}]", as_text(value, "label"))
    return list(filter(None, (as_text(item, "label").strip() for item in items)))


def weighted_parts(cell: Any) -> dict[str, str]:
    """Of a cell such as "billing: 0.7, shipping: 0.3"; empty for any other."""
    if not isinstance(cell, str) or not (":" in cell or "=" in cell):
        return {}
    parts = [part.strip() for part in _BETWEEN_PARTS.split(cell.strip().strip("{}").rstrip(",;|"))]
    matches = [match for match in map(_WEIGHTED.fullmatch, parts) if match]
    found = {match[1].strip(): match[2] for match in matches}
    return found if len(found) == len(parts) else {}


def weights_of(weights: dict[str, Any]) -> Labels:
    return {key.strip(): read_weight(value, f'its weight for "{printable(key, 60)}"') for key, value in weights.items()}


def as_vector(cell: Any) -> list[str]:
    """Of a cell with a flag or a probability for each label, as in [1, 0, 0]; empty for any other."""
    items = cell if isinstance(cell, list) else re.split(r"[,;\s]+", cell.strip("[] ")) if isinstance(cell, str) else []
    texts = [str(item).lower() for item in items]
    return texts if len(texts) > 1 and all(map(_A_PROBABILITY.fullmatch, texts)) else []


def read_cell(
    cell: Any, name: str, multi_label: bool, is_label: Callable[[str], bool], separators: str = SEPARATORS
) -> Labels:
    """Text that names labels as it stands holds no weights, whatever it looks like."""
    structured = if_structured(cell)
    if isinstance(structured, dict) and isinstance(structured.get("choices"), list):  # as Label Studio's tables have it
        cell = structured = structured["choices"]
    if isinstance(structured, dict) and not structured.keys().isdisjoint(("score", "confidence", "probability")):
        cell = structured = next((structured[key] for key in _NAMES_A_LABEL if key in structured), structured)
    weights = structured if isinstance(structured, dict) else weighted_parts(cell)
    if weights and isinstance(cell, str):
        as_it_stands = re.split("[,;|]", cell) if multi_label else [cell]
        weights = {} if all(is_label(label.strip()) for label in as_it_stands) else weights
    if weights or (multi_label and structured == {}):
        return weights_of(weights)
    if multi_label:
        return dict.fromkeys(split_labels(cell, separators), 1.0)
    if isinstance(structured, list) and len(structured) > 1:
        raise BadRowError(f'"{name}" is a list; if a row may have several labels, set multi_label')
    label = "".join(split_labels(structured)) if isinstance(structured, list) else as_text(cell, name).strip()
    if not label:
        raise UnwantedRowError(f'it has no label: "{name}" is empty')
    return {label: 1.0}
