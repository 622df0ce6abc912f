"""From a run, a folder or a hub name to all of a model but its weights.

The way to a loaded model is: `ModelSource` finds the base and chooses a `BackboneAdapter`, whose `load_model` calls
Transformers; `weights` then adds any LoRA weights, and gives the model its type and its device.
"""

import os
import re
import shlex
import tempfile
import weakref
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, TokenizersBackend

from stagelm import files, ranks, user_code
from stagelm.buckets.mirror import local
from stagelm.encoding import storage
from stagelm.errors import StagelmError, UntrustedCodeError, printable
from stagelm.models import bases, checksums, folders
from stagelm.models.adapters.base import BackboneAdapter, context_window
from stagelm.models.adapters.choosing import make_adapter
from stagelm.models.bases import Base
from stagelm.models.fingerprints import Fingerprint
from stagelm.models.folders import LORA_BASE, LORA_CONFIG, LORA_WEIGHTS

Model = str | os.PathLike[str] | torch.nn.Module

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def absolute_name(name: str | os.PathLike[str], revision: str | None = None) -> str:
    """A folder's absolute path, or else the hub name."""
    if not Path(name).is_dir():
        return os.fspath(name)
    if revision:
        raise StagelmError(f"revision applies to a model on the hub, but {name} is a folder.")
    return str(Path(name).resolve())


