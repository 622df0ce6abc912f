"""What a module makes of one batch."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from stagelm.batch import Batch
from stagelm.errors import StagelmError
from stagelm.hardware import placed
from stagelm.models.adapters import experts


@dataclass
class Outcome:
    """What `forward` returns. It holds sums, not means, so that batches and ranks can simply be added.

    Args:
        loss: Summed over the batch. Training divides it by the `count` of the whole optimizer step.
        count: How many things the sums are over: labels, examples or pairs. It is 0 on a rank that has no example.
        sums: More sums over the same things, by name. Each is logged as a mean, like the loss.
        details: Anything that the module's own `update_metrics` needs.
    """

    loss: Tensor
    count: int
    sums: dict[str, Tensor] = field(default_factory=dict)
    details: Any = None

    def __post_init__(self) -> None:
        self.count = operator.index(self.count)
        self.sums = {name: placed(value, self.loss.device) for name, value in self.sums.items()}
        for name, value in self.with_loss().items():
            if value.ndim:
                raise StagelmError(f"An Outcome holds sums, but its {name} has the shape {list(value.shape)}.")

    def with_loss(self) -> dict[str, Tensor]:
        return {"loss": self.loss} | self.sums


# FSDP hooks its backward pass onto the tensors that `forward` returns. In PyTorch 2.11 it looks into no dataclass.
register_pytree_node(
    Outcome, lambda whole: ([whole.loss], whole), lambda parts, whole: replace(whole, loss=next(iter(parts)))
)


def with_router_loss(forward: Callable[[], Outcome], batch: Batch, weight: float) -> Outcome:
    """Add the balancing loss of a mixture of experts.

    Transformers takes it over a whole batch, so it changes with how a batch is split. Here each example has its own,
    which counts once for each of its labels, or else for its share of what the outcome counts.
    """
    if not weight:
        return forward()
    with experts.collecting_losses() as losses:
        outcome = forward()
    if not all(example in losses for example in batch.examples):
        raise StagelmError(
            "The routers' balancing loss needs a loss that takes log_probs or hidden_states of its whole batch. "
            "To do without it, set router_loss_weight to 0."
        )
    total = outcome.loss.new_zeros(())
    if batch.examples:
        is_by_label = outcome.count == batch.label_count
        counts = batch.label_counts if is_by_label else placed(outcome.count / len(batch.examples), total.device)
        total = (torch.stack([losses[example] for example in batch.examples]) * counts).sum()
    return replace(outcome, loss=outcome.loss + weight * total, sums=outcome.sums | {"router_loss": total.detach()})
