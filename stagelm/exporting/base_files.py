"""What a merged model takes over from its base as it is, since other programs expect those very files.

Transformers saves a tokenizer and a config again in a form of its own, and loads no layer that it does not use.
"""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, TokenizersBackend

from stagelm import files
from stagelm.encoding import storage
from stagelm.errors import StagelmError
from stagelm.models.adapters.base import USUAL_OUTPUTS
from stagelm.models.lineage import LICENCE_FILES, first_base
from stagelm.models.source import ModelSource

log = logging.getLogger(__name__)

_VOCABULARY = ("tokenizer.model", "vocab.json", "merges.txt")
_SETTINGS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_OTHERS = (*LICENCE_FILES, "NOTICE", "preprocessor_config.json", "processor_config.json")
_MAY_DIFFER = re.compile(r"_|(torch_)?dtype|transformers_version|quantization_config|vocab_size|use_cache")


class BaseFiles:
    """Those of the model that training first began with, through any runs in between.

    That may be gone, or have changed since. So its files are taken only where they say what `model` does.
    """

    def __init__(self, source: ModelSource, model: PreTrainedModel) -> None:
        self._source, self._model, self._base = source, model, first_base(source.base)
        self._config: dict[str, Any] = {}
        self._tokenizer: TokenizersBackend | None = None
        adapter = type(source.adapter)(self._base.name, self._base.revision, source.adapter.trust_remote_code)
        try:
            self._tokenizer, file = adapter.load_tokenizer(), self._file("config.json")
            if file and _shape(adapter.load_config().to_dict()) == _shape(model.config.to_dict()):
                self._config = files.read_json(file)
        except StagelmError as error:
            log.warning(
                f"The export gets config and tokenizer files as Transformers saves them, not the base's. {error}"
            )

    def _file(self, name: str) -> Path | None:
        with suppress(OSError, ValueError):
            return self._base.file(name)
        return None

    def unused_weights(self) -> dict[str, Tensor]:
        """Such as the layers that predict several tokens, which the config names."""
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        pattern = "|".join(names for names in ignored if re.search("mtp|layers", names))
        if not pattern or not self._config or "quantization_config" in self._config:
            return {}
        weights: dict[str, Tensor] = {}
        for path in self._base.weight_files():
            with safe_open(path, "pt") as stored:
                weights |= {name: stored.get_tensor(name) for name in filter(re.compile(pattern).search, stored.keys())}
        return {name: weights[name] for name in weights.keys() - self._model.state_dict().keys()}

    def put_into(self, folder: Path) -> None:
        """Over what Transformers has saved there."""
        if self._config:
            self._write_config(folder / "config.json")
            self._copy(folder, [name for name in _OTHERS if not (folder / name).exists()])
        tokenizer, settings = self._source.tokenizer, folder / "tokenizer_config.json"
        if self._tokenizer is None or storage.has_fixed_regex(self._tokenizer):
            return
        if _pipeline(tokenizer) != _pipeline(self._tokenizer):
            return
        self._copy(folder, _VOCABULARY)
        if _additions(tokenizer) == _additions(self._tokenizer):
            self._copy(folder, _SETTINGS)
        else:  # for the programs that read tokenizer.model, or go by the name of the class
            added, original = tokenizer.added_tokens_decoder, self._file(settings.name)
            files.write_json(folder / "added_tokens.json", {token.content: i for i, token in added.items()})
            stored = files.read_json(original) if original else {}
            named = {key: value for key, value in stored.items() if key == "tokenizer_class"}
            listed = {"added_tokens_decoder": {str(i): token.__getstate__() for i, token in added.items()}}
            files.write_json(settings, files.read_json(settings) | named | listed)
        _put_template(settings, tokenizer.chat_template)

    def _copy(self, folder: Path, names: Sequence[str]) -> None:
        for name in names:
            file = self._file(name)
            if file:
                shutil.copyfile(file, folder / name)

    def _write_config(self, path: Path) -> None:
        """The base's, with the type of the weights and the size of the vocabulary as they are now."""
        config, dtype = deepcopy(self._config), files.read_json(path)["dtype"]
        config.pop("quantization_config", None)
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part |= {name: dtype for name in ("dtype", "torch_dtype") if name in part}
            part |= {name: value for name, value in USUAL_OUTPUTS.items() if name in part}
        sizes = vars(self._model.config.get_text_config()).items()
        config.get("text_config", config).update({name: size for name, size in sizes if name.startswith("vocab_size")})
        files.write_json(path, config)


def _shape(config: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if not _MAY_DIFFER.match(str(name))}
    return {name: _shape(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _pipeline(tokenizer: TokenizersBackend) -> list[Any]:
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    return [spec[name] for name in ("normalizer", "pre_tokenizer", "model")]


def _additions(tokenizer: TokenizersBackend) -> list[Any]:
    return [tokenizer.added_tokens_decoder, tokenizer.special_tokens_map, storage.user_tokens(tokenizer)]


def _put_template(path: Path, template: Any) -> None:
    """llama.cpp prefers the one in this file to chat_template.jinja."""
    settings = files.read_json(path)
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if settings.get("chat_template", template) != template:
        files.write_json(path, settings | {"chat_template": template})