class ModelSource:
    """Where a model is stored. Only its record is read at once; all else is loaded when it is asked for.

    Args:
        name: A run or a model folder. Text that names no folder is looked for on the hub; a `Path` never is.
        revision: For a name on the hub.
        backbone_adapter: auto takes the one that the model was trained with, or else one that suits its type.
        trust_remote_code: Run the Python code that comes with the model or its base.
        base: For LoRA weights: where their base is now, if it has moved apart from them.
    """

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        backbone_adapter: str = "auto",
        trust_remote_code: bool = False,
        base: str | Path | None = None,
    ) -> None:
        is_local = isinstance(name, Path) or Path(name).is_absolute() or Path(name).is_dir()
        self.folder = folders.model_folder(Path(name)) if is_local else None
        self.record = folders.read_record(self.folder) if self.folder else {}
        self.is_onnx = "onnx" in self.record
        self.lora_folder = self.folder if self.folder and folders.has_lora(self.folder) else None
        self._name, self._revision, self.trusts_code, self._given_base = str(name), revision, trust_remote_code, base
        is_chosen = backbone_adapter != "auto"
        self._adapter_name = backbone_adapter if is_chosen else self.record.get("backbone_adapter", "auto")
        if base and not self.lora_folder:
            raise StagelmError(f"{name} holds a whole model, and no adapter, so it takes no base.")
        with self.guarded() as guard:
            if self.folder:
                guard.watch(Path(name), trust_remote_code)
                checksums.verify(self.folder, weights=False)

    @classmethod
    def named(cls, model: Any, trust: bool = False, base: str | Path | None = None, adapter: str = "auto") -> Self:
        """As a user names one: only `owner/name`, where no such owner is a folder here, is looked for on the hub.

        A URL is downloaded, so a name that a run has stored must not come here.
        A module in memory is saved as it stands, to a folder that lasts as long as the source.
        """
        if isinstance(model, cls):
            return model
        model, base = local(model), local(base)
        if not isinstance(model, torch.nn.Module):
            is_a_name = isinstance(model, str) and _HUB_NAME.fullmatch(model) and not Path(model).parent.exists()
            return cls(model if is_a_name else Path(model), None, adapter, trust, base)
        module: Any = model
        if not hasattr(module, "network"):
            raise StagelmError(f"The {type(module).__name__} has no weights yet. Fit it, or use load_from_checkpoint.")
        folder, step = tempfile.TemporaryDirectory(), module.history.step
        module.save_model(Path(folder.name, "model"), step, module.history.valid_loss_at(step))
        source = cls(Path(folder.name), None, adapter, trust or module.hparams.get("trust_remote_code"), base)
        weakref.finalize(source, folder.cleanup)
        return source

    def derived(self, folder: Path) -> "ModelSource":
        """A model that was made from this one, and so has any code that this has."""
        return ModelSource(folder, trust_remote_code=self.trusts_code)

    def __str__(self) -> str:
        return self._name

    def guarded(self) -> AbstractContextManager[user_code.Guard]:
        return user_code.opening(self.folder, self.trusts_code)

    @cached_property
    def base(self) -> Base:
        """The whole model: this one, or the one that its LoRA weights were trained on."""
        if not self.lora_folder:
            return Base(str(self.folder)) if self.folder else Base(self._name, self._revision)
        config = files.read_json(self.lora_folder / LORA_CONFIG, "adapter_config")
        if not (config.get(LORA_BASE) or self._given_base):
            raise StagelmError(f"{self.lora_folder / LORA_CONFIG} does not name its base model. Give it with --base.")
        stored = Base(config.get(LORA_BASE) or "", config.get("revision"))
        given = ModelSource(absolute_name(self._given_base)).base if self._given_base else None
        return bases.find(stored, self.record.get("base_fingerprint"), self.lora_folder, given)

    @cached_property
    def adapter(self) -> BackboneAdapter:
        """For a folder with LoRA weights, it loads their base."""
        if "draft" in self.record:
            raise StagelmError(
                f"{self.folder} holds a draft, which is no model by itself. Servers load that folder as it is. To use "
                f"it here: stagelm generate {shlex.quote(self.record['base'])} --draft {shlex.quote(str(self.folder))}"
            )
        if self.is_onnx:
            raise StagelmError(f"{self} is for onnxruntime, as its README.md shows. Here only evaluate takes it.")
        kind = self._adapter_name
        if self.lora_folder and kind == "auto" and not _is_for_a_composite(self.lora_folder):
            kind = "text"
        with self.guarded():
            adapter = make_adapter(kind, self.base.name, self.base.revision, self._may_run_code(self.base))
        adapter.media_options = self.record.get("media_options") or {}
        return adapter

    def _may_run_code(self, model: Base) -> bool:
        """Where a run's stored settings ask for it, the user must have agreed to that very code before."""
        classes = model.remote_code() if self.trusts_code else []
        with self.guarded() as guard:
            is_granted = guard.is_granted(self.trusts_code)
        if not classes:
            return self.trusts_code and is_granted
        folder = Path(model.name) if Path(model.name).is_dir() else None
        commit = None if folder else model.commit()
        code = [classes, list(map(user_code.identity, sorted(folder.rglob("*.py")))) if folder else model.name, commit]
        if is_granted:
            user_code.accept(code)
        elif not user_code.is_accepted(code):
            listed = ", ".join(classes)
            raise UntrustedCodeError(printable(f"The run asks to execute the code of {model.name} ({listed}).", 600))
        return True

    def pin_revision(self, commit: str | None = None) -> str | None:
        """Hold a base on the hub at one commit, since a branch may move during a run. All ranks call this together."""
        adapter = ranks.first_then_rest(lambda: self.adapter)
        if not Path(adapter.base).is_dir():
            adapter.revision = ranks.on_first(Base(adapter.base, commit or adapter.revision).commit)
        return adapter.revision

    @cached_property
    def tokenizer(self) -> TokenizersBackend:
        """With a chat template. A result keeps the one it was trained with; a PEFT folder may use its base's."""
        if self.folder and (self.folder / "tokenizer.json").exists() and (self.lora_folder or self.record):
            tokenizer = storage.load_tokenizer(self.folder, None, self._may_run_code(Base(str(self.folder))))
        elif self.record and not self.record.get("tokenizer", True):
            raise StagelmError(
                f"{self.folder} was trained on token ids alone, so it has no tokenizer to read text with."
            )
        else:
            tokenizer = self.adapter.load_tokenizer()
        if self._adapter_name != "encoder":
            storage.set_template(tokenizer, None)
        return tokenizer

    @cached_property
    def context(self) -> int | None:
        return context_window(self.adapter.load_config())

    def config(self) -> PreTrainedConfig:
        """Of the model as it will be loaded: an adapter's new tokens may have outgrown its base."""
        config = self.adapter.load_config()
        if self.lora_folder:
            text = config.get_text_config()
            text.vocab_size = max(text.vocab_size, len(self.tokenizer))
        return config

    def fingerprint(self) -> Fingerprint:
        """Of the base and any LoRA weights together."""
        base, folder = self.adapter.stored, self.lora_folder
        whole = Fingerprint(base.weight_files(), base.folder(), (base.name, base.revision), base.folder())
        if not folder:
            return whole
        lora = files.read_json(folder / LORA_CONFIG)
        scale = files.digest([lora.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")])
        if (folder / "tokenizer.json").exists():
            whole = replace(whole, tokenizer=(str(folder), None), tokenizer_folder=folder)
        return replace(whole, weight_files=[*whole.weight_files, folder / LORA_WEIGHTS], more=[scale])


def _is_for_a_composite(folder: Path) -> bool:
    """An adapter from elsewhere may have been trained on a multimodal model's text part, loaded alone."""
    with suppress(OSError, SafetensorError), safe_open(folder / LORA_WEIGHTS, "pt") as weights:
        return any(".language_model." in name or ".text_model." in name for name in weights.keys())  # noqa: SIM118
    return False
