"""What tells one model from another: every weight, the config and the tokenizer, however they are saved."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open

from stagelm import files, migrations
from stagelm.encoding.storage import open_tokenizer
from stagelm.errors import StagelmError
from stagelm.load_errors import explained

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"]
_TOKENIZER_FILES += ["merges.txt", "added_tokens.json", "special_tokens_map.json"]
_NO_WEIGHT = re.compile(r"(\.(attn|attention)\.(masked_)?bias|position_ids|inv_freq)$")  # older versions saved these
_PLACE = re.compile(r"\.\d+\..*(?=\.)|\.\d+\.")  # versions differ in a name's first parts, and in its last
_CHANGES_NO_ANSWER = re.compile(
    r"_|(torch_)?dtype$|transformers[._]|architectures$|name_or_path$|use_cache$|return_dict$|initializer_range$"
    r"|gradient_checkpointing$|output_(attentions|hidden_states|router_logits)$|id2label$|label2id$"
)
_TEXT = " It's 12345,  CamelCase!\n\n\tÉtude e\u0301 ﬁ x² 日本語 🙂 "


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """It equals any stored text that stands for the same model, and reads no more than it needs to tell.

    Args:
        weight_files: Of the whole model, and of any adapter.
        config_folder: Holds `config.json`.
        tokenizer: Its folder or hub name, and its revision.
        tokenizer_folder: Holds its files.
        more: Digests of whatever else decides the answers.
    """

    weight_files: Sequence[Path]
    config_folder: Path
    tokenizer: tuple[str, str | None]
    tokenizer_folder: Path
    more: Sequence[str] = ()

    @cached_property
    def text(self) -> str:
        """To be stored."""
        return "-".join([self._weights, self._files, *self._meaning])

    def differences(self, stored: str) -> list[str]:
        """Which of weights, config and tokenizer. Files that are unchanged count as the same in any Transformers."""
        if stored.count("-") != 3:
            return [] if migrations.sampled_fingerprint(self.weight_files, self.more) == stored else ["weights"]
        weights, saved, config, tokenizer = stored.split("-")
        is_same = {"weights": weights == self._weights}
        if saved != self._files:
            is_same |= {"config": config == self._meaning[0], "tokenizer": tokenizer == self._meaning[1]}
        return [part for part in is_same if not is_same[part]]

    def __eq__(self, other: object) -> bool:
        text = other.text if isinstance(other, Fingerprint) else other
        return isinstance(text, str) and not self.differences(text)

    @cached_property
    def _weights(self) -> str:
        return files.digest([of_weights(self.weight_files), *self.more])

    @cached_property
    def _files(self) -> str:
        paths = [self.config_folder / "config.json", *(self.tokenizer_folder / name for name in _TOKENIZER_FILES)]
        return files.digest({path.name: files.checksum(path) for path in paths if path.is_file()})

    @cached_property
    def _meaning(self) -> list[str]:
        key = ["meaning", self._files, str(self.tokenizer_folder), transformers.__version__]
        return files.remembered(key, lambda: [_of_config(self.config_folder), self._of_tokenizer()])

    def _of_tokenizer(self) -> str:
        """Versions write one pipeline in several ways, so that counts by what it does."""
        try:
            tokenizer = open_tokenizer(*self.tokenizer, trust_remote_code=False)
        except StagelmError:  # it has none, or one that needs code of its own
            return self._files
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges")
        return files.digest([tokenizer.get_vocab(), merges, tokenizer.encode(_TEXT), tokenizer.eos_token_id])


class Expected:
    """The model that a run depends on. It and what the run has stored of it may come in either order."""

    def __init__(self) -> None:
        self.text: str | None = None
        self._live: Fingerprint | None = None

    def differences(self, seen: Fingerprint | str | None) -> list[str]:
        """From what it was shown before."""
        if isinstance(seen, Fingerprint):
            found = seen.differences(self.text) if self.text else []
            self._live, self.text = seen, seen.text
            return found
        if self._live and seen:
            return self._live.differences(seen)
        self.text = seen or self.text
        return []


def described(differences: Sequence[str]) -> str:
    return " and ".join("other weights" if part == "weights" else f"another {part}" for part in differences)


def of_weights(paths: Sequence[Path]) -> str:
    """The same however they are split into files, and whether or not a tied head is stored."""
    found = (files.until_changed(path, "weights", partial(_digests, path)) for path in paths)
    return files.digest(sorted({digest for digests in found for digest in digests}))


def _digests(path: Path) -> list[str]:
    digests = []
    with explained("weights", path), safe_open(path, "pt") as stored:
        for name in (name for name in stored.keys() if not _NO_WEIGHT.search(name)):  # noqa: SIM118
            weight, place = stored.get_tensor(name), _PLACE.search(name)
            digests.append(f"{place and place[0]} {list(weight.shape)} {files.fast_hash(_narrowest(weight))}")
    return digests


def _narrowest(weight: torch.Tensor) -> Any:
    """Its bytes in bf16 if that loses nothing, and else in fp32, so that a copy in a wider type is the same."""
    if weight.dtype == torch.bfloat16 or not weight.is_floating_point():
        return weight.flatten().view(torch.uint8).numpy()
    halves = weight.flatten().float().numpy().view(np.uint16)
    return halves if halves[:128:2].any() or halves[::2].any() else halves[1::2].copy()


def _of_config(folder: Path) -> str:
    """As Transformers reads it, which fills in the defaults and brings older keys up to date."""
    try:
        with explained("model", folder):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    except StagelmError:  # it needs code of its own
        config = files.read_json(folder / "config.json")
    return files.digest(_essence(config))


def _essence(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {str(key): item for key, item in value.items() if item is not None and item is not False}
        return {key: _essence(item) for key, item in kept.items() if not _CHANGES_NO_ANSWER.match(key)}
    if isinstance(value, list | tuple):
        return [_essence(item) for item in value]
    return float(value) if isinstance(value, int | float) else str(value)
