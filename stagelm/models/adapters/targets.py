"""Which layers get LoRA."""

import re
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from stagelm.errors import StagelmError

PRESETS = ("all", "dense", "attn", "qv")

_ATTENTION = re.compile(
    r"[qkvo]_proj|out_proj|c_attn|W?qkv(_proj)?|query_key_value|in_proj.*|q_[ab]_proj|kv_[ab]_proj.*|W_pack|w[qkvo]"
)
_IN_ATTENTION = re.compile(r"(^|_)(attn|attention)$")  # for layers with vague names, such as dense and c_proj
_QUERY_OR_VALUE = re.compile(
    r"[qv]_proj|c_attn|W?qkv(_proj)?|query_key_value|in_proj_qkvz?|q_[ab]_proj|kv_b_proj|W_pack|w[qv]|query|value"
)
_ROUTERS = ("gate", "router")  # the expert code may read their weights directly
# Mamba's fused kernels read these layers' weights and never call them.
_BYPASSED = re.compile(r"(mixer|mamba)\.(out_proj|dt_proj|x_proj)$")
# PEFT takes these names, in this family, for the fused experts.
_REMAPPED = {"glm4_moe_lite": re.compile(r"\.mlp\.")}


def resolve(model: PreTrainedModel, decoder: nn.Module, wanted: str | Sequence[str]) -> list[str]:
    layers = _eligible(model, decoder)
    names = [name.strip() for name in wanted.split(",")] if isinstance(wanted, str) else list(wanted)
    existing = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
    choices = f"This model's layers are {existing}; the presets are {', '.join(PRESETS)}."
    chosen: set[str] = set()
    for name in names or [""]:
        matches = [layer for layer in layers if _matches(name, layer, model)]
        if not matches:
            raise StagelmError(f'lora_targets "{name}" matches no layer that can take LoRA. {choices}')
        chosen.update(matches)
    return [layer for layer in layers if layer in chosen]


def is_recurrent(module: nn.Module) -> bool:
    """Whether this mixes tokens by carrying a state: linear attention, Mamba and their kin. All have a convolution
    over time, but for lightning attention, which has a fixed decay."""
    return hasattr(module, "slope_rate") or any(isinstance(part, nn.Conv1d) for part in module.children())


def _eligible(model: PreTrainedModel, decoder: nn.Module) -> list[str]:
    inside = set(decoder.modules()) - {model.get_output_embeddings()}
    remapped = _REMAPPED.get(model.config.get_text_config().model_type)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module in inside
        and name.rpartition(".")[2] not in _ROUTERS
        and not _BYPASSED.search(name)
        and not (remapped and remapped.search(name))
    ]


def _matches(wanted: str, layer: str, model: PreTrainedModel) -> bool:
    parent, _, leaf = layer.rpartition(".")
    if wanted == "dense":
        return not is_recurrent(model.get_submodule(parent))
    if wanted == "attn":
        return bool(_ATTENTION.fullmatch(leaf) or _IN_ATTENTION.search(parent.rpartition(".")[2]))
    if wanted == "qv":
        return bool(_QUERY_OR_VALUE.fullmatch(leaf))
    return wanted == "all" or f".{layer}".endswith(f".{wanted}")
