"""Ids back to text, without half characters."""

import codecs
import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import groupby

from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

_LETTER_OF_BYTE = bytes_to_unicode()
_BYTE_OF_LETTER = {letter: byte for byte, letter in _LETTER_OF_BYTE.items()}
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def decode(tokenizer: TokenizersBackend, ids: Sequence[int]) -> str:
    """Decode with special tokens shown. Bytes that form no character, as at a length limit, are left out."""
    backend = tokenizer.backend_tokenizer
    text = backend.decode(list(ids), skip_special_tokens=False)
    if "\ufffd" not in text or backend.decoder is None:
        return text
    tokens = [token for token in map(backend.id_to_token, ids) if token is not None]
    if "ByteLevel" in repr(backend.decoder):  # perhaps as one of several steps
        valid = b"".join(map(bytes_of, tokens)).decode(errors="ignore").encode()
        return backend.decoder.decode(["".join(map(_LETTER_OF_BYTE.__getitem__, valid))])
    whole: list[str] = []
    for are_bytes, run in groupby(tokens, key=lambda token: bool(BYTE_TOKEN.fullmatch(token))):
        if are_bytes:
            valid = codecs.decode(bytes(int(token[3:5], 16) for token in run), errors="ignore").encode()
            whole += [f"<0x{byte:02X}>" for byte in valid]
        else:
            whole += run
    return backend.decoder.decode(whole)


def decode_answer(tokenizer: TokenizersBackend, ids: Sequence[int], stop_ids: Collection[int]) -> str:
    """Without the token that ended it."""
    return decode(tokenizer, ids[:-1] if ids and ids[-1] in stop_ids else ids)


def bytes_of(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF_LETTER[letter] for letter in token)
    except KeyError:  # an added token is stored as it is written
        return token.encode()


def is_same_text(a: str, b: str) -> bool:
    """But for white space around them, and for whether an accent is stored with its letter or after it."""
    return unicodedata.normalize("NFC", a.strip()) == unicodedata.normalize("NFC", b.strip())
