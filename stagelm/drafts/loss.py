"""Soft cross-entropy of a draft's steps against its target, for a bounded number of labels at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from stagelm.batch import labels_in_a_chunk
from stagelm.drafts.network import Draft
from stagelm.models.next_token import WithGradients

_DECAY = 0.8  # step k weighs this to the power of k


def draft_loss(
    draft: Draft, states: Tensor, weights: Tensor, target_states: Tensor, target_logits: Callable[[Tensor], Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """`states` is [steps, labels, hidden] and `weights` [steps, labels]. Returns sums: the loss, and metrics."""
    learning, head, ids = torch.is_grad_enabled(), draft.lm_head, draft.target_ids
    decay = _DECAY ** torch.arange(len(states), device=states.device)[:, None]
    loss, covered, correct = weights.new_zeros(()), weights.new_zeros(()), weights.new_zeros(len(states))
    grad_chunks, grad_weight = [], torch.zeros_like(head.weight)
    size = labels_in_a_chunk(max(len(draft.t2d), len(states) * len(ids)), states.device)
    chunks = zip(states.detach().split(size, 1), weights.split(size, 1), target_states.split(size), strict=True)
    for chunk, chunk_weights, target_chunk in chunks:
        wanted = target_logits(target_chunk)
        highest, wanted = wanted.amax(-1), wanted.index_select(1, ids)
        likeliest, choice = wanted.max(-1)
        counted = chunk_weights * (likeliest == highest)  # where the head covers the target's own choice
        wanted = wanted.float().softmax(-1)
        logits = head(chunk.requires_grad_(learning))  # [steps, labels, draft vocabulary]
        log_probs = logits.detach().float().log_softmax(-1)
        loss = loss - ((log_probs * wanted).sum(-1) * counted * decay).sum()
        at_choice = log_probs.gather(2, choice.expand(len(states), -1)[..., None])[..., 0]
        correct += ((at_choice == log_probs.amax(-1)) * counted).sum(1)
        covered += counted[0].sum()
        if learning:
            grad_logits = log_probs.exp_().sub_(wanted).mul_((counted * decay)[..., None]).to(logits.dtype)
            grad_chunk, grad_head = torch.autograd.grad(logits, [chunk, head.weight], grad_logits)
            grad_chunks.append(grad_chunk)
            grad_weight += grad_head
    if learning:
        loss = WithGradients.apply(loss, [torch.cat(grad_chunks, 1), grad_weight], states, head.weight)
    sums = {"in_vocabulary": covered}
    for step, (hits, tries) in enumerate(zip(correct, weights.sum(1), strict=True)):
        sums |= {f"accuracy_{step}": hits, f"tries_{step}": tries}
    return loss, sums


def shares(means: dict[str, float]) -> dict[str, float]:
    """Near the start of a sequence a later step has nothing to predict, so each metric is over its step's tries."""
    metrics = {name: value for name, value in means.items() if not name.startswith("tries_")}
    for name in metrics.keys() - {"loss"}:
        metrics[name] /= means[f"tries_{name.removeprefix('accuracy_') if name != 'in_vocabulary' else 0}"] or 1
    return metrics
