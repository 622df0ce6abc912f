"""A pretrained decoder as a module's backbone, with LoRA or trained in full."""

import logging
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel, TokenizersBackend
from transformers.pytorch_utils import Conv1D

from stagelm import ranks
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.training import Corpus
from stagelm.errors import StagelmError, at_least, printable
from stagelm.kernels.packed import import_bitsandbytes
from stagelm.media import TYPES
from stagelm.models import dtypes, folders, stopping
from stagelm.models.adapters import choosing, probes, vocabulary
from stagelm.models.adapters.base import BackboneAdapter, is_loaded_as_causal_lm
from stagelm.models.adapters.encoder import is_encoder
from stagelm.models.backbone import Backbone
from stagelm.models.bases import OtherBaseError
from stagelm.models.dtypes import Frozen, FrozenType
from stagelm.models.fingerprints import Expected, Fingerprint
from stagelm.models.source import ModelSource, absolute_name
from stagelm.models.weights import attach_lora, load_base

log = logging.getLogger(__name__)

MediaOptions = dict[str, dict[str, Any]] | None


@dataclass(eq=False)
class Pretrained(Backbone):
    """A model from the hub, a folder or a run. `LoraLM` and its subclasses take the same settings.

    Args:
        base: A hub name, a model folder or a run folder. If it holds an adapter, that is trained further.
        revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        lora_rank: 0 trains all weights, with no adapter.
        lora_alpha: The adapter's output is scaled by this over the rank.
        lora_dropout: On the adapter's input.
        lora_targets: all, dense, attn or qv; or a list of layer names.
        use_rslora: Scale the adapter's output by lora_alpha over the root of the rank.
        use_dora: Learn the length of each row of a weight apart from its direction. A step is several times slower.
        lora_plus_ratio: The adapter's second matrix learns this many times as fast as its first.
        special_tokens: Tokens to add, such as a template's markers or <CALL>. Their rows are trained and saved.
        router_loss_weight: Of the balancing loss of a mixture of experts. auto is the one in the model's config.
        backbone_adapter: auto, text, vision, or your subclass of BackboneAdapter as module:Class.
        media_options: Arguments for the processors of image, video and audio, as in {video: {num_frames: 16}}.
        dtype: Of the frozen weights. auto follows the trainer's precision; int8, nf4 and float16 take less memory.
        attention: A Transformers attention implementation, used with padded rows. Left out: prefix trees if possible.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        trust_remote_code: Run the Python code that comes with the base.
    """

    base: str
    _: KW_ONLY
    revision: str | None = None
    lora_rank: int = 16
    lora_alpha: float = 32
    lora_dropout: float = 0.05
    lora_targets: str | list[str] = "all"
    special_tokens: list[str] | None = None
    backbone_adapter: str = "auto"
    media_options: MediaOptions = None
    dtype: FrozenType = "auto"
    attention: str | None = None
    trust_remote_code: bool = False
    activation_checkpointing: bool = False
    use_rslora: bool = False
    use_dora: bool = False
    lora_plus_ratio: float | None = None
    router_loss_weight: float | Literal["auto"] = "auto"

    usual_length = 1024

    def __post_init__(self) -> None:
        super().__init__()
        at_least(0, lora_rank=self.lora_rank, lora_alpha=self.lora_alpha)
        if not 0 <= self.lora_dropout < 1:
            raise StagelmError(f"lora_dropout must be from 0 to below 1, but is {self.lora_dropout}.")
        dtypes.check(self.dtype)
        if self.lora_rank == 0 and self.dtype not in ("auto", "float32"):
            raise StagelmError(
                f"With lora_rank 0 all weights are trained, in float32, so dtype cannot be {self.dtype}."
            )
        at_least(1, lora_plus_ratio=self.lora_plus_ratio)
        for name in ("use_rslora", "use_dora", "lora_plus_ratio"):
            if self.lora_rank == 0 and getattr(self, name):
                raise StagelmError(f"With lora_rank 0 there is no adapter, so {name} cannot be set.")
        if self.router_loss_weight != "auto":
            at_least(0, router_loss_weight=self.router_loss_weight)
        if self.backbone_adapter != "auto":
            choosing.adapter_class(self.backbone_adapter)
        unknown = sorted((self.media_options or {}).keys() - set(TYPES))
        if unknown:
            raise StagelmError(f"media_options has the key {unknown[0]}; its keys are image, video and audio.")
        self.base = absolute_name(self.base, self.revision)
        self._new_ids: list[int] = []
        self._marker_ids: list[int] | None = None  # those of the chat template that the base never learned
        self._is_result = self._is_built = False
        self._moved_base: str | None = None  # of a result that is read
        self._expected = Expected()  # the base
        self.writes_text = self.trains_markers = True
        self.replays_routing = self.is_the_reference = False
        self.routing_shape: tuple[int, int, int] | None = None  # layers, experts a token, and experts

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def open_base(self) -> ModelSource:
        """Anew, and so with a separate tokenizer and adapter. All ranks call this together."""
        source = self._open(self.backbone_adapter)
        if is_encoder(source.adapter.load_config()):
            raise StagelmError(f"{self.base} is an encoder, which writes no text. Use it with the recipe classifier.")
        return source

    def _open(self, backbone_adapter: str) -> ModelSource:
        source = ModelSource(self.base, self.revision, backbone_adapter, self.trust_remote_code, self._moved_base)
        self.revision = source.pin_revision(self.revision)
        source.adapter.media_options = self.media_options or source.adapter.media_options
        return source

    @property
    def result_record(self) -> folders.Record:
        """Empty unless it is a result that is being measured."""
        return self.source.record if self._is_result else {}

    @cached_property
    def source(self) -> ModelSource:
        return self.open_base()

    @property
    def adapter(self) -> BackboneAdapter:
        return self.source.adapter

    @property
    def declared_context(self) -> int | None:
        return self.source.context

    @property
    def hidden_size(self) -> int:
        return self.source.config().get_text_config().hidden_size

    @property
    def num_layers(self) -> int:
        return self.source.config().get_text_config().num_hidden_layers

    @property
    def lora_scale(self) -> float | None:
        """How far a step moves the adapter's output, as a multiple of the usual. None without an adapter."""
        by_rank = self.lora_rank**0.5 if self.use_rslora else 1
        scale = self.lora_alpha / Pretrained.lora_alpha * by_rank * (self.lora_plus_ratio or 1)
        return scale if self.lora_rank else None

    def load_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend:
        source = self.source
        tokenizer = ranks.first_then_rest(lambda: source.tokenizer)
        self._new_ids = self.add_tokens(tokenizer)
        return tokenizer

    def add_tokens(self, tokenizer: TokenizersBackend) -> list[int]:
        """Returns the ids that are new."""
        return vocabulary.add_special_tokens(tokenizer, self.special_tokens or ())

    def trained_rows(self, model: PreTrainedModel, tables: list[str]) -> dict[str, list[int]]:
        """For each of the token tables, the rows that are trained beside a new adapter."""
        ids = sorted({*self._new_ids, *(self._marker_ids or ())})
        return dict.fromkeys(tables, ids) if ids else {}

    def build(self, max_length: int | None) -> nn.Module:
        """Weights stay as they are stored, which maps them from disk, until `materialize` takes them block by block.

        The probes run on the CPU, so an attention that needs a GPU is set only after them.
        """
        source, adapter = self.source, self.adapter
        needs_a_gpu = self.attention not in (None, "eager", "sdpa")
        model: Any = ranks.first_then_rest(lambda: load_base(source, attention=None if needs_a_gpu else self.attention))
        ranks.first_then_rest(lambda: self._expect(adapter.stored.fingerprint()))
        self.capabilities = adapter.probe(model, try_trees=self.attention is None)
        self._probe_routers(model)
        self._is_built, self.is_outdated = True, False
        self._as_stored = (
            stopping.as_ids(model.generation_config.eos_token_id if model.can_generate() else None),
            model.get_input_embeddings().weight.shape[0],
        )
        if self.activation_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        network = self._made_trainable(model)
        if needs_a_gpu:
            _set_attention(self.causal_lm(network), str(self.attention))
        return network

    def _made_trainable(self, model: Any) -> nn.Module:
        """With the LoRA weights of the base, with new ones, or with none."""
        assert self.tokenizer is not None
        source, adapter, known = self.source, self.adapter, len(self.tokenizer) - len(self._new_ids)
        if source.lora_folder and self.lora_rank:
            return self._continued(attach_lora(source, model, known, trainable=True))
        if source.lora_folder:
            dtypes.cast(model, model.parameters(), torch.float32)
            model = attach_lora(source, model, known).merge_and_unload()
        tables = adapter.make_room(model, self._new_ids, known)
        self._prepare_markers(model)
        if self.lora_rank:
            return self._with_new_lora(model, tables)
        model.requires_grad_(False)  # a composite's other parts, which text never reaches
        for part in filter(None, (adapter.decoder(model), model.get_output_embeddings())):
            part.requires_grad_(True)
        return model

    def _probe_routers(self, model: PreTrainedModel) -> None:
        wanted, decoder = self.router_loss_weight, self.adapter.decoder(model)
        declared = probes.balancing_weight(model, decoder) if wanted else None
        if wanted and wanted != "auto" and declared is None:
            raise StagelmError(
                f"{self.base} has no balancing loss for routers, or none of Switch Transformer's kind. Leave "
                "router_loss_weight out."
            )
        self.router_loss = (declared if wanted == "auto" else wanted) or 0.0
        self.routing_shape = probes.routing_shape(model, decoder) if self.replays_routing else None
        if self.replays_routing and not self.routing_shape:
            raise StagelmError(f"{self.base} has no routers whose choice can be replayed. Leave replay_routing out.")

    def _expect(self, seen: Fingerprint | str | None) -> None:
        """Without an adapter, a checkpoint holds all the weights that it trains."""
        needs_weights = self.lora_rank or self.is_the_reference
        differences = [part for part in self._expected.differences(seen) if needs_weights or part != "weights"]
        if differences:
            raise OtherBaseError("The checkpoint", self.base, differences)

    @cached_property
    def _chat(self) -> ChatFormat | None:
        """None if there is no template to speak of, or none that works, as may be on a plain loader."""
        with suppress(StagelmError):
            return ChatFormat(self.tokenizer) if self.writes_text and self.tokenizer else None
        return None

    def _prepare_markers(self, model: PreTrainedModel) -> None:
        chat = self._chat if self.trains_markers else None
        if self._marker_ids is None:
            self._marker_ids = ranks.on_first(lambda: stopping.untrained_markers(model, chat)) if chat else []
        if chat and self._marker_ids:
            stopping.copy_known_end(model, chat)
            log.info(f"The base has not learned to end an answer with {chat.end}, so that token's rows are trained too")

    def _with_new_lora(self, model: PreTrainedModel, tables: list[str]) -> nn.Module:
        config = LoraConfig(
            task_type="CAUSAL_LM" if is_loaded_as_causal_lm(model) else None,
            r=self.lora_rank,
            lora_alpha=self.lora_alpha,  # type: ignore[arg-type]
            lora_dropout=self.lora_dropout,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
            target_modules=self.adapter.lora_targets(model, self.lora_targets),
            trainable_token_indices=self.trained_rows(model, tables) or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        import_bitsandbytes()
        lora = get_peft_model(model, config, revision=self.adapter.revision)
        vocabulary.keep_forward_of_tables(lora)
        return lora

    def _continued(self, lora: PeftModel) -> PeftModel:
        """An adapter keeps the shape that it has, so a setting that asks for another is an error."""
        config = lora.peft_config["default"]
        if not isinstance(config, LoraConfig):
            raise StagelmError(f"{self.base} holds a {config.peft_type} adapter, not LoRA.")
        is_asked = {
            "lora_rank": self.lora_rank not in (Pretrained.lora_rank, config.r),
            "lora_alpha": self.lora_alpha not in (Pretrained.lora_alpha, config.lora_alpha),
            "lora_targets": self.lora_targets != Pretrained.lora_targets,
            "use_rslora": self.use_rslora and not config.use_rslora,
            "use_dora": self.use_dora and not config.use_dora,
            "new tokens": bool(self._new_ids),
        }
        asked = " and ".join(name for name in is_asked if is_asked[name])
        if asked and not self._is_result:
            raise StagelmError(
                f"{self.base} holds an adapter, which is trained further as it is, so {asked} cannot "
                "be set. For a new adapter on top of it, use `stagelm export --format merged` as the base."
            )
        config.lora_dropout = self.lora_dropout
        layers = [module for module in lora.get_base_model().modules() if isinstance(module, LoraLayer)]
        for layer in layers:
            layer.lora_dropout["default"] = nn.Dropout(config.lora_dropout)
        chat = self._chat if self.trains_markers and not self._is_result else None
        chat = chat if self._marker_ids is None else None  # a run that is resumed goes on as it began
        if chat and not config.trainable_token_indices and stopping.untrained_markers(lora.get_base_model(), chat):
            raise StagelmError(
                f"Neither {self.base} nor its base has learned to end an answer with {chat.end}, and an adapter cannot "
                "gain that token's rows, so answers would not end. Use `stagelm export --format merged` as the base."
            )
        if not self._is_result:
            log.info(f"Training the adapter in {self.base} further: lora_rank {config.r}, on {len(layers)} layers")
        return lora

    def materialize(self, network: nn.Module, block: nn.Module, bf16: bool) -> None:
        model, frozen = self.causal_lm(network), Frozen.for_training(self.dtype, bf16, self.device, self.in_float16)
        if any(module is model for module in block.modules()):
            frozen.pack_head(model)
        else:
            frozen.pack(block)
        weights = dtypes.plain_weights(block)
        dtypes.cast(model, (weight for weight in weights if weight.requires_grad), torch.float32)
        dtypes.cast(model, (weight for weight in weights if not weight.requires_grad), frozen.dtype)

    def lr_factors(self, network: nn.Module) -> dict[nn.Parameter, float]:
        """LoRA+ (Hayou et al., 2024)."""
        ratio = self.lora_plus_ratio
        return {weight: ratio for name, weight in network.named_parameters() if ratio and ".lora_B." in name}

    # Checkpoints and the result

    def state(self) -> dict[str, Any]:
        return {
            "base": self.adapter.base,
            "revision": self.adapter.revision,
            "base_fingerprint": self._expected.text,
            "new_ids": self._new_ids,
            "marker_ids": self._marker_ids or [],
        }

    def restore(self, state: dict[str, Any]) -> None:
        base = Path(self.base)
        is_local = base.is_dir() and not folders.has_lora(folders.model_folder(base))  # perhaps a copy of the hub's
        if self._is_built and state["revision"] != self.adapter.revision and not is_local:
            raise StagelmError(f"The checkpoint is of revision {state['revision']} of the base. Set revision to that.")
        self._expect(state["base_fingerprint"])
        self.revision, self._new_ids = None if is_local else state["revision"], state["new_ids"]
        self.is_outdated = self._is_built and state["marker_ids"] != (self._marker_ids or [])
        self._marker_ids = state["marker_ids"]

    def load(self, folder: Path) -> None:
        is_gone = Path(self.base).is_absolute() and not Path(self.base).exists()
        self._moved_base = self.base if folders.has_lora(folder) and not is_gone else None
        self.base, self.revision, self._is_result = str(folder.resolve()), None, True
        self.tokenizer = None
        for cached in ("source", "_chat"):
            vars(self).pop(cached, None)

    def describe(self) -> folders.Record:
        base, revision = self.adapter.base, self.adapter.revision
        method = "LoRA on" if self.lora_rank else "fully fine-tuned from"
        return {
            "origin": f"{method} {base}" + (f" at {revision}" if revision else ""),
            "tokenizer": self.describe_tokenizer(base),
            "base": base,
            "revision": revision,
            "base_fingerprint": self._expected.text,
            "backbone_adapter": choosing.name_of(self.adapter),
            "media_options": self.adapter.media_options,
        } | {key: value for key, value in self.source.record.items() if key == "distilled_from"}

    def save(self, folder: Path, network: nn.Module, weights: dict[str, Tensor], extras: dict[str, Tensor]) -> None:
        self.adapter.save_processor(folder)  # first, since it writes the processor's tokenizer
        if isinstance(network, PeftModel):
            config = network.peft_config["default"]  # that of a continued adapter names its base as it once lay
            config.base_model_name_or_path, config.revision = self.adapter.base, self.adapter.revision
            self._add_base_if_needed(folder, config)
        options = {"save_embedding_layers": False} if self.lora_rank else {}  # of a grown table, only the new rows
        folders.save_pretrained(folder, network, self.tokenizer, state_dict=weights, **options)

    def _add_base_if_needed(self, folder: Path, config: Any) -> None:
        """Transformers takes an adapter's stop ids and vocabulary size from its base, unless that lies beside it."""
        rows = config.trainable_token_indices or []
        tokens = 1 + max(chain(*rows.values()) if isinstance(rows, dict) else rows, default=0)
        chat, (stop_ids, base_tokens) = self._chat, self._as_stored
        if chat and (tokens > base_tokens or chat.end_id not in stop_ids):
            log.info(
                "The result gets a copy of the base, since plain Transformers would not know its new tokens or end"
            )
            base: Any = self.adapter.load_model()
            if tokens > base_tokens:
                base.resize_token_embeddings(tokens, mean_resizing=False)
            base.save_pretrained(folder)


def _set_attention(model: PreTrainedModel, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except (ImportError, ValueError, OSError) as error:
        cause = printable(str(error).strip().split("\n")[0], 300)
        raise StagelmError(f"The attention {name} cannot be used: {cause} Leave attention out.") from error
    if model.config.get_text_config()._attn_implementation in ("eager", "sdpa"):
        raise StagelmError(f"{type(model).__name__} cannot take the attention {name}. Leave attention out.")
