"""New special tokens, and their rows in a pretrained model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.func import functional_call
from transformers import TokenizersBackend

from stagelm.encoding.storage import add_user_tokens
from stagelm.errors import StagelmError
from stagelm.hardware import placed


def add_special_tokens(tokenizer: TokenizersBackend, tokens: Sequence[str]) -> list[int]:
    """Returns the ids that are new. A token that the vocabulary has already keeps its id, and its rows."""
    if any(len(token.strip()) < 2 for token in tokens):
        raise StagelmError(f"Each of special_tokens needs at least two characters, but they are {list(tokens)}.")
    known = len(tokenizer)
    add_user_tokens(tokenizer, tokens)
    return list(range(known, len(tokenizer)))


@torch.no_grad()
def make_room(model: Any, decoder: nn.Module, new_ids: Sequence[int], known_tokens: int) -> list[str]:
    """Many models pad their tables beyond the tokenizer. New tokens use those rows first, and the rest of them stay."""
    if max(new_ids, default=0) >= model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(max(new_ids) + 1, mean_resizing=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    per_layer = getattr(decoder, "embed_tokens_per_layer", None)
    if per_layer is not None:  # Gemma 3n and 4
        tables.append(per_layer)
    for values in [*(table.weight for table in tables), getattr(head, "bias", None)]:
        if values is not None and new_ids:
            values[list(new_ids)] = values[:known_tokens].mean(0, dtype=torch.float32).to(values.dtype)
    return [name for name, module in model.named_modules() if any(module is table for table in tables)]


def keep_forward_of_tables(model: nn.Module) -> None:
    """PEFT looks trained rows up by itself, and so skips what a table does beyond scaling, such as Muse's norm.

    It also waits for a GPU as it copies their ids there, in each forward pass.
    """

    def merged_weights(layer: Any, adapters: Sequence[str]) -> Tensor:
        weight = layer.base_layer.weight
        for name in (name for name in adapters if name in layer.trainable_tokens_delta):
            ids = placed(layer.token_indices[name], weight.device)
            weight = weight.index_copy(0, ids, layer.trainable_tokens_delta[name].to(weight))
        return weight

    def forward(layer: Any, ids: Tensor) -> Tensor:
        if layer.disable_adapters or layer.merged:
            return layer.base_layer(ids)
        return functional_call(layer.base_layer, {"weight": layer.get_merged_weights(layer.active_adapters)}, ids)

    for layer in (layer for layer in model.modules() if isinstance(layer, TrainableTokensLayer)):
        layer.get_merged_weights = partial(merged_weights, layer)  # type: ignore[method-assign]
        if isinstance(layer.base_layer, nn.Embedding) and any(layer.base_layer.children()):
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]
