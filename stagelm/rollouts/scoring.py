"""Between samples and the log-probs that a model gives to their responses."""

from collections.abc import Sequence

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


def by_response(values: Tensor, samples: Sequence[Sample]) -> list[list[float]]:
    """From `log_probs` to a list for each sample, with 0 at tokens that bear no loss."""
    flat, lists = iter(values.tolist()), []
    for sample in samples:
        lists.append([next(flat) if bears_loss else 0.0 for bears_loss in response_mask(sample)])
    return lists
