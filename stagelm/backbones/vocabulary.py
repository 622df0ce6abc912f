"""New special tokens, and their rows in a pretrained model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import TokenizersBackend

from stagelm.errors import StagelmError


def add_special_tokens(tokenizer: TokenizersBackend, tokens: Sequence[str]) -> list[int]:
    """Returns the ids that are new. A token that the vocabulary has already keeps its id, and its rows."""
    if any(len(token.strip()) < 2 for token in tokens):
        raise StagelmError(f"Each of special_tokens needs at least two characters, but they are {list(tokens)}.")
    known = len(tokenizer)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return list(range(known, len(tokenizer)))


@torch.no_grad()
def make_room(model: Any, decoder: nn.Module, new_ids: Sequence[int], known_tokens: int) -> list[str]:
    """Many models pad their tables beyond the tokenizer. New tokens use those rows first, and the rest of them stay."""
    if not new_ids:
        return []
    if max(new_ids) >= model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(max(new_ids) + 1, mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    if (per_layer := getattr(decoder, "embed_tokens_per_layer", None)) is not None:  # Gemma 3n and 4
        tables.append(per_layer)
    for values in [*(table.weight for table in tables), getattr(head, "bias", None)]:
        if values is not None:
            values[list(new_ids)] = values[:known_tokens].mean(0, dtype=torch.float32).to(values.dtype)
    return [name for name, module in model.named_modules() if any(module is table for table in tables)]
