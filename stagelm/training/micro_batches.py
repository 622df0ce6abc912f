"""A batch of any size in bounded memory: it is computed in micro-batches, whose gradients add up."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from stagelm import hardware, ranks
from stagelm.batch import Batch, Example, bucket, up_to_tokens
from stagelm.models.scoring import Scorer
from stagelm.training import checkpoints, trainers

log = logging.getLogger(__name__)

_CPU_ACTIVATIONS = 300e6  # a CPU gains little by more
_USABLE = 0.6  # of the memory that is free; the rest is for logits, and for what a layer holds meanwhile
_FEWEST_TOKENS = 512
_TOKENS_OF_MEDIA = 256  # a guess; the true number is known only once a file is decoded
_WITHOUT_GRADIENTS = 2  # times as many tokens
_LOSS_METHODS = {"forward", "training_step", "loss", "pair_losses", "backward", "optimizer_zero_grad"}
_LOSS_METHODS |= {"update_metrics", "log_probs", "hidden_states"}


def is_additive(kind: type) -> bool:
    """A subclass with a loss of its own has to say so itself: that may compare the examples of a batch."""
    declared = next(vars(base) for base in kind.__mro__ if vars(base).keys() & {"is_additive", *_LOSS_METHODS})
    return declared.get("is_additive", False)


class MicroBatches:
    """Splits a module's batches. Left out, the limit follows from the model and the device.

    On a GPU it goes by the memory that is free. On a CPU it never does, since it decides the rounding.
    """

    def __init__(self, trainer: Trainer, activations: float, limit: float | None, on_trees: bool) -> None:
        """`activations` are those of a token. `on_trees` tells whether the model computes nodes, or padded rows."""
        device, itemsize = trainer.strategy.root_device, 2 if trainers.computes_in_bf16(trainer) else 4
        self._room: float = hardware.free_bytes(device)
        if device.type == "cuda":
            self._room = max(self._room - _bytes_to_come(trainer), 0)
            tokens: float = bucket(int(0.75 * _USABLE * self._room / itemsize / activations))  # the bucket below
        else:
            tokens, self._room = _CPU_ACTIVATIONS / activations, self._room / trainer.num_devices
        self._limit, self._on_trees = limit or max(tokens, _FEWEST_TOKENS), on_trees
        self._bytes_per_token, self._has_said = activations * itemsize, False

    def split(self, batch: Batch, in_step: bool = True) -> list[list[int]]:
        """The examples of each. With `in_step`, all ranks call this together, and get equally many micro-batches."""
        limit = self._limit * (1 if torch.is_grad_enabled() else _WITHOUT_GRADIENTS)
        if self._tokens(batch) <= limit:
            groups = [list(range(len(batch.examples)))]
        else:
            groups = split_tree(batch, limit) if self._on_trees else split_rows(batch, limit)
        return groups + [[] for _ in range(ranks.largest(len(groups)) - len(groups) if in_step else 0)]

    def score(self, scorer: Scorer, batch: Batch, device: torch.device) -> Tensor:
        """[labels]: what `scorer` gives for a batch of any size. All ranks call this together."""
        groups = self.split(batch)
        if len(groups) == 1:
            return scorer(batch.to(device))
        values = torch.cat([scorer(batch.select(group).to(device)) for group in groups])
        return values[batch.labels_of([i for group in groups for i in group]).argsort()]

    def _tokens(self, batch: Batch) -> int:
        return _size(batch) if self._on_trees else len(batch.examples) * max(map(_length, batch.examples), default=0)

    @contextmanager
    def recomputing_if_needed(self, model: Any, batch: Batch) -> Iterator[None]:
        """That changes no number, so it may depend on what is free."""
        tokens = self._tokens(batch)
        is_needed = model.training and tokens > _FEWEST_TOKENS and tokens * self._bytes_per_token > _USABLE * self._room
        if not (is_needed and model.supports_gradient_checkpointing) or model.is_activation_checkpointing:
            yield
            return
        if not self._has_said:
            self._has_said = True
            log.info(f"A micro-batch of {tokens:,} tokens would not fit in memory, so its activations are recomputed")
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # that would change the graph, and with it the order of FSDP's collectives
        try:
            yield
        finally:
            model.activation_checkpointing_disable()


def _bytes_to_come(trainer: Trainer) -> int:
    """For each trained weight of this rank: its gradient, its copy in 16 bits, and until they exist two moments."""
    total = 0
    for optimizer in trainer.optimizers:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            count = weight.to_local().numel() if checkpoints.is_sharded(weight) else weight.numel()
            total += count * (4 + 2 + (0 if optimizer.state.get(weight) else 8))
    return total


def _length(example: Example) -> int:
    return len(example.tokens) + _TOKENS_OF_MEDIA * len(example.media)


def _size(batch: Batch) -> int:
    return batch.size + sum(_length(example) for example in batch.examples if example.media)


def split_rows(batch: Batch, limit: float) -> list[list[int]]:
    """Rows of like length go together, and a micro-batch is as wide as its first."""

    def width(unit: list[int]) -> int:
        return max(_length(batch.examples[i]) for i in unit)

    widest_first = sorted(batch.units(), key=width, reverse=True)
    groups = up_to_tokens(widest_first, limit, lambda units, unit: len(unit) * width(units[0] if units else unit))
    return [[i for unit in units for i in unit] for units in groups]


def split_tree(batch: Batch, limit: float) -> list[list[int]]:
    """Into micro-batches of like size, in which neighbours in the tree stay together.

    A long prefix raises the limit to twice its length, or it would be computed once for each example.
    """
    even = _size(batch) / max(math.ceil(_size(batch) / limit), 1)
    groups: list[list[int]] = []
    held, size = set[int](), 0
    for unit in sorted(batch.units(), key=lambda unit: batch.example_nodes[unit[0]][-1:].tolist()):
        nodes = set(np.concatenate([batch.example_nodes[i] for i in unit]).tolist())
        media, shared = _TOKENS_OF_MEDIA * sum(len(batch.examples[i].media) for i in unit), len(nodes & held)
        grown = size + len(nodes) - shared + media
        if not groups or (grown > 2 * shared and (grown > limit or size >= even)):
            groups.append([])
            held, grown = set(), len(nodes) + media
        groups[-1] += unit
        held |= nodes
        size = grown
    return groups
