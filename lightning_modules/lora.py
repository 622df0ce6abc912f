"""A pretrained decoder, fine-tuned with LoRA or in full."""

import logging
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel, TokenizersBackend

from stagelm import checkpoints, ranks, result
from stagelm.backbones import BackboneAdapter, Capabilities, loading, vocabulary
from stagelm.backbones.adapter import adapter_class
from stagelm.batch import Batch
from stagelm.contracts import Corpus
from stagelm.errors import StagelmError, at_least
from stagelm.lightning_modules.answering import Answering
from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.loss import next_token_outcome
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.lightning_modules.tallies import Outcome

log = logging.getLogger(__name__)

_DEFAULT_SHAPE = {"lora_rank": 16, "lora_alpha": 32, "lora_targets": "all"}


class LoraLM(Answering, BaseModule):
    """A Hugging Face decoder with a PEFT adapter. Its checkpoints hold the trained weights only.

    Args:
        base: A hub name, a model folder or a run folder. If it holds an adapter, that is trained further.
        revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        lora_rank: 0 trains all weights, with no adapter.
        lora_alpha: The adapter's output is scaled by this over the rank.
        lora_dropout: On the adapter's input.
        lora_targets: all, dense, attn or qv; or a list of layer names.
        special_tokens: Tokens to add, such as a chat template's markers. Their rows are trained and saved.
        backbone_adapter: auto, text, or your own subclass of BackboneAdapter as module:Class.
        dtype: Of the frozen weights. auto follows the trainer's precision.
        attention: A Transformers attention implementation, used with padded rows. Left out: prefix trees if possible.
        trust_remote_code: Run the Python code that comes with the base.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our own kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its rate.
    """

    kind = "LoraLM"
    capabilities: Capabilities

    def __init__(
        self,
        base: str,
        revision: str | None = None,
        lora_rank: int = 16,
        lora_alpha: float = 32,
        lora_dropout: float = 0.05,
        lora_targets: str | list[str] = "all",
        special_tokens: list[str] | None = None,
        backbone_adapter: str = "auto",
        dtype: Literal["auto", "float32", "bfloat16"] = "auto",
        attention: str | None = None,
        trust_remote_code: bool = False,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        activation_checkpointing: bool = False,
        compile: bool = False,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(optimizer, weight_decay, betas)
        at_least(0, lora_rank=lora_rank, lora_alpha=lora_alpha)
        if not 0 <= lora_dropout < 1:
            raise StagelmError(f"lora_dropout must be from 0 to below 1, but is {lora_dropout}.")
        if lora_rank == 0 and dtype == "bfloat16":
            raise StagelmError("With lora_rank 0 all weights are trained, in float32, so dtype cannot be bfloat16.")
        adapter_class(backbone_adapter)
        base = str(Path(base).resolve() if Path(base).is_dir() else base)
        if revision and Path(base).is_dir():
            raise StagelmError(f"revision applies to a model on the hub, but {base} is a folder.")
        self.save_hyperparameters(ignore="optimizer", logger=False)
        self._source, self._commit = base, revision
        self._new_ids: list[int] = []
        self._is_result = False

    @cached_property
    def _folder(self) -> Path | None:
        return result.model_folder(Path(self._source)) if Path(self._source).is_absolute() else None

    @cached_property
    def _adapter(self) -> BackboneAdapter:
        name, trust = self.hparams["backbone_adapter"], self.hparams["trust_remote_code"]
        adapter = result.adapter_of(self._folder, trust, name) if self._folder else None
        adapter = adapter or adapter_class(name)(self._source, self._commit, trust)
        if not Path(adapter.base).is_dir():  # a branch may move while the run is under way
            pinned = self._commit if self._folder and self._commit else adapter.revision
            adapter.revision = ranks.on_first(lambda: loading.commit_of(adapter.base, pinned))
        return adapter

    @property
    def _core(self) -> Any:
        """The Transformers model, within the PEFT one."""
        return self.network.get_base_model() if isinstance(self.network, PeftModel) else self.network

    def prepare_tokenizer(self, corpus: Corpus | None = None) -> TokenizersBackend:
        if self.tokenizer is None:
            adapter, folder = self._adapter, self._folder
            self.tokenizer = ranks.first_then_rest(
                lambda: result.load_tokenizer(folder, adapter.trust_remote_code) if folder else adapter.load_tokenizer()
            )
            self._new_ids = vocabulary.add_special_tokens(self.tokenizer, self.hparams["special_tokens"] or ())
        return self.tokenizer

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        state = checkpoint[checkpoints.STATE]
        if hasattr(self, "network") and state["revision"] != self._adapter.revision:
            raise StagelmError(f"The checkpoint is of revision {state['revision']} of the base. Set revision to that.")
        self._commit, self._new_ids = state["revision"], state["new_ids"]

    def restore_result(self, folder: Path) -> None:
        """Begin with the tokenizer and the weights of a `RUN/model`."""
        self._source, self._commit, self._is_result = str(folder.resolve()), None, True

    def build(self) -> None:
        """Weights stay as they are stored, which maps them from disk, until `settle` takes them block by block."""
        adapter, rank = self._adapter, self.hparams["lora_rank"]
        model: Any = ranks.first_then_rest(lambda: adapter.load_model(attention=self.hparams["attention"]))
        self.capabilities = adapter.probe(model, try_trees=self.hparams["attention"] is None)
        self.takes_trees = self.capabilities.tree_batches
        self.check_context(self.capabilities.context_window)
        known = len(self.tokenizer) - len(self._new_ids)
        if self.hparams["activation_checkpointing"]:
            model.activation_checkpointing_enable({"use_reentrant": False})
        if self._folder and result.is_lora(self._folder):
            if rank:
                self.network = self._continued(result.attach_lora(model, self._folder, known, trainable=True))
                return
            loading.cast(model, model.parameters(), torch.float32)
            model = result.attach_lora(model, self._folder, known).merge_and_unload()
        tables = adapter.make_room(model, self._new_ids, known)
        if rank == 0:
            model.requires_grad_(False)  # a composite's other parts, which text never reaches
            adapter.decoder(model).requires_grad_(True)
            model.get_output_embeddings().requires_grad_(True)
        self.network = self._with_new_lora(model, tables) if rank else model

    def _with_new_lora(self, model: PreTrainedModel, tables: list[str]) -> nn.Module:
        config = LoraConfig(
            task_type="CAUSAL_LM" if loading.is_causal_lm(model.config) else None,
            r=self.hparams["lora_rank"],
            lora_alpha=self.hparams["lora_alpha"],
            lora_dropout=self.hparams["lora_dropout"],
            target_modules=self._adapter.lora_targets(model, self.hparams["lora_targets"]),
            trainable_token_indices=dict.fromkeys(tables, self._new_ids) or None,
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        )
        return get_peft_model(model, config, revision=self._adapter.revision)

    def _continued(self, lora: PeftModel) -> PeftModel:
        """An adapter keeps the shape that it has, so a setting that asks for another is an error."""
        config: Any = lora.peft_config["default"]
        if not isinstance(config, LoraConfig):
            raise StagelmError(f"{self._source} holds a {config.peft_type} adapter, not LoRA.")
        layers = {name: module for name, module in lora.get_base_model().named_modules() if hasattr(module, "lora_A")}
        own = {"lora_rank": config.r, "lora_alpha": config.lora_alpha}
        asked = [name for name, usual in _DEFAULT_SHAPE.items() if self.hparams[name] not in (usual, own.get(name))]
        if not self._is_result and (asked := asked + ["special_tokens"] * bool(self._new_ids)):
            raise StagelmError(
                f"{self._source} holds an adapter, which is trained further as it is, so {' and '.join(asked)} cannot "
                "be set. For a new adapter on top of it, use `stagelm export --format merged` as the base."
            )
        config.lora_dropout = self.hparams["lora_dropout"]
        for layer in layers.values():
            layer.lora_dropout["default"] = nn.Dropout(config.lora_dropout)
        if not self._is_result:
            log.info(f"Training the adapter in {self._source} further: rank {config.r}, on {len(layers)} layers")
        return lora

    def blocks(self) -> Iterable[nn.Module]:
        return self._adapter.blocks(self._core)

    def settle(self, block: nn.Module) -> None:
        mixed = self._trainer is not None and str(self.trainer.precision).startswith("bf16")
        wanted = self.hparams["dtype"]
        frozen = torch.bfloat16 if wanted == "bfloat16" or (wanted == "auto" and mixed) else torch.float32
        loading.cast(self._core, (weight for weight in block.parameters() if weight.requires_grad), torch.float32)
        loading.cast(self._core, (weight for weight in block.parameters() if not weight.requires_grad), frozen)

    def forward(self, batch: Batch) -> Outcome:
        core, adapter = self._core, self._adapter
        weights, vocab_size = core.get_output_embeddings().parameters(), core.config.get_text_config().vocab_size
        hidden = adapter.hidden_states(core, batch)
        return next_token_outcome(hidden, lambda states: adapter.logits(core, states), weights, vocab_size, batch)

    def _frozen_names(self) -> set[str]:
        """With an adapter, all that comes from the base."""
        if not isinstance(self.network, PeftModel):
            return set()
        trained = {name for name, weight in self.named_parameters(remove_duplicate=False) if weight.requires_grad}
        return super().state_dict().keys() - trained

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        frozen = self._frozen_names()
        return {name: value for name, value in super().state_dict(*args, **kwargs).items() if name not in frozen}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict and (differing := sorted(self.state_dict().keys() ^ state_dict.keys())):
            raise StagelmError(f"The checkpoint has other trained weights than this model, such as {differing[0]}.")
        unmatched = super().load_state_dict(state_dict, strict=False, assign=assign)
        frozen = self._frozen_names()
        return unmatched._replace(missing_keys=[name for name in unmatched.missing_keys if name not in frozen])

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        """Called on all ranks, since sharded weights are gathered."""
        options: dict[str, Any] = {"state_dict": checkpoints.full_state(self, "network.")}
        base, revision = self._adapter.base, self._adapter.revision
        method = "LoRA on" if isinstance(self.network, PeftModel) else "fully fine-tuned from"
        origin = f"{method} {base}" + (f" at {revision}" if revision else "")
        record = self.record(origin, base, step, valid_loss) | {"base": base, "revision": revision}
        adapter = type(self._adapter)
        record["backbone_adapter"] = (
            "text" if adapter is BackboneAdapter else f"{adapter.__module__}:{adapter.__name__}"
        )
        if isinstance(self.network, PeftModel):
            options["save_embedding_layers"] = False  # of a grown table, only the new rows are saved
        self._core.generation_config = self.generation_config()
        ranks.on_first(lambda: result.save(folder, self.network, self.tokenizer, record, **options))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        base = {"base": self._adapter.base, "revision": self._adapter.revision, "new_ids": self._new_ids}
        checkpoint[checkpoints.STATE] |= base
