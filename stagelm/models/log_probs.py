"""The log-probs that a model gives to a batch's loss-bearing tokens, example after example."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stagelm.batch import Batch, labels_in_a_chunk
from stagelm.kernels import softmax
from stagelm.models.adapters.base import BackboneAdapter


def log_probs(adapter: BackboneAdapter, model: Any, batch: Batch, temperature: float = 1.0) -> Tensor:
    """[labels], in fp32."""
    head = model.get_output_embeddings()
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in head.parameters()):
        return _at_labels(adapter, model, batch, temperature, lambda every, targets: every.gather(1, targets))[:, 0]
    return _through_a_frozen_head(adapter, model, batch, temperature)


def _through_a_frozen_head(adapter: BackboneAdapter, model: Any, batch: Batch, temperature: float) -> Tensor:
    """A log-prob depends on its own state alone. So its gradient is taken at once, and no logits are kept or redone."""
    labelled = adapter.hidden_states(model, batch).index_select(0, batch.label_nodes)
    size, learning = _chunk_size(model, batch), labelled.requires_grad
    values, gradients = [], list[Tensor]()
    for states, targets in zip(labelled.detach().split(size), batch.targets.split(size), strict=True):
        logits = adapter.logits(model, states.requires_grad_(learning))
        scored = softmax.score(logits, targets, torch.ones_like(targets) if learning else None, temperature)
        values.append(scored.log_probs)
        if learning:
            gradients += torch.autograd.grad(logits, states, scored.gradient)
    zero = ((labelled - labelled.detach()).float() * torch.cat(gradients)).sum(1) if learning else 0  # with a gradient
    return (torch.cat(values) - zero).index_select(0, batch.label_places)


def log_probs_and_entropy(
    adapter: BackboneAdapter, model: Any, batch: Batch, temperature: float
) -> tuple[Tensor, Tensor]:
    def pick(every: Tensor, targets: Tensor) -> Tensor:
        with torch.no_grad():
            entropy = torch.special.entr(every.exp()).sum(-1, keepdim=True)
        return torch.cat([every.gather(1, targets), entropy], dim=1)

    both = _at_labels(adapter, model, batch, temperature, pick)
    return both[:, 0].contiguous(), both[:, 1].detach()


def _at_labels(
    adapter: BackboneAdapter, model: Any, batch: Batch, temperature: float, pick: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`pick` takes the log-probs of the whole vocabulary, and the targets. A label that examples share is done once."""

    def score_chunk(states: Tensor, targets: Tensor) -> Tensor:
        logits = adapter.logits(model, states).float()
        return pick((logits if temperature == 1 else logits / temperature).log_softmax(-1), targets[:, None])

    labelled = adapter.hidden_states(model, batch).index_select(0, batch.label_nodes)
    size = _chunk_size(model, batch)
    chunks = list(zip(labelled.split(size), batch.targets.split(size), strict=True))
    # The logits of several chunks are not kept for the backward pass, but computed again.
    run = score_chunk if len(chunks) == 1 else partial(checkpoint, score_chunk, use_reentrant=False)
    return torch.cat([run(*chunk) for chunk in chunks]).index_select(0, batch.label_places)


def _chunk_size(model: Any, batch: Batch) -> int:
    return labels_in_a_chunk(model.config.get_text_config().vocab_size, batch.tokens.device)
