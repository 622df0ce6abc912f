"""Between samples and the log-probs that a model gives to their responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from stagelm.batch import Example
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.sample import Sample


def response_mask(sample: Sample) -> np.ndarray:
    return np.array([1] * sample.response_length if sample.loss_mask is None else sample.loss_mask, bool)


def example_of(sample: Sample, prompt: Prompt, replays: bool = False) -> Example:
    start = len(sample.tokens) - sample.response_length
    mask = np.concatenate([np.zeros(start, bool), response_mask(sample)])
    experts = np.asarray(sample.rollout_routed_experts, np.int16) if replays else None
    tokens = np.array(sample.tokens, np.int64)
    return Example(tokens, mask, start, prompt.file, prompt.line, prompt.media, routed_experts=experts)


def notes(sample: Sample) -> dict[str, Any]:
    if sample.train_metadata is None:
        sample.train_metadata = {}
    return sample.train_metadata


def keep_scores(samples: Sequence[Sample], scorer: str, log_probs: Tensor) -> None:
    """Give each sample its part of a batch's `log_probs`, with 0 at tokens that bear no loss."""
    name, values = f"{scorer}_log_probs", iter(log_probs.tolist())
    for sample in samples:
        _holder(sample, name)[name] = [next(values) if bears_loss else 0.0 for bears_loss in response_mask(sample)]


def scores_of(scorer: str, sample: Sample) -> list[float]:
    name = f"{scorer}_log_probs"
    return _holder(sample, name)[name]


def _holder(sample: Sample, name: str) -> dict[str, Any]:
    """The sample's fields if one of them has that name, and else its notes."""
    return vars(sample) if name in vars(sample) else notes(sample)
