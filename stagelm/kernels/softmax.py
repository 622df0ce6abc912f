"""From logits to the log-probs of their targets, and to the gradient, while each row is in a core's cache."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagelm.hardware import fast_paths_are_on
from stagelm.simd.launch import kernel, threads
from stagelm.simd.matrices import exp, scratch, share
from stagelm.simd.vectors import ACTIVATION_TYPES, LANES, Array, largest, load, load_or, maximum, splat, store, total


class Scored(NamedTuple):
    log_probs: Tensor  # [labels], in fp32
    is_likeliest: Tensor  # [labels]
    gradient: Tensor  # for the logits, of minus the weighted sum of the log-probs; empty without weights


@torch.no_grad()
def score(logits: Tensor, targets: Tensor, weights: Tensor | None, temperature: float = 1.0) -> Scored:
    """`logits` are [labels, vocabulary]."""
    if len(targets) and logits.is_cpu and logits.dtype in ACTIVATION_TYPES and fast_paths_are_on():
        if not 0 <= int(targets.min()) <= int(targets.max()) < logits.shape[1]:
            raise IndexError(f"A target lies outside the vocabulary of {logits.shape[1]:,} tokens.")
        log_probs, behind = logits.new_empty(2, len(logits), dtype=torch.float32)
        gradient = logits.new_empty(0 if weights is None else len(logits), logits.shape[1])
        factors = log_probs if weights is None else weights.float() / temperature
        _score(threads(), logits.contiguous(), targets, factors, 1 / temperature, log_probs, behind, gradient)
        return Scored(log_probs, behind == 0, gradient)
    scores, places = logits.float() if temperature == 1 else logits.float() / temperature, targets[:, None]
    probabilities = scores.softmax(-1)
    behind = scores.amax(-1) - scores.gather(1, places)[:, 0]
    log_probs = probabilities.amax(-1).log() - behind  # by way of the likeliest token, which cannot underflow
    if weights is None:
        return Scored(log_probs, behind == 0, logits[:0])
    factors = weights[:, None].float() / temperature
    gradient = probabilities.mul_(factors).scatter_add_(1, places, -factors)
    return Scored(log_probs, behind == 0, gradient.to(logits.dtype))


@kernel
def _score(
    task: int,
    tasks: int,
    logits: Array,
    targets: Array,
    factors: Array,
    sharpness: float,
    log_probs: Array,
    behind: Array,
    gradient: Array,
) -> None:
    size, row = logits.shape[1], scratch(1, logits.shape[1])
    for i in range(*share(task, tasks, len(logits))):
        highest, sums = splat(-np.inf), splat(0)
        for j in range(0, size, LANES):
            value = load_or(logits, i, j, -np.inf) * sharpness
            store(row, 0, j, value)
            highest = maximum(highest, value)
        top = largest(highest)
        behind[i] = top - row[0, targets[i]]
        for j in range(0, size, LANES):
            value = exp(load_or(row, 0, j, -np.inf) - top)
            store(row, 0, j, value)
            sums += value
        whole = total(sums)
        log_probs[i] = -behind[i] - np.log(whole)
        if len(gradient):
            row[0, targets[i]] -= whole
            for j in range(0, size, LANES):
                store(gradient, i, j, load(row, 0, j) * (factors[i] / whole))
