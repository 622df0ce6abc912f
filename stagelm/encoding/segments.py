"""Rendered chat text to ids, such that only the template can write a marker.

Markers in users' text are broken by a guard before the template sees them. The rendered text is then split at the
markers that remain, and the pieces between are encoded as plain text. Each distinct piece is encoded once, so a
shared system prompt, or the earlier turns of a conversation, cost nothing more.
"""

import json
import re
from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import chain
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import TokenizersBackend

from stagelm.encoding import long_texts
from stagelm.errors import BadRowError

_GUARD = "\ufdd0\ufdd1\ufdd2"  # Unicode reserves these for a program's own use
_SPELLS_SPACES = ("Prepend", "Replace")  # normalizers that a decoder undoes
UNICODE_FORMS = ("NFC", "NFKC", "NFD", "NFKD")


class Place(IntEnum):
    """Where a piece of text begins. SentencePiece-style tokenizers put a space before some beginnings."""

    START = 0
    AFTER_MARKER = 1
    WITHIN_TEXT = 2


class Segmenter:
    def __init__(self, tokenizer: TokenizersBackend, markers: Collection[str], normalizes: bool = True) -> None:
        self._markers = {t.content: (i, t) for i, t in tokenizer.added_tokens_decoder.items() if t.content in markers}
        self._strips = any(token.lstrip or token.rstrip for _, token in self._markers.values())
        choices = "|".join(map(re.escape, sorted(self._markers, key=len, reverse=True))) or "(?!)"
        self.pattern = re.compile(f"({choices})")
        self._first_letters = re.compile(f"(?=(?:{choices}))(.)", re.DOTALL)
        self._spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in self._spec["added_tokens"]:
            token["special"] = token["content"] in markers
        steps = pipeline_steps(self._spec["normalizer"])
        lossy = [step for step in steps if step["type"] not in _SPELLS_SPACES]
        self._normalizer = _normalizer_of(lossy) if lossy else None
        self._keeps_ascii = all(step["type"] in UNICODE_FORMS for step in lossy)
        if not normalizes:
            self._spec["normalizer"] = {"type": "Sequence", "normalizers": [s for s in steps if s not in lossy]}
        self._by_steps: dict[str, Tokenizer] = {}
        self._by_place = [self._tokenizer_for(place) for place in Place]
        del self._spec

    def guard(self, value: Any) -> Any:
        """Break every marker in the strings of a JSON value."""
        if isinstance(value, str):
            return self._first_letters.sub(rf"\1{_GUARD}", value) if self.pattern.search(value) else value
        if not value:
            return value
        if isinstance(value, dict):
            for text in (*value, *value.values()):  # nearly every message holds only plain text and numbers
                if type(text) is not int and (type(text) is not str or self.pattern.search(text)):
                    break
            else:
                return value
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return [self.guard(item) for item in value] if isinstance(value, list) else value

    def normalized(self, text: str) -> str:
        """What is left of a text once it is tokenised."""
        if self._normalizer is None or (self._keeps_ascii and text.isascii()):
            return text
        return "".join(map(self._normalizer.normalize_str, long_texts.slices(text, long_texts.LONG)))

    def ends_with_marker(self, text: str) -> bool:
        pieces = self.pattern.split(text[-200:])
        return len(pieces) > 1 and not pieces[-1]

    def encode(self, texts: Sequence[tuple[str, Place]]) -> list[list[int]]:
        pieces: dict[Tokenizer, dict[str, list[int]]] = {tokenizer: {} for tokenizer in self._by_place}
        tables = [pieces[tokenizer] for tokenizer in self._by_place]
        layouts = []
        for text, place in texts:
            parts = self.pattern.split(text)  # text, marker, text, ...
            layout = []
            if self._strips:
                for i in range(1, len(parts), 2):
                    token = self._markers[parts[i]][1]
                    parts[i - 1] = parts[i - 1].rstrip() if token.lstrip else parts[i - 1]
                    parts[i + 1] = parts[i + 1].lstrip() if token.rstrip else parts[i + 1]
            for i, part in enumerate(parts):
                if i % 2:
                    layout.append([self._markers[part][0]])
                elif part:  # the list is filled below
                    layout.append(tables[Place.AFTER_MARKER if i else place].setdefault(part, []))
            layouts.append(layout)
        for tokenizer, table in pieces.items():
            for piece in [piece for piece in table if len(piece) > long_texts.LONG]:
                table.pop(piece).extend(long_texts.encoded(piece.replace(_GUARD, ""), tokenizer, self._by_place[-1]))
            encodings = tokenizer.encode_batch_fast([p.replace(_GUARD, "") for p in table], add_special_tokens=False)
            for ids, encoding in zip(table.values(), encodings, strict=True):
                ids += encoding.ids
        return [list(chain.from_iterable(layout)) for layout in layouts]

    def shortened(self, text: str, tokens: int, keeps_end: bool) -> str:
        """A very long text, less what cannot be among its first or last `tokens`."""
        if len(text) <= long_texts.LONG:
            return text
        return long_texts.shortened(text, tokens, self.plain(Place.WITHIN_TEXT), keeps_end)

    def refuse_if_longer(self, text: str, tokens: int) -> None:
        """For a row that is never cut. Only a very long text is looked at, and only its beginning."""
        if len(self.shortened(text, tokens, keeps_end=False)) < len(text):
            raise BadRowError(f"its {len(text):,} characters take far more than the limit of {tokens:,} tokens")

    def plain(self, place: Place) -> Tokenizer:
        """The tokenizer for text that begins at `place`; it treats markers as text."""
        return self._by_place[place]

    def _tokenizer_for(self, place: Place) -> Tokenizer:
        steps = {name: _without_prefix(self._spec[name], place) for name in ("normalizer", "pre_tokenizer")}
        key = json.dumps(steps)
        if key not in self._by_steps:
            self._by_steps[key] = Tokenizer.from_str(json.dumps(self._spec | steps))
            self._by_steps[key].encode_special_tokens = True
        return self._by_steps[key]


def pipeline_steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Those of a normalizer or a pre-tokenizer, as tokenizer.json has it."""
    if step and step["type"] == "Sequence":
        parts = step.get("normalizers", step.get("pretokenizers", []))
        return [inner for part in parts for inner in pipeline_steps(part)]
    return [step] if step else []


def _normalizer_of(steps: list[dict[str, Any]]) -> Any:
    empty = json.loads(Tokenizer(BPE()).to_str())
    return Tokenizer.from_str(json.dumps(empty | {"normalizer": {"type": "Sequence", "normalizers": steps}})).normalizer


def _without_prefix(step: Any, place: Place) -> Any:
    """A normalizer or pre-tokenizer, less the leading space that it would not add at `place` in a longer text."""
    if isinstance(step, list):
        return [_without_prefix(item, place) for item in step]
    if not isinstance(step, dict) or place is Place.START:
        return step
    step = {key: _without_prefix(value, place) for key, value in step.items()}
    within = place is Place.WITHIN_TEXT
    if step.get("prepend_scheme") == "first" or (within and "prepend_scheme" in step):
        step["prepend_scheme"] = "never"
    if within and step.get("add_prefix_space"):
        step["add_prefix_space"] = False
    return {"type": "Sequence", "normalizers": []} if within and step.get("type") == "Prepend" else step
