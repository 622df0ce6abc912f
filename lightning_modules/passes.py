"""A batch of any size in bounded memory: it is computed in passes, whose gradients add up."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stagelm import hardware, ranks
from stagelm.batch import Batch, Example, bucket
from stagelm.kernels.packed import PackedLinear

log = logging.getLogger(__name__)

_CPU_VALUES = 230e6  # activations. A CPU gains little by more.
_GPU_SHARE = 0.25
_FEWEST_TOKENS = 512
_TOKENS_OF_MEDIA = 256  # a guess; the true number is known only once a file is decoded
_WITHOUT_GRADIENTS = 2  # times as many tokens
_WITHOUT_OUR_BLOCKS = 2.5  # times as many values are kept
_OF_THE_LOSS = {"forward", "training_step", "training_loss", "loss", "pair_losses", "backward", "optimizer_zero_grad"}
_OF_THE_LOSS |= {"update_metrics", "log_probs", "hidden_states"}


def is_additive(kind: type) -> bool:
    """A subclass with a loss of its own has to say so itself: that may compare the examples of a batch."""
    own = next(vars(base) for base in kind.__mro__ if vars(base).keys() & {"is_additive", *_OF_THE_LOSS})
    return own.get("is_additive", False)


def values_a_token(blocks: Sequence[nn.Module], on_cpu: bool) -> float:
    """How many the backward pass needs: about one for each input and output of a linear layer."""
    total = 0.0
    for block in blocks:
        layers = (layer for name, layer in block.named_modules() if "lora_" not in name)
        total += sum(map(_features, layers)) * (1 if on_cpu and "forward" in vars(block) else _WITHOUT_OUR_BLOCKS)
    return max(total, 1)


def _features(layer: nn.Module) -> int:
    if isinstance(layer, nn.Linear | PackedLinear):
        return layer.in_features + layer.out_features
    return sum(layer.weight.shape) if isinstance(layer, Conv1D) else 0


@dataclass
class Passes:
    """The limit follows from the model and the kind of device, never from what is free: it decides the rounding.

    Args:
        limit: The most tokens in a pass, unless one example has more.
        bytes_a_token: Of activations.
        room: The bytes that were free before the first pass.
        on_trees: Whether the model computes a batch's nodes, and not padded rows.
    """

    limit: float
    bytes_a_token: float
    room: float
    on_trees: bool
    _has_said: bool = False

    @classmethod
    def on(
        cls,
        device: torch.device,
        values_a_token: float,
        itemsize: int,
        limit: float | None,
        processes: int,
        on_trees: bool,
    ) -> "Passes":
        on_gpu = device.type == "cuda"
        values = (
            _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory / itemsize if on_gpu else _CPU_VALUES
        )
        room = hardware.free_bytes(device) / (1 if on_gpu else processes)
        tokens = bucket(int(0.75 * values / values_a_token)) if on_gpu else values / values_a_token  # the bucket below
        return cls(limit or max(tokens, _FEWEST_TOKENS), values_a_token * itemsize, room, on_trees)

    def split(self, batch: Batch, in_step: bool = True) -> list[list[int]]:
        """The examples of each pass. With `in_step`, all ranks call this together, and get equally many passes."""
        limit = self.limit * (1 if torch.is_grad_enabled() else _WITHOUT_GRADIENTS)
        if self._tokens(batch) <= limit:
            own = [list(range(len(batch.examples)))]
        else:
            own = split_tree(batch, limit) if self.on_trees else split_rows(batch, limit)
        return own + [[] for _ in range(ranks.largest(len(own)) - len(own) if in_step else 0)]

    def _tokens(self, batch: Batch) -> int:
        return _size(batch) if self.on_trees else len(batch.examples) * max(map(_length, batch.examples), default=0)

    @contextmanager
    def recomputing_if_needed(self, model: Any, batch: Batch) -> Iterator[None]:
        """That changes no number, so it may depend on what is free."""
        tokens = self._tokens(batch)
        is_needed = model.training and tokens > _FEWEST_TOKENS and tokens * self.bytes_a_token > 0.6 * self.room
        if not (is_needed and model.supports_gradient_checkpointing) or model.is_activation_checkpointing:
            yield
            return
        if not self._has_said:
            self._has_said = True
            log.info(f"A pass of {tokens:,} tokens would not fit in memory, so its activations are recomputed")
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # that would change the graph, and with it the order of FSDP's collectives
        try:
            yield
        finally:
            model.activation_checkpointing_disable()


def _length(example: Example) -> int:
    return len(example.tokens) + _TOKENS_OF_MEDIA * len(example.media)


def _size(batch: Batch) -> int:
    return batch.size + sum(_length(example) for example in batch.examples if example.media)


def split_rows(batch: Batch, limit: float) -> list[list[int]]:
    """Rows of like length go together, and a pass is as wide as its first."""
    widths = {tuple(unit): max(_length(batch.examples[i]) for i in unit) for unit in batch.units()}
    passes: list[list[int]] = []
    width = 0
    for unit in sorted(widths, key=lambda unit: -widths[unit]):
        if not passes or (len(passes[-1]) + len(unit)) * width > limit:
            passes.append([])
            width = widths[unit]
        passes[-1] += unit
    return passes


def split_tree(batch: Batch, limit: float) -> list[list[int]]:
    """Into passes of like size, in which neighbours in the tree stay together.

    A long prefix raises the limit to twice its length, or it would be computed once for each example.
    """
    even = _size(batch) / max(math.ceil(_size(batch) / limit), 1)
    passes: list[list[int]] = []
    held, size = set[int](), 0
    for unit in sorted(batch.units(), key=lambda unit: batch.example_nodes[unit[0]][-1:].tolist()):
        nodes = set(np.concatenate([batch.example_nodes[i] for i in unit]).tolist())
        media, shared = _TOKENS_OF_MEDIA * sum(len(batch.examples[i].media) for i in unit), len(nodes & held)
        grown = size + len(nodes) - shared + media
        if not passes or (grown > 2 * shared and (grown > limit or size >= even)):
            passes.append([])
            held, grown = set(), len(nodes) + media
        passes[-1] += unit
        held |= nodes
        size = grown
    return passes
