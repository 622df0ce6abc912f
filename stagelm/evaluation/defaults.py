"""Which metrics suit a file's answers."""

import re
from collections.abc import Callable, Sequence

from stagelm.evaluation import embedded_json
from stagelm.rollouts import numbers

_SAMPLED = 1000
_CLASS_WORDS = 4  # at most, in the name of a class
_SENTENCE_WORDS, _PHRASE_WORDS = 3, 6  # at least, in free text with a full stop and without
_PROGRAM_WORDS = 60  # a longer answer can be written in many ways, even if it is code
_FORMAL_VOCABULARY = 50

_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]*(?:uary|ber)|ch|il|e|y|ust|t)?\b"
_TIME_OR_DATE = re.compile(rf"\d:\d\d|\d ?[ap]\.?m\b|o'clock|\d ?uhr|\d.*{_MONTH}|{_MONTH}.*\d", re.IGNORECASE)
_NUMBERED_CLASS = re.compile(r"\D*(?:10|\d)\D*|(?:label|class|category|cluster|topic|intent)\W?_?\d+", re.IGNORECASE)
# Scripts without spaces have a word for every few characters.
_UNSPACED_WORD = re.compile("[\u3040-\u30ff\u3400-\u9fff]{1,2}|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{1,4}")
_CODE = re.compile(r"^-|[_=<>{}\[\]()|\\/$*&;@#^~+]|\w\.\w")
_PUNCTUATION = "\"'`()*,.;:!?。、，！？"


def metrics_for(expected: Sequence[str]) -> list[str]:
    """The metrics of generated text that suit most of these answers."""
    texts = [text.strip() for text in expected[:: len(expected) // _SAMPLED + 1]]

    def are_most(is_so: Callable[[str], object]) -> bool:
        return sum(bool(is_so(text)) for text in texts) > len(texts) / 2

    if not texts:
        return []
    if are_most(lambda text: embedded_json.parse(text) is not None):
        return ["exact_match", "json", "field_f1"]
    if are_most(embedded_json.is_fenced):
        return ["exact_match", "field_f1"]
    is_short = are_most(lambda text: len(_words(text)) <= _CLASS_WORDS)
    if is_short and are_most(lambda text: _TIME_OR_DATE.search(text[:100]) or re.fullmatch(r"0\d+", text)):
        return ["exact_match"]
    if are_most(lambda text: numbers.is_marked(text) or numbers.is_amount(text)):
        return ["exact_match", "final_number"] if is_short else ["final_number"]
    if is_short and are_most(lambda text: re.search(r"\d", text) and not _NUMBERED_CLASS.fullmatch(text)):
        return ["exact_match", "chrf"]
    if is_short and len(set(expected)) <= len(expected) / 2:
        return ["exact_match", "accuracy", "macro_f1"]
    if are_most(_is_sentence) or (are_most(_is_free_text) and not _is_formal_language(texts)):
        return ["chrf", "repetition"]
    return ["exact_match", "chrf"]


def _words(text: str) -> list[str]:
    return _UNSPACED_WORD.sub(r" \g<0> ", text).split()


def _is_prose(text: str, fewest_words: int) -> bool:
    """Words of a language, and not code, tags or a list of items."""
    words = [word for word in _words(text) if word.strip("。、，！？")]
    bare = (word.strip(_PUNCTUATION) for word in words)
    natural = sum(any(map(str.isalpha, w)) and not (_CODE.search(w) or w[1:].isupper()) for w in bare)
    return len(words) >= fewest_words and natural >= 0.7 * len(words) and text.count(",") < 0.4 * len(words)


def _is_sentence(text: str) -> bool:
    return bool(re.search(r"\S[.!?。！？।؟]\W{0,2}\Z", text)) and _is_prose(text, _SENTENCE_WORDS)


def _is_free_text(text: str) -> bool:
    return _is_sentence(text) or _is_prose(text, _PHRASE_WORDS) or len(_words(text)) > _PROGRAM_WORDS


def _is_formal_language(texts: Sequence[str]) -> bool:
    """A few words that come again and again, as in sequences of actions or in numbers that are spelled out."""
    words = [word for text in set(texts) for word in _words(text)]
    return len(set(words)) <= min(_FORMAL_VOCABULARY, len(words) / 3)
