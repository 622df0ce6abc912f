"""Tiny random encoders, saved as the hub would hold them."""

import json
import string

import torch
from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer

_USUAL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_USUAL |= {"max_position_embeddings": 66}
ENCODERS = {
    "bert": _USUAL,
    "roberta": _USUAL,
    "mpnet": _USUAL,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 66},
    "modernbert": _USUAL | {"local_attention": 6, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    "convbert": _USUAL | {"embedding_size": 32},  # its convolutions reach into a row's next text
}
_WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *string.digits, *":[]"]


def save_encoder(folder, family="bert", pooling=None, letters=(), **declared):
    """`declared` are the keys of the files of Sentence Transformers."""
    words = [*_WORDS, *sorted(set(letters) - set(_WORDS))]
    vocabulary = {word: i for i, word in enumerate([*words, *(f"##{word}" for word in words[5:])])}
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **ENCODERS[family], **tokens, initializer_range=0.1)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    BertTokenizer(vocabulary).save_pretrained(folder)
    if pooling:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (folder / "modules.json").write_text(json.dumps([{"path": "1_Pooling", "type": "models.Pooling"}]))
    for name in ("config_sentence_transformers", "sentence_bert_config") if declared else ():
        (folder / f"{name}.json").write_text(json.dumps(declared))
    return str(folder)
