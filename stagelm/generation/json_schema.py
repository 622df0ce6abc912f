"""Decoding that can only write JSON which a schema allows. llguidance says which tokens may come next."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers import TokenizersBackend

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.json_files import parse_json
from stagelm.reading.text_files import open_text

_MOST_CHARACTERS = 1_000_000
# White space only after a comma or a colon. Were it free, a model could lose itself in it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": r",( |\n[ \t]{0,40})?", "key_separator": ": ?"}


def read_schema(path: Path) -> Mapping[str, Any]:
    with open_text(path, None) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise StagelmError(f"The schema {path} is larger than the limit of {_MOST_CHARACTERS:,} characters.")
    try:
        schema = parse_json(text)
    except BadRowError as error:
        raise StagelmError(f"The schema {path} cannot be read: {error}.") from error
    if not isinstance(schema, dict):
        raise StagelmError(f'{path} is no JSON schema, which is an object such as {{"type": "object"}}.')
    return schema


def vocabulary_of(tokenizer: TokenizersBackend, stop_ids: Collection[int]) -> LLTokenizer:
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    if spec["model"].get("byte_fallback") and " " in spec["model"]["vocab"]:  # a hybrid one has no stand-in for a space
        spec["decoder"]["decoders"].insert(0, {"type": "Replace", "pattern": {"String": " "}, "content": " "})
    try:
        return LLTokenizer(json.dumps(spec), eos_token=[i for i in sorted(stop_ids) if i < len(tokenizer)])
    except ValueError as error:
        raise StagelmError(f"A schema cannot guide this tokenizer: {printable(str(error), 200)}") from error


class Guide:
    """Follows one answer through the schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @classmethod
    def of(cls, schema: Mapping[str, Any], vocabulary: LLTokenizer) -> "Guide":
        schema = unwrapped(schema)
        options = _OPTIONS | schema.get("x-guidance", {})
        grammar = f"start: /[ \\n]/? value\nvalue: %json {json.dumps({**schema, 'x-guidance': options})}"
        guide = cls(LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0))
        guide._check()
        return guide

    def anew(self) -> "Guide":
        return Guide(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def takes(self, token: int) -> bool:
        """Advance, if the schema allows that token."""
        return bool(self._matcher.try_consume_tokens([token]))

    def forced(self) -> list[int]:
        """The text that must come next, in the tokenizer's own split. The model may split it otherwise."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0].rpartition("JSON schema: ")[2]
            raise StagelmError(f"The JSON schema cannot be followed: {printable(cause, 300)}")


def unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """People keep a schema as OpenAI's `response_format` wraps it. Taken as it is, that would allow anything."""
    schema = schema.get("json_schema", schema)
    return schema["schema"] if isinstance(schema.get("schema"), dict) and "type" not in schema else schema


def masked(logits: Tensor, guides: Sequence[Guide]) -> Tensor:
    """`logits` is [rows, vocabulary], with a guide for each row."""
    packed = np.stack([np.frombuffer(guide.allowed(), np.uint8) for guide in guides])
    is_allowed = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little").view(bool)
    return torch.where(torch.from_numpy(is_allowed).to(logits.device), logits, -torch.inf)
