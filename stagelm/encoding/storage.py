"""Load tokenizers, and carry them inside checkpoints."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from stagelm import files
from stagelm.encoding.templates import TEMPLATES, resolve_template, with_defaults
from stagelm.errors import StagelmError, printable
from stagelm.load_errors import explained

_USER_TOKENS = "stagelm_user_tokens"  # a key of tokenizer_config.json


def load_tokenizer(name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> TokenizersBackend:
    """That of a model that writes text, from a folder, a run folder or the hub."""
    tokenizer = open_tokenizer(name, revision, trust_remote_code)
    if tokenizer.eos_token is None:
        raise StagelmError(f"The tokenizer {name} has no end-of-sequence token, so a model could not learn to stop.")
    return tokenizer


def open_tokenizer(name: str | Path, revision: str | None, trust_remote_code: bool) -> TokenizersBackend:
    path = Path(name)
    if (path / "model" / "tokenizer.json").is_file():
        name = path / "model"
    elif path.is_file() or (path.is_dir() and not any(path.iterdir())) or (path.is_absolute() and not path.exists()):
        raise StagelmError(f"{name} is not a folder that holds a tokenizer.")
    options = {"revision": revision, "trust_remote_code": trust_remote_code, "mistral_format": False}
    is_a_result = Path(name, files.RECORD).is_file()  # which keeps the ids that it was trained on
    with explained("tokenizer", name):
        tokenizer: Any = AutoTokenizer.from_pretrained(str(name), fix_mistral_regex=not is_a_result, **options)
        if not isinstance(tokenizer, TokenizersBackend):
            raise StagelmError(f"{name} has no fast tokenizer (tokenizer.json), which stagelm needs.")
        # Transformers goes by the type of the model alone.
        if has_fixed_regex(tokenizer) and not _is_mistrals(tokenizer):
            tokenizer = AutoTokenizer.from_pretrained(str(name), fix_mistral_regex=False, **options)
    tokenizer.init_kwargs.pop("fix_mistral_regex", None)
    return tokenizer


def _is_mistrals(tokenizer: TokenizersBackend) -> bool:
    return "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder) and "[INST]" in tokenizer.get_added_vocab()


def has_fixed_regex(tokenizer: TokenizersBackend) -> bool:
    """Whether it splits text otherwise than its files say."""
    return getattr(tokenizer.backend_tokenizer, "fix_mistral_regex", False)


def set_template(tokenizer: TokenizersBackend, template: str | None, kwargs: Mapping[str, Any] | None = None) -> None:
    """Give the tokenizer the user's template, or the plain one if it has none. It is then saved with the model."""
    if template is not None:
        tokenizer.chat_template = resolve_template(template)
    elif not tokenizer.chat_template:
        tokenizer.chat_template = TEMPLATES["plain"]
    if kwargs:
        markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, kwargs, markers)


def user_tokens(tokenizer: TokenizersBackend) -> list[str]:
    """The special tokens that the user added, and so means wherever the data spells them."""
    return tokenizer.init_kwargs.get(_USER_TOKENS, [])


def add_user_tokens(tokenizer: TokenizersBackend, tokens: Sequence[str]) -> None:
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    if tokens:
        tokenizer.init_kwargs[_USER_TOKENS] = sorted({*user_tokens(tokenizer), *tokens})


def pad_id(tokenizer: TokenizersBackend) -> int:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def fingerprint(tokenizer: TokenizersBackend) -> str:
    """Changes with anything that changes the ids of a text or of a conversation."""
    named = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return files.digest([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, named, *user_tokens(tokenizer)])


def to_texts(tokenizer: TokenizersBackend) -> dict[str, str]:
    """The tokenizer's JSON and template files by name, as plain strings."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = [file for file in Path(folder).rglob("*") if file.suffix in (".json", ".jinja")]
        return {file.relative_to(folder).as_posix(): file.read_text(encoding="utf-8") for file in saved}


def from_texts(texts: dict[str, str]) -> TokenizersBackend:
    """The stored pipeline as it is, whatever class it came from, so that no code has to come with it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        for name, text in texts.items():
            file = (folder / name).resolve()
            if not file.is_relative_to(folder):
                raise StagelmError(f"The checkpoint's tokenizer has a file with the invalid name {printable(name)}.")
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8")
        return TokenizersBackend.from_pretrained(folder)
