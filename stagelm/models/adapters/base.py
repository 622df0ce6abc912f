"""The text adapter, which is also the class that any other extends."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, TokenizersBackend
from transformers.models.auto import modeling_auto as auto

from stagelm import attention
from stagelm.batch import Batch, Ids
from stagelm.encoding.storage import load_tokenizer
from stagelm.errors import BadRowError, StagelmError, UntrustedCodeError, at_least, printable
from stagelm.load_errors import explained
from stagelm.media import TYPES, Media
from stagelm.models.adapters import experts, probes, targets, vocabulary
from stagelm.models.adapters.families import FAMILIES, Options
from stagelm.models.adapters.processing import MediaInputs, MediaProcessor
from stagelm.models.bases import Base, downloading
from stagelm.models.quiet import quiet_transformers

log = logging.getLogger(__name__)

_CAUSAL, _COMPOSITE = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
_UNPACKED = ("fp8", "mxfp4", "compressed-tensors")  # Transformers can turn these into ordinary weights as it loads
# A config may ask each pass for more, or for another form. With the routers' logits, decoding from a cache fails.
USUAL_OUTPUTS = {"return_dict": True} | dict.fromkeys(
    ("output_router_logits", "output_attentions", "output_hidden_states"), False
)


@dataclass(frozen=True)
class Capabilities:
    """What a loaded model can do.

    Args:
        context_window: The most tokens in a sequence, or None if the model sets no limit.
        tree_batches: It honours a prefix tree's mask. Otherwise it is given plain padded rows.
        prefix_cache: Its cache can be cut back to a prefix, and so shared by several continuations.
        media_types: Which of image, video and audio it takes.
    """

    context_window: int | None = None
    tree_batches: bool = False
    prefix_cache: bool = False
    media_types: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.context_window is not None and (type(self.context_window) is not int or self.context_window < 1):
            raise StagelmError(f"context_window must be a positive integer or None, but is {self.context_window!r}.")
        if not isinstance(self.tree_batches, bool) or not isinstance(self.prefix_cache, bool):
            raise StagelmError("tree_batches and prefix_cache must each be True or False.")
        if not isinstance(self.media_types, tuple) or not set(self.media_types) <= set(TYPES):
            raise StagelmError(f"media_types must be a tuple out of {TYPES}, but is {self.media_types!r}.")


class BackboneAdapter:
    """Serves any decoder that Transformers loads. Subclass it for a model that needs something else.

    Args:
        base: A hub name or a folder.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Run the Python code that comes with the model.
    """

    HOW_TO_ADD_MEDIA = (
        f"no media adapter is built in (those are for {', '.join(FAMILIES)}). Describe it in a subclass of "
        "stagelm.backbones.VisionAdapter, and set backbone_adapter to module:Class"
    )

    max_media_questions: ClassVar[int | None] = None  # that a decision record with media may ask; None for any number
    _unused_part = ""  # of the model, whose weights may be missing

    def __init__(self, base: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        at_least(1, max_media_questions=self.max_media_questions)
        self.base, self.revision, self.trust_remote_code = base, revision, trust_remote_code
        self.media_options: Options = {}

    @property
    def stored(self) -> Base:
        """The model's files."""
        return Base(self.base, self.revision)

    def load_config(self) -> PreTrainedConfig:
        base, path = self.base, Path(self.base)
        if (path.exists() or path.is_absolute()) and not (path / "config.json").is_file():
            raise StagelmError(f"{base} is neither a model folder nor a finished run.")
        with downloading(base), explained("model", base):
            config = AutoConfig.from_pretrained(base, revision=self.revision, trust_remote_code=self.trust_remote_code)
        for part in (config, config.get_text_config()):
            part.update({name: value for name, value in USUAL_OUTPUTS.items() if hasattr(part, name)})
        kernel = str(config._attn_implementation)
        if "/" in kernel and not self.trust_remote_code:
            raise UntrustedCodeError(printable(f"{base} asks for the kernel {kernel} from the hub."))
        if getattr(config, "is_encoder_decoder", False):
            raise StagelmError(
                f"{base} is an encoder-decoder ({config.model_type}). stagelm trains decoder-only models."
            )
        quantization = getattr(config, "quantization_config", None)
        if quantization:
            method = quantization.get("quant_method")
            if method not in _UNPACKED:
                raise StagelmError(f"{base} is quantised with {method}. Use its unquantised release, or an FP8 one.")
            quantization["dequantize"] = True
        return config

    def load_tokenizer(self) -> TokenizersBackend:
        return load_tokenizer(self.base, self.revision, self.trust_remote_code)

    def load_model(
        self, dtype: torch.dtype | None = None, attention: str | None = None, device_map: Any = None
    ) -> PreTrainedModel:
        """With `dtype` None, the weights keep the type in which they are stored."""
        config = self.load_config()
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code, "device_map": device_map}
        options |= {"dtype": dtype or "auto", "attn_implementation": attention}
        with downloading(self.base), explained("model", self.base), quiet_transformers():
            model, report = self._auto_class(config).from_pretrained(
                self.base, config=config, use_safetensors=True, output_loading_info=True, **options
            )
        missing = sorted(name for name in report["missing_keys"] if name.partition(".")[0] != self._unused_part)
        if missing:
            listed = ", ".join(missing[:3])
            raise StagelmError(f"{self.base} is not a whole language model: it has no weights for {listed}.")
        return model

    def is_text_only(self, config: PreTrainedConfig) -> bool:
        """Whether to load the model as a causal language model, or else with all of its parts, as some must be."""
        return config.model_type in _CAUSAL or config.model_type not in _COMPOSITE

    def _auto_class(self, config: PreTrainedConfig) -> Any:
        """A composite model that brings its code names the older of the two classes for those."""
        if self.is_text_only(config):
            return auto.AutoModelForCausalLM
        return auto.AutoModelForMultimodalLM if config.model_type in _COMPOSITE else auto.AutoModelForImageTextToText

    def decoder(self, model: PreTrainedModel) -> nn.Module:
        """The part that turns token ids into hidden states; of a composite model, its language model."""
        return model.get_decoder()

    def blocks(self, model: PreTrainedModel) -> Sequence[nn.Module]:
        """The decoder's layers, which FSDP gathers one at a time."""
        lists = [module for module in self.decoder(model).modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()), default=[]))

    def logits(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        """The output head, with the scaling and soft-capping that the model's own forward pass applies."""
        config = model.config.get_text_config()
        logits = model.get_output_embeddings()(hidden).to(hidden.device)
        for name in ("logit_scale", "lm_head_multiplier", "output_multiplier"):
            factor = getattr(config, name, None)
            if factor not in (None, 1):
                logits = logits * factor
        divisor = getattr(config, "logits_scaling", None)
        if divisor not in (None, 1):
            logits = logits * divisor if config.model_type.startswith("hyperclovax") else logits / divisor
        for name in ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"):
            cap = getattr(config, name, None)
            if cap:
                logits = torch.tanh(logits / cap) * cap
        return logits

    def hidden_states(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """[nodes, hidden], by whichever way `probe` chose."""
        decoder = self.decoder(model)
        with experts.following_batch(decoder, batch):
            return attention.hidden_states(decoder, batch)

    def lora_targets(self, model: PreTrainedModel, wanted: str | Sequence[str]) -> list[str]:
        """The full names of the layers that a preset, or a list of names, stands for."""
        return targets.resolve(model, self.decoder(model), wanted)

    def make_room(self, model: PreTrainedModel, new_ids: Sequence[int], known_tokens: int) -> list[str]:
        """Give new tokens their rows, each the mean of the known ones. Returns the names of all token tables."""
        return vocabulary.make_room(model, self.decoder(model), new_ids, known_tokens)

    def probe(self, model: PreTrainedModel, try_trees: bool = True) -> Capabilities:
        """Check this adapter against the loaded model, and switch the model to tree attention if it can take it."""
        config, decoder = model.config.get_text_config(), self.decoder(model)
        probes.check_head(model, decoder, self.logits)
        obstacle = probes.switch_to_trees(model, decoder) if try_trees else "its attention implementation was set"
        if obstacle:
            log.info(f"{self.base} gets plain padded rows, not prefix trees: {obstacle}")
        probes.report_kernels(decoder)
        return Capabilities(
            context_window=context_window(config),
            tree_batches=not obstacle,
            prefix_cache=probes.layer_kinds(decoder) == {"full_attention"} and not probes.is_spread(model),
        )

    # Media, of which this adapter takes none

    @property
    def media_types(self) -> tuple[str, ...]:
        return ()

    @property
    def media_processor(self) -> MediaProcessor:
        raise StagelmError(f"{self.base} takes no media.")

    def save_processor(self, folder: Path) -> None:
        """Add to a model's folder what it needs for media."""

    def placeholder(self, kind: str) -> str:
        """The text that stands for one image, video or clip of audio in a prompt."""
        if kind in self.media_types:
            return self.media_processor.placeholders[kind]
        if self.media_types:
            raise BadRowError(f"the model takes no {kind}, only {' and '.join(self.media_types)}")
        model_type = self._model_type
        remedy = "backbone_adapter must be auto or vision" if model_type in FAMILIES else self.HOW_TO_ADD_MEDIA
        raise BadRowError(
            f"it has {kind}, but the model is loaded for text alone. For its type, {model_type}, {remedy}"
        )

    @cached_property
    def _model_type(self) -> str:
        return self.load_config().model_type

    def media_inputs(self, tokens: Ids, media: Sequence[Media]) -> MediaInputs:
        """The model's arguments for one row, with its files decoded and its placeholders expanded."""
        return self.media_processor.inputs(tokens, media)


class TextOnlyAdapter(BackboneAdapter):
    """For a network that is built in place, and so has no base to load."""

    def __init__(self) -> None:
        super().__init__("The model")

    def placeholder(self, kind: str) -> str:
        raise BadRowError(f"it has {kind}, but the model takes text alone")


def is_loaded_as_causal_lm(model: PreTrainedModel) -> bool:
    """Whether `AutoModelForCausalLM` would give this class again."""
    kind = model.config.model_type
    return model.can_generate() and (kind not in _COMPOSITE or _CAUSAL.get(kind) == type(model).__name__)


def context_window(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None
