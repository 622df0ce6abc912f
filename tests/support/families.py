"""Tiny random models of many families, saved as the hub would hold them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from stagelm.encoding.training import train_bpe

VOCABULARY = 265
_USUAL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_HEADS = _USUAL | {"head_dim": 8}
_TWO_KINDS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
_LINEAR |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 12}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# For each: its config, and whether it can take prefix trees.
FAMILIES = {
    "llama": (_USUAL, True),
    "mistral": (_HEADS | {"sliding_window": 6}, True),
    "qwen2": (_USUAL, True),
    "smollm3": (_USUAL | {"num_hidden_layers": 4}, True),
    "gemma3_text": (_HEADS | {"num_hidden_layers": 6, "sliding_window": 6, "query_pre_attn_scalar": 4}, True),
    "qwen3": (_HEADS | {"tie_word_embeddings": True}, True),
    "qwen3_5_text": (_HEADS | _LINEAR | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}, False),
    "gemma2": (_HEADS | _TWO_KINDS | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.2}, True),
    "gemma4_text": (
        _HEADS
        | _TWO_KINDS
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY},
        True,
    ),
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}, True),
    "gpt_neox": (_USUAL, True),
    "phi3": (_USUAL, True),
    "granite": (_USUAL | {"logits_scaling": 3.0}, True),
    "cohere": (_USUAL | {"logit_scale": 0.3}, True),
    "bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, False),
    "qwen3_moe": (_HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, True),
    "nemotron_h": (_HEADS | _MAMBA | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}, False),
    "glm4_moe_lite": (_USUAL | _EXPERTS | _LATENT | {"num_key_value_heads": 4}, True),
    "mistral3": (_HEADS | {"model_type": "mistral", "sliding_window": None}, True),
}


def auto_class(family):
    return AutoModelForImageTextToText if family == "mistral3" else AutoModelForCausalLM


def save_family(folder, family, dtype=torch.float32, **changes):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    settings = FAMILIES[family][0] | tokens | {"initializer_range": 0.2} | changes
    if family == "mistral3":
        settings = {
            "text_config": settings,
            "vision_config": _VISION | {"model_type": "pixtral"},
            "image_token_index": 4,
        }
    torch.manual_seed(0)
    auto_class(family).from_config(AutoConfig.for_model(family, **settings), dtype=dtype).save_pretrained(folder)
    train_bpe([], VOCABULARY).save_pretrained(folder)
    return str(folder)
