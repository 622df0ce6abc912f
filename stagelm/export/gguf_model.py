"""A Llama-family model as one GGUF file, for llama.cpp."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stagelm import files
from stagelm.errors import StagelmError
from stagelm.export.gguf_tokenizer import add_tokenizer
from stagelm.models.source import ModelSource
from stagelm.models.stopping import declared_stop_ids

Precision = Literal["f16", "q8_0"]

_FAMILY = ("llama", "mistral")
_ELSEWHERE = "Export it with --format merged, and give that folder to llama.cpp's convert_hf_to_gguf.py."


def write(source: ModelSource, output: Path, precision: Precision) -> None:
    if "decider" in source.record:
        raise StagelmError("llama.cpp cannot run a decision model's readout. Use --format hf or merged.")
    _check(source.config())  # before the weights are loaded
    model = source.load_for_inference("cpu")
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(output.stem)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if precision == "f16" else gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model.config)
    add_tokenizer(writer, source.tokenizer, model.config.vocab_size, declared_stop_ids(model))
    for name, tensor in _tensors(model):
        kind = _storage(tensor, precision)
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    with files.atomic(output) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _check(config: Any) -> None:
    if config.model_type not in _FAMILY:
        raise StagelmError(f"GGUF is written for Llama-family models, and this is {config.model_type}. {_ELSEWHERE}")
    unusual = {
        "a sliding window": (getattr(config, "sliding_window", None) or 1e99) < config.max_position_embeddings,
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "its kind of rotary scaling": config.rope_parameters["rope_type"] not in ("default", "linear", "llama3"),
    }
    found = [name for name, present in unusual.items() if present]
    if found:
        raise StagelmError(f"This GGUF writer does not cover {' or '.join(found)}. {_ELSEWHERE}")


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shape(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    config, size = model.config, _head_size(model.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():  # a tied head is left out, and llama.cpp then ties it too
        tensor = weight.detach()
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            # Transformers rotates a head's first half against its second; llama.cpp rotates neighbours.
            tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), tensor
    if config.rope_parameters["rope_type"] != "default":  # stored as what each frequency is divided by
        unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", unscaled / model.get_decoder().rotary_emb.inv_freq


def _storage(tensor: Tensor, precision: Precision) -> gguf.GGMLQuantizationType:
    kinds = gguf.GGMLQuantizationType
    if tensor.ndim == 1 or tensor.abs().max() > torch.finfo(torch.float16).max:
        return kinds.F32
    fits_blocks = tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kinds.Q8_0][0] == 0
    return kinds.Q8_0 if precision == "q8_0" and fits_blocks else kinds.F16
