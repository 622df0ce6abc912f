"""A draft's `config.json`: derived from its target's, or the user's own."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from stagelm import files
from stagelm.errors import StagelmError, at_least, printable
from stagelm.models.adapters.base import context_window

Config = dict[str, Any]

_LAYERS = "eagle_aux_hidden_state_layer_ids"
_VOCABULARY = 32_000
_FIXED = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
}
# With any of these set, a server would compute something other than what was trained.
_VARIANTS = ("attention_bias", "bias", "mlp_bias", "norm_before_residual", "norm_before_fc", "fc_norm")


def derive(
    target: PreTrainedConfig,
    template: str | None = None,
    draft_vocab_size: int | None = None,
    layers: list[int] | None = None,
) -> Config:
    """The template adds to what the target decides."""
    config: Config = (_read(template) if template else {}) | _FIXED | {"use_cache": True} | _from_target(target)
    size = config.get("draft_vocab_size") if draft_vocab_size is None else draft_vocab_size
    size = _VOCABULARY if size is None else size
    config["draft_vocab_size"] = min(size, config["vocab_size"]) if isinstance(size, int) else size
    return _completed(config, target, layers, f"The draft config from {template}" if template else "The draft config")


def from_file(path: str, target: PreTrainedConfig, layers: list[int] | None = None) -> Config:
    config = _read(path)
    config.setdefault("draft_vocab_size", config.get("vocab_size"))  # as servers take it
    return _completed(_FIXED | config, target, layers, path)


def layers_of(config: Config) -> list[int]:
    """The target's blocks whose outputs the draft reads, from 0."""
    return config["eagle_config"][_LAYERS]


def default_layers(count: int) -> list[int]:
    """A shallow target gives its first, a middle and its last block but one; servers cannot tap the very last."""
    if count >= 7:
        return [1, count // 2 - 1, count - 4]
    last = count - 2 if count >= 4 else count - 1
    return [0, (last + 1) // 2, last]


def _read(path: str) -> Config:
    if not Path(path).is_file():
        raise StagelmError(f"The draft config {path} does not exist.")
    config = files.read_json(Path(path))
    if not isinstance(config, dict):
        raise StagelmError(f"{path} is no draft config: it should hold one JSON object.")
    return config


def _from_target(target: PreTrainedConfig) -> Config:
    """Rotary settings and dtype stand under the names of both Transformers 4 and 5."""
    text: Any = target.get_text_config()
    stored = text.to_dict()

    def first(*names: str, default: Any = None) -> Any:
        found = (stored.get(text.attribute_map.get(name, name)) for name in names)
        return next((value for value in found if value is not None), default)

    hidden, heads = first("hidden_size"), first("num_attention_heads", default=1)
    inner = first("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    fitting = max(count for count in range(1, heads + 1) if hidden % count == 0)  # LlamaConfig takes no other
    rope = _rope(first("rope_parameters", default={}))
    dtype = str(text.dtype or target.dtype or "float32").removeprefix("torch.")
    return {
        "vocab_size": first("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": max(inner) if isinstance(inner, list) else inner,
        "num_attention_heads": fitting,
        "num_key_value_heads": math.gcd(first("num_key_value_heads", default=heads), fitting),
        "head_dim": first("head_dim") or hidden // heads,
        "max_position_embeddings": context_window(text) or 2048,
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "rms_norm_eps": first("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", default=1e-6),
        "hidden_act": first("hidden_act", "hidden_activation", "activation_function", default="silu"),
        "bos_token_id": first("bos_token_id"),
        "eos_token_id": first("eos_token_id"),
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def _rope(rope: Config) -> Config:
    """A Llama layer turns whole heads along one axis, so of a target that does otherwise it takes only the base."""
    rope = rope.get("full_attention") or rope
    plain = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10_000.0)}
    is_whole = rope.get("partial_rotary_factor", 1) == 1 and "mrope_section" not in rope
    return plain | rope if is_whole and rope.get("rope_type", "default") != "default" else plain


def _completed(config: Config, target: PreTrainedConfig, layers: list[int] | None, name: str) -> Config:
    """SGLang and SpecForge number the blocks' outputs from 0. vLLM reads another key, where 0 is the embedding."""
    try:
        text = target.get_text_config()
        eagle = config.get("eagle_config") or {}
        layers = layers or eagle.get(_LAYERS) or [layer - 1 for layer in config.get(_LAYERS) or ()]
        layers = layers or default_layers(text.num_hidden_layers)
        _check_layers(layers, text.num_hidden_layers)
        _check(config, text)
    except Exception as error:  # Transformers refuses a config in many ways
        raise StagelmError(f"{name} cannot be used: {printable(' '.join(str(error).split()), 300)}") from error
    return config | {"eagle_config": eagle | {_LAYERS: layers}, _LAYERS: [layer + 1 for layer in layers]}


def _check_layers(layers: list[int], count: int) -> None:
    if len(layers) != 3 or layers != sorted(layers) or not all(type(i) is int and 0 <= i < count for i in layers):
        raise StagelmError(f"target_layers must be three blocks from 0 to {count - 1}, in order, but is {layers}.")


def _check(config: Config, target: PreTrainedConfig) -> None:
    needed = _FIXED | {name: getattr(target, name) for name in ("vocab_size", "hidden_size")}
    for name, value in needed.items():
        if config.get(name) != value:
            raise StagelmError(f"{name} must be {value}, but is {config.get(name)}.")
    variants = {name: config.get(name) for name in _VARIANTS} | {
        "norm_output": "norm_output" in config,  # servers and trainers differ in what it means
        "use_aux_hidden_state": not (config.get("eagle_config") or {}).get("use_aux_hidden_state", True),
        "target_hidden_size": config.get("target_hidden_size", target.hidden_size) != target.hidden_size,
    }
    for name, is_set in variants.items():
        if is_set:
            raise StagelmError(f"it sets {name} for a variant that stagelm does not train.")
    size = config["draft_vocab_size"]
    if type(size) is not int or not 1 <= size <= target.vocab_size:
        raise StagelmError(f"draft_vocab_size must be from 1 to {target.vocab_size}, but is {size}.")
    llama: Any = as_llama(config)
    at_least(1, intermediate_size=llama.intermediate_size, num_key_value_heads=llama.num_key_value_heads)
    if llama.num_attention_heads % llama.num_key_value_heads or llama.head_dim % 2:
        raise StagelmError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even.")
    if config.get("rope_theta") not in (None, llama.rope_parameters["rope_theta"]):
        raise StagelmError(
            "rope_theta differs from that in rope_parameters. Servers may read either, so make them equal."
        )
    if llama.hidden_act not in ACT2FN:
        raise StagelmError(f"hidden_act {llama.hidden_act} is not known to Transformers.")
    if 2 * len(LlamaRotaryEmbedding(llama).inv_freq) != llama.head_dim or config.get("partial_rotary_factor", 1) != 1:
        raise StagelmError("its rotary embedding must cover all of head_dim, with a partial_rotary_factor of 1.")


def as_llama(config: Config) -> LlamaConfig:
    return LlamaConfig.from_dict(deepcopy(config))
