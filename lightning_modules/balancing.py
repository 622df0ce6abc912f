"""Add the balancing loss of a mixture of experts to any module's own.

Transformers takes it over a whole batch, so it changes with how a batch is split. Here each example has its own.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from stagelm.backbones import experts
from stagelm.batch import Batch
from stagelm.errors import StagelmError
from stagelm.hardware import placed
from stagelm.lightning_modules.metrics import Outcome


def with_router_loss(forward: Callable[[], Outcome], batch: Batch, weight: float) -> Outcome:
    """An example counts once for each of its labels, or else for its share of what the outcome counts."""
    if not weight:
        return forward()
    with experts.collecting_losses() as losses:
        outcome = forward()
    if not all(example in losses for example in batch.examples):
        raise StagelmError("router_loss_weight needs a loss that takes log_probs or hidden_states of its whole batch.")
    total = outcome.loss.new_zeros(())
    if batch.examples:
        is_by_label = outcome.count == batch.label_count
        counts = batch.label_counts if is_by_label else placed(outcome.count / len(batch.examples), total.device)
        total = (torch.stack([losses[example] for example in batch.examples]) * counts).sum()
    return replace(outcome, loss=outcome.loss + weight * total, sums=outcome.sums | {"router_loss": total.detach()})
