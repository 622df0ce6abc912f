"""Load a decoder whole, or say why not."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES as COMPOSITE
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from stagelm import files
from stagelm.errors import StagelmError, UntrustedCodeError, printable
from stagelm.load_errors import explained

_UNPACKED = ("fp8", "mxfp4", "compressed-tensors")  # Transformers can turn these into ordinary weights as it loads


def commit_of(name: str, revision: str | None) -> str:
    """The commit that a revision on the hub stands for now. The download cache names its folders so."""
    with explained("model", name):
        return Path(str(cached_file(name, "config.json", revision=revision))).parent.name


def weight_files(base: str, revision: str | None) -> list[Path]:
    with explained("model", base):
        index = cached_file(
            base, SAFE_WEIGHTS_INDEX_NAME, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        names = sorted(set(files.read_json(Path(index))["weight_map"].values())) if index else [SAFE_WEIGHTS_NAME]
        return [Path(str(cached_file(base, name, revision=revision))) for name in names]


def remote_code(base: str, revision: str | None) -> list[str]:
    """The classes that Transformers would take from the model's own Python files, or from another repository's."""
    names = set[str]()
    with explained("model", base):
        for name in ("config", "tokenizer_config", "processor_config", "preprocessor_config"):
            file = cached_file(base, f"{name}.json", revision=revision, _raise_exceptions_for_missing_entries=False)
            names.update(_code_named_in(files.read_json(Path(file))) if file else ())
    return sorted(names)


def _code_named_in(value: Any, is_code: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _code_named_in(item, is_code or key == "auto_map" or "attn_implementation" in key)
    elif isinstance(value, list):
        yield from (name for item in value for name in _code_named_in(item, is_code))
    elif is_code and isinstance(value, str) and ("." in value or "/" in value):
        yield value


def load_config(base: str, revision: str | None, trust_remote_code: bool) -> PreTrainedConfig:
    path = Path(base)
    if (path.exists() or path.is_absolute()) and not (path / "config.json").is_file():
        raise StagelmError(f"{base} is neither a model folder nor a finished run.")
    with explained("model", base):
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trust_remote_code)
    if "/" in str(config._attn_implementation) and not trust_remote_code:
        raise UntrustedCodeError(printable(f"{base} asks for the kernel {config._attn_implementation} from the hub."))
    if getattr(config, "is_encoder_decoder", False):
        raise StagelmError(f"{base} is an encoder-decoder ({config.model_type}). stagelm trains decoder-only models.")
    quantization = getattr(config, "quantization_config", None)
    if quantization:
        method = quantization.get("quant_method")
        if method not in _UNPACKED:
            raise StagelmError(f"{base} is quantised with {method}. Use its unquantised release, or an FP8 one.")
        quantization["dequantize"] = True
    return config


def is_causal_lm(config: PreTrainedConfig) -> bool:
    """Some composite models have no class for text alone."""
    return config.model_type in CAUSAL or config.model_type not in COMPOSITE


def composite_class(config: PreTrainedConfig) -> Any:
    """A model with code of its own names the older of the two."""
    return AutoModelForMultimodalLM if config.model_type in COMPOSITE else AutoModelForImageTextToText


def is_loaded_as_causal_lm(model: PreTrainedModel) -> bool:
    """Whether `AutoModelForCausalLM` would give this class again."""
    kind = model.config.model_type
    return (
        model.can_generate()
        and is_causal_lm(model.config)
        and (kind not in COMPOSITE or CAUSAL[kind] == type(model).__name__)
    )


def load_model(base: str, config: PreTrainedConfig, factory: Any, unused: str = "", **options: Any) -> PreTrainedModel:
    """`unused` names a part whose weights may be missing."""
    with explained("model", base):
        model, report = factory.from_pretrained(
            base, config=config, use_safetensors=True, output_loading_info=True, **options
        )
    missing = sorted(name for name in report["missing_keys"] if name.partition(".")[0] != unused)
    if missing:
        raise StagelmError(f"{base} is no whole language model: it has no weights for {', '.join(missing[:3])}.")
    return model


def cast(model: PreTrainedModel, weights: Iterator[nn.Parameter], dtype: torch.dtype) -> None:
    """Cast stored weights as loading would have: buffers, and weights that the model wants in fp32, stay."""
    wide = tuple(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    exempt = {id(weight) for name, weight in model.named_parameters() if any(part in name for part in wide)}
    for weight in weights:
        if weight.is_floating_point() and weight.dtype != dtype and id(weight) not in exempt:
            weight.data = weight.data.to(dtype)


def set_attention(model: PreTrainedModel, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except (ImportError, ValueError, OSError) as error:
        cause = printable(str(error).strip().split("\n")[0], 300)
        raise StagelmError(f"The attention {name} cannot be used: {cause} Leave attention out.") from error
    if model.config.get_text_config()._attn_implementation in ("eager", "sdpa"):
        raise StagelmError(f"{type(model).__name__} cannot take the attention {name}. Leave attention out.")
