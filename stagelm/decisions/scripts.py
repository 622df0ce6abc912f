"""Whether an encoder can read the script that a text is written in."""

import unicodedata
from collections.abc import Sequence

from tokenizers import Tokenizer

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MOST_UNKNOWN = 0.25  # of a text's letters

_LOOKED_AT = 2000  # characters
_MOST_FOREIGN_TEXTS = 0.02


def unknown_share(tokenizer: Tokenizer, unknown_id: int | None, text: str) -> float:
    """Of its letters, those that become the unknown token. One such token may stand for a whole sentence."""
    text = text[:_LOOKED_AT]
    if text.isascii() or unknown_id is None:
        return 0
    encoding = tokenizer.encode(text, add_special_tokens=False)
    lost = (text[start:end] for i, (start, end) in zip(encoding.ids, encoding.offsets, strict=True) if i == unknown_id)
    return sum(letter.isalpha() and not letter.isascii() for letter in "".join(lost)) / max(
        sum(map(str.isalpha, text)), 1
    )


def need_more_than_latin(texts: Sequence[str]) -> bool:
    """An English vocabulary lacks most other scripts, and spells the rest letter by letter."""

    def is_foreign(text: str) -> bool:
        letters = [letter for letter in text[:200] if letter.isalpha()]
        foreign = sum(not letter.isascii() and "LATIN" not in unicodedata.name(letter, "") for letter in letters)
        return foreign > MOST_UNKNOWN * len(letters)

    return sum(is_foreign(text) for text in texts if not text.isascii()) > _MOST_FOREIGN_TEXTS * len(texts)
