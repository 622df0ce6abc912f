"""The five tokens that give a record its structure. They are saved with the tokenizer."""

from typing import NamedTuple

from transformers import TokenizersBackend

from stagelm.errors import StagelmError
from stagelm.models.adapters import vocabulary

_SETTING = "decision_delimiters"  # in tokenizer_config.json
_UNUSED = (
    ["<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>"],
    [f"<unused{i}>" for i in range(5)],
    [f"<|reserved_special_token_{i}|>" for i in range(2, 7)],
)
_ADDED = ["<|state|>", "<|question|>", "<|option|>", "<|end_of_option|>", "<|decide|>"]


class Delimiters(NamedTuple):
    state: int
    question: int
    option: int
    option_end: int
    decide: int


def choose(tokenizer: TokenizersBackend) -> list[int]:
    """Give the tokenizer its delimiters, unless it has them. Returns the ids that are new."""
    if _SETTING in tokenizer.init_kwargs:
        return []
    known = tokenizer.get_vocab()
    tokens = next((tokens for tokens in _UNUSED if all(token in known for token in tokens)), _ADDED)
    tokenizer.init_kwargs[_SETTING] = list(tokens)
    return vocabulary.add_special_tokens(tokenizer, tokens)


def read(tokenizer: TokenizersBackend) -> Delimiters:
    tokens = tokenizer.init_kwargs.get(_SETTING)
    if not isinstance(tokens, list) or len(tokens) != 5:
        raise StagelmError(f"The tokenizer's {_SETTING} must list five tokens, but is {tokens}.")
    ids = [tokenizer.backend_tokenizer.token_to_id(str(token)) for token in tokens]
    if None in ids:
        raise StagelmError(f"The tokenizer lacks {tokens[ids.index(None)]}, one of its {_SETTING}.")
    if len(set(ids)) < 5:
        raise StagelmError(f"The tokenizer's {_SETTING} must be five different tokens, but are {tokens}.")
    return Delimiters._make(ids)
