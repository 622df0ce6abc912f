"""The log-probs that a frozen model gives to tokens: a teacher, a reference, or a model under evaluation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from stagelm import progress, ranks
from stagelm.batch import Batch, Example, common_prefix, up_to_tokens
from stagelm.models import weights
from stagelm.models.dtypes import Frozen
from stagelm.models.log_probs import log_probs
from stagelm.models.source import ModelSource
from stagelm.reading.rows import batched

Scorer = Callable[[Batch], Tensor]  # gives the log-probs of a batch's labels

_NODES_AT_ONCE = 1024
_SORTED_TOGETHER = 4096  # examples


def load_scorer(source: ModelSource, device: torch.device, frozen: Frozen, temperature: float = 1.0) -> Scorer:
    """The model is whole on each rank. All ranks call this together."""
    model = ranks.first_then_rest(lambda: weights.for_scoring(source, device, frozen))
    return partial(log_probs, source.adapter, model, temperature=temperature)


def by_example(log_probs: Tensor, batch: Batch) -> Tensor:
    """[examples]: sums of [labels]. In the same order on any device, as `index_add` would not."""
    counts = batch.on_host.label_counts.tolist()
    return torch.stack([part.sum() for part in log_probs.split(counts)]) if counts else log_probs[:0]


@torch.no_grad()
def score_examples(
    scorer: Scorer, examples: Iterator[Example], device: torch.device, work: str
) -> Iterator[tuple[Example, float]]:
    """This rank's share of the examples, in another order, each with the sum of its labels' log-probs.

    The ranks take batches in turns. One that has none left gets an empty one, as FSDP needs.
    """
    for turn in progress.shown(batched(_sorted_batches(examples), ranks.count()), work, "batches"):
        share = turn[ranks.rank()] if ranks.rank() < len(turn) else []
        batch = Batch.from_examples(share).to(device)
        yield from zip(share, by_example(scorer(batch), batch).tolist(), strict=True)


def _sorted_batches(examples: Iterator[Example]) -> Iterator[list[Example]]:
    """Sorted, so that examples which begin alike share their nodes."""

    def new_nodes(batch: list[Example], example: Example) -> int:
        return len(example.tokens) - (common_prefix(batch[-1].tokens, example.tokens) if batch else 0)

    for many in batched(examples, _SORTED_TOGETHER):
        yield from up_to_tokens(sorted(many, key=lambda example: example.tokens.tobytes()), _NODES_AT_ONCE, new_nodes)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


@contextmanager
def without_lora(model: nn.Module) -> Iterator[None]:
    _enable_lora(model, False)
    try:
        yield
    finally:
        _enable_lora(model, True)


def _enable_lora(model: nn.Module, enabled: bool) -> None:
    """PEFT's switch also changes `requires_grad`, which FSDP must not see."""
    before = {weight: weight.requires_grad for weight in model.parameters()}
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.enable_adapters(enabled)
    for weight, requires_grad in before.items():
        weight.requires_grad_(requires_grad)
