"""A model's shape and weights in llama.cpp's terms, for each family that is written here.

llama.cpp takes much of a family for granted, such as which layers have a window. A config that departs from that is
refused, or made up for in the weights.
"""

import logging
from collections.abc import Iterator
from typing import Any

import gguf
import torch
from torch import Tensor

from stagelm.errors import StagelmError

log = logging.getLogger(__name__)

FAMILIES = "Llama, Mistral, Qwen2, Qwen3, Gemma 2 and 3, Phi-3 and SmolLM3"


class NotCoveredError(StagelmError):
    """llama.cpp's own converter may know how."""


class Family:
    """`config` is that of the language model alone."""

    architecture: gguf.MODEL_ARCH
    activation = "silu"
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")

    def __init__(self, config: Any) -> None:
        self.config = config
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._names = gguf.get_tensor_name_map(self.architecture, config.num_hidden_layers)

    @property
    def rope(self) -> dict[str, Any]:
        return self.config.rope_parameters

    @property
    def context(self) -> int:
        """As far as llama.cpp answers as Transformers does. It ignores the sliding window of most families."""
        config = self.config
        is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if is_used else None
        return min(window or config.max_position_embeddings, config.max_position_embeddings)

    def departures(self) -> dict[str, bool]:
        activation = getattr(self.config, "hidden_activation", None) or self.config.hidden_act
        usual = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
        return {
            f"the activation {activation}": activation != self.activation,
            "its kind of rotary scaling": self.rope["rope_type"] not in self.rope_types,
            "its settings of YaRN": self.rope["rope_type"] == "yarn" and not self.rope.keys() <= usual,
        }

    def add_shape(self, writer: gguf.GGUFWriter, decoder: Any) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(int(self.head_size * self.rope.get("partial_rotary_factor", 1)))
        writer.add_rope_freq_base(self.rope["rope_theta"])
        if self.rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.rope["rope_type"]))
            writer.add_rope_scaling_factor(self.rope["factor"])
        if self.rope["rope_type"] in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])

    def weights(self, model: Any, decoder: Any) -> Iterator[tuple[str, Tensor]]:
        """By llama.cpp's names. A tied head is left out, and llama.cpp then ties it too."""
        named = {f"model.{name}": weight for name, weight in decoder.named_parameters()}
        head = model.get_output_embeddings().weight
        if head is not model.get_input_embeddings().weight:
            named["lm_head.weight"] = head
        for name, weight in named.items():
            yield str(self._names.get_name(name, try_suffixes=(".weight", ".bias"))), weight.detach()

    def stored(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def restored(self, name: str, stored: Tensor) -> Tensor:
        """The reverse of `stored`, for a matrix."""
        return stored

    def rope_factors(self, decoder: Any) -> dict[str, Tensor]:
        """What each frequency is divided by."""
        return {}


class Qwen2(Family):
    architecture = gguf.MODEL_ARCH.QWEN2


class Qwen3(Family):
    architecture = gguf.MODEL_ARCH.QWEN3

    def departures(self) -> dict[str, bool]:
        return super().departures() | {"biases in its attention": self.config.attention_bias}


class Llama(Family):
    """Transformers rotates a head's first half against its second; here llama.cpp rotates neighbours."""

    architecture = gguf.MODEL_ARCH.LLAMA
    rope_types = (*Family.rope_types, "llama3")

    def stored(self, name: str, weight: Tensor) -> Tensor:
        return self._reordered(name, weight, (2, self.head_size // 2))

    def restored(self, name: str, stored: Tensor) -> Tensor:
        return self._reordered(name, stored, (self.head_size // 2, 2))

    def _reordered(self, name: str, weight: Tensor, head: tuple[int, int]) -> Tensor:
        is_rotated = name.split(".")[-2] in ("attn_q", "attn_k")
        return weight.unflatten(0, (-1, *head)).transpose(1, 2).flatten(0, 2) if is_rotated else weight

    def rope_factors(self, decoder: Any) -> dict[str, Tensor]:
        unscaled = self.rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        is_scaled = self.rope["rope_type"] == "llama3"
        return {"rope_freqs.weight": unscaled / decoder.rotary_emb.inv_freq} if is_scaled else {}


class SmolLM3(Llama):
    architecture = gguf.MODEL_ARCH.SMOLLM3
    rope_types = Family.rope_types

    def departures(self) -> dict[str, bool]:
        rotates = [bool(flag) for flag in self.config.no_rope_layers[: self.config.num_hidden_layers]]
        usual = [number % 4 != 0 for number in range(1, len(rotates) + 1)]
        return super().departures() | {"its choice of layers without rotation": rotates != usual}


class Phi3(Family):
    architecture = gguf.MODEL_ARCH.PHI3
    rope_types = ("default", "longrope")

    @property
    def context(self) -> int:
        """Transformers picks LongRoPE's factors by a text's length, and llama.cpp by the size of its context."""
        is_long = self.rope["rope_type"] == "longrope"
        return min(super().context, self.rope["original_max_position_embeddings"]) if is_long else super().context

    def add_shape(self, writer: gguf.GGUFWriter, decoder: Any) -> None:
        super().add_shape(writer, decoder)
        writer.add_sliding_window(0)
        if self.rope["rope_type"] == "longrope":
            writer.add_rope_scaling_attn_factors(decoder.rotary_emb.attention_scaling)

    def rope_factors(self, decoder: Any) -> dict[str, Tensor]:
        lengths = ("long", "short") if self.rope["rope_type"] == "longrope" else ()
        return {f"rope_factors_{size}.weight": torch.tensor(self.rope["short_factor"]).float() for size in lengths}


class Gemma2(Family):
    """Its norms scale by 1 more than their weight. llama.cpp has a fixed scale for the queries."""

    architecture = gguf.MODEL_ARCH.GEMMA2
    activation = "gelu_pytorch_tanh"
    rope_types: tuple[str, ...] = ("default",)
    period, layers_of_27b, scaled_weight = 2, 46, "attn_q"  # every period-th layer has no window

    def departures(self) -> dict[str, bool]:
        config = self.config
        usual = [f"{'sliding' if (i + 1) % self.period else 'full'}_attention" for i in range(config.num_hidden_layers)]
        has_caps = config.attn_logit_softcapping and config.final_logit_softcapping
        is_gemma2 = self.architecture == gguf.MODEL_ARCH.GEMMA2
        return super().departures() | {
            "its choice of layers with a window": config.layer_types != usual,
            "biases in its attention": config.attention_bias,
            "its untied head": is_gemma2 and not config.tie_word_embeddings,
            "its scores without a cap": is_gemma2 and not has_caps,
        }

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    def add_shape(self, writer: gguf.GGUFWriter, decoder: Any) -> None:
        super().add_shape(writer, decoder)
        writer.add_sliding_window(self.config.sliding_window)
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)
        if self.architecture == gguf.MODEL_ARCH.GEMMA2:
            writer.add_attn_logit_softcapping(self.config.attn_logit_softcapping)

    def _factor(self, name: str) -> float:
        config = self.config
        is_27b = config.num_hidden_layers == self.layers_of_27b
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
        return (assumed / config.query_pre_attn_scalar) ** 0.5 if name.split(".")[-2] == self.scaled_weight else 1

    def stored(self, name: str, weight: Tensor) -> Tensor:
        shifted = weight + 1 if weight.ndim == 1 else weight
        return shifted if self._factor(name) == 1 else shifted * self._factor(name)

    def restored(self, name: str, stored: Tensor) -> Tensor:
        return stored / self._factor(name)


class Gemma3(Gemma2):
    architecture = gguf.MODEL_ARCH.GEMMA3
    rope_types = ("default", "linear")
    period, layers_of_27b, scaled_weight = 6, 62, "attn_q_norm"

    @property
    def rope(self) -> dict[str, Any]:
        return self.config.rope_parameters["full_attention"]

    def departures(self) -> dict[str, bool]:
        local = self.config.rope_parameters["sliding_attention"]
        return super().departures() | {
            "the rotation in its windows": (local["rope_type"], local["rope_theta"]) != ("default", 10_000),
            "attention in both directions": bool(self.config.use_bidirectional_attention),
        }


_BY_TYPE: dict[str, type[Family]] = {"llama": Llama, "mistral": Llama, "qwen2": Qwen2, "qwen3": Qwen3, "phi3": Phi3}
_BY_TYPE |= {"gemma2": Gemma2, "gemma3": Gemma3, "gemma3_text": Gemma3, "smollm3": SmolLM3}


def family_of(config: Any) -> Family:
    if config.model_type not in _BY_TYPE:
        raise NotCoveredError(f"stagelm writes GGUF for {FAMILIES}, but this model is {config.model_type}.")
    family = _BY_TYPE[config.model_type](config.get_text_config())
    found = [name for name, is_so in family.departures().items() if is_so]
    if found:
        raise NotCoveredError(f"stagelm cannot write this model as GGUF, because of {' and '.join(found)}.")
    if config is not family.config:
        log.warning("The GGUF holds the language model alone, and takes no images.")
    if family.context < family.config.max_position_embeddings:
        log.info(f"The GGUF's context is {family.context:,} tokens, since past those llama.cpp would answer otherwise")
    return family
