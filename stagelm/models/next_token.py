"""Next-token cross-entropy, with logits for the labelled nodes only, and for a bounded number of them at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stagelm.batch import Batch, labels_in_a_chunk
from stagelm.kernels import softmax


def next_token_loss(
    hidden: Tensor, head: Callable[[Tensor], Tensor], head_weights: Iterable[Tensor], vocab_size: int, batch: Batch
) -> tuple[Tensor, Tensor]:
    """The sum of the loss, and the number of right predictions. `hidden` is [nodes, size].

    Each chunk's gradient is taken at once, so its logits need not be kept or redone.
    """
    labelled = hidden.index_select(0, batch.label_nodes)
    learning = torch.is_grad_enabled()
    trained = [weight for weight in head_weights if learning and weight.requires_grad]
    size = labels_in_a_chunk(vocab_size, hidden.device)
    loss, correct = hidden.new_zeros(2, dtype=torch.float32)
    state_gradients, weight_gradients = [], [torch.zeros_like(weight) for weight in trained]
    chunks = (tensor.split(size) for tensor in (labelled.detach(), batch.targets, batch.weights))
    for states, targets, weights in zip(*chunks, strict=True):
        logits = head(states.requires_grad_(learning))  # [labels, vocabulary]
        scored = softmax.score(logits, targets, weights if learning else None)
        loss = loss - (scored.log_probs * weights).sum()
        correct = correct + (scored.is_likeliest * weights).sum()
        if learning:
            grad_states, *grad_weights = torch.autograd.grad(logits, [states, *trained], scored.gradient)
            state_gradients.append(grad_states)
            for total, part in zip(weight_gradients, grad_weights, strict=True):
                total += part
    if learning:
        loss = WithGradients.apply(loss, [torch.cat(state_gradients), *weight_gradients], labelled, *trained)
    return loss, correct


class WithGradients(torch.autograd.Function):
    """Ties a value into the graph, given its gradient for each input."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factor for gradient in ctx.saved_tensors)
