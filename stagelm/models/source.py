"""The one way from a run, a model folder or a hub name to a tokenizer and a loaded model."""

import shlex
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from stagelm import files, kernels, ranks, user_code
from stagelm.backbones import BackboneAdapter, loading
from stagelm.backbones.adapter import context_window
from stagelm.backbones.choosing import make_adapter
from stagelm.backbones.vocabulary import keep_tables_own_forward
from stagelm.errors import StagelmError, UntrustedCodeError, printable
from stagelm.kernels.packed import import_bitsandbytes
from stagelm.load_errors import explained
from stagelm.models import bases, checksums, dtypes, folders
from stagelm.models.bases import Base
from stagelm.models.folders import LORA_BASE, LORA_CONFIG, LORA_WEIGHTS
from stagelm.models.placement import Spread
from stagelm.models.stopping import declared_stop_ids
from stagelm.tokenization import storage


def absolute_name(name: str | Path, revision: str | None = None) -> str:
    """A folder's absolute path, or else the hub name."""
    if not Path(name).is_dir():
        return str(name)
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
        self.lora_folder = self.folder if self.folder and folders.has_lora(self.folder) else None
        self._name, self._revision, self._trust, self._given_base = str(name), revision, trust_remote_code, base
        self._adapter_name = (
            self.record.get("backbone_adapter", "auto") if backbone_adapter == "auto" else backbone_adapter
        )
        if base and not self.lora_folder:
            raise StagelmError(f"{name} holds a whole model, and no adapter, so it takes no base.")
        with self._guarded() as guard:
            if self.folder:
                guard.watch(Path(name), trust_remote_code)
                checksums.verify(self.folder, weights=False)

    @property
    def run(self) -> Path | None:
        """The run whose result it is."""
        parent = self.folder.resolve().parent if self.folder and self.folder.resolve().name == "model" else None
        return parent if parent and self.record and (parent / "history.json").is_file() else None

    def _guarded(self) -> AbstractContextManager[user_code.Guard]:
        return user_code.opening(self.folder, self._trust)

    @cached_property
    def base(self) -> Base:
        """The whole model: this one, or the one that its LoRA weights were trained on."""
        if not self.lora_folder:
            return Base(str(self.folder)) if self.folder else Base(self._name, self._revision)
        config = files.read_object(self.lora_folder / LORA_CONFIG, {}, {LORA_BASE: str | None, "revision": str | None})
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
        kind = self._adapter_name
        if self.lora_folder and kind == "auto" and not _is_for_a_composite(self.lora_folder):
            kind = "text"
        with self._guarded():
            adapter = make_adapter(kind, self.base.name, self.base.revision, self._may_run_code(self.base))
        adapter.media_options = self.record.get("media_options") or {}
        return adapter

    def _may_run_code(self, model: Base) -> bool:
        """Where a run's own settings ask for it, the user must have agreed to that very code before."""
        classes = loading.own_code(model.name, model.revision) if self._trust else []
        with self._guarded() as guard:
            is_granted = guard.is_granted(self._trust)
        if not classes:
            return self._trust and is_granted
        folder = Path(model.name) if Path(model.name).is_dir() else None
        commit = None if folder else loading.commit_of(model.name, model.revision)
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
            adapter.revision = ranks.on_first(lambda: loading.commit_of(adapter.base, commit or adapter.revision))
        return adapter.revision

    @cached_property
    def tokenizer(self) -> TokenizersBackend:
        """With a chat template. A result has its own as it was trained; a PEFT folder may leave it to its base."""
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

    def load_model(self, dtype: torch.dtype | None = None, **options: Any) -> PreTrainedModel:
        """Without any LoRA weights."""
        adapter = self.adapter
        for folder in filter(None, {self.lora_folder, Path(adapter.base)}):
            checksums.verify(folder, weights=True)
        checksums.verify(Path(adapter.base), weights=False)
        with self._guarded():
            return adapter.load_model(dtype, **options)

    def load_for_inference(
        self, device: str | None, dtype: str = "auto", spread: Spread | None = None
    ) -> PreTrainedModel:
        """The dtype auto is fp32 on a CPU, and else as stored."""
        device = "cpu" if spread else device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            place = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise StagelmError(f"The device {device} cannot be used: {printable(str(error), 100)}") from error
        dtypes.check(dtype)
        frozen, on_cpu = dtypes.Frozen.for_decoding(dtype, place), device == "cpu" and not spread
        if frozen.is_packed and spread:
            raise StagelmError(f"The dtype {dtype} needs one device, such as cpu or cuda:0. It cannot be spread.")
        is_wide = on_cpu if dtype == "auto" else dtype == "float32"
        model: Any = self.load_model(
            torch.float32 if is_wide else None, device_map="cpu" if frozen.is_packed else device
        )
        if self.lora_folder:
            lora: Any = self.attach_lora(model, len(self.tokenizer))
            # In 16 bits, much of a small change would be rounded away as it is added.
            with explained("adapter", self.lora_folder):
                for block in self.adapter.blocks(model.requires_grad_(False)) if dtype != "auto" else ():
                    frozen.merge_and_pack(block)
                is_merged = model.dtype == torch.float32 or dtype != "auto"
                model = lora.merge_and_unload() if is_merged else lora.get_base_model()
        if dtype != "auto":
            frozen.convert(model.requires_grad_(False), self.adapter.blocks(model))
        if spread:
            return spread.place(model.eval())
        if on_cpu:
            kernels.speed_up_linear_layers(model)
        return (model.to(place) if frozen.is_packed else model).eval()

    def load_frozen(self, device: torch.device, frozen: dtypes.Frozen) -> PreTrainedModel:
        """To run on training batches, as a teacher, a reference or the target of a draft."""
        model: Any = self.load_model(None if frozen.is_packed else frozen.dtype)
        if self.lora_folder:
            model = self.attach_lora(model, len(self.tokenizer)).get_base_model()
        self.adapter.probe(model.eval().requires_grad_(False))
        if device.type == "cpu":
            kernels.speed_up(model)
        if frozen.is_packed:
            frozen.convert(model, self.adapter.blocks(model))
        return model.to(device)

    def attach_lora(self, model: Any, tokens: int, trainable: bool = False) -> PeftModel:
        """`tokens` is the size of the adapter's tokenizer, which may have outgrown the base."""
        folder = self.lora_folder
        if folder is None or not (folder / LORA_WEIGHTS).is_file():
            raise StagelmError(f"{self.folder} has no {LORA_WEIGHTS}.")
        if tokens > model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        import_bitsandbytes()
        with self._guarded(), explained("adapter", folder):
            try:
                lora = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device="cpu")
            except (RuntimeError, ValueError) as error:
                cause = printable(str(error), 300)
                raise StagelmError(f"The adapter in {folder} does not fit its base: {cause}") from error
        keep_tables_own_forward(lora)
        if (folder / "generation_config.json").is_file():
            with explained("generation config of", folder):
                of_base, model.generation_config = declared_stop_ids(model), GenerationConfig.from_pretrained(folder)
                model.generation_config.eos_token_id = sorted(of_base | declared_stop_ids(model))
        return lora

    def base_fingerprint(self) -> str | None:
        return Base(self.adapter.base, self.adapter.revision).fingerprint()

    def fingerprint(self) -> str:
        """Of the base and any LoRA weights together."""
        paths = loading.weight_files(self.adapter.base, self.adapter.revision)
        if not self.lora_folder:
            return bases.fingerprint(paths)
        lora = files.read_json(self.lora_folder / LORA_CONFIG)
        scale = files.digest([lora.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")])
        return bases.fingerprint([*paths, self.lora_folder / LORA_WEIGHTS], scale)


def _is_for_a_composite(folder: Path) -> bool:
    """An adapter from elsewhere may have been trained on a multimodal model's text part, loaded alone."""
    with suppress(OSError, SafetensorError), safe_open(folder / LORA_WEIGHTS, "pt") as weights:
        return any(".language_model." in name or ".text_model." in name for name in weights.keys())  # noqa: SIM118
    return False
