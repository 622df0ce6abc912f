"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from stagelm.errors import StagelmError, at_least
from stagelm.plan import derive_seed


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. With nothing set, greedily.

    Args:
        temperature: 0 is greedy. Left out, it is 1 if `top_k` or `top_p` is set, and 0 otherwise.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens that together have this probability.
        seed: With the prompt's index, it decides the draws, however the prompts are batched.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        at_least(0, temperature=self.temperature)
        at_least(1, top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise StagelmError(f"top_p must be above 0 and at most 1, but is {self.top_p}.")

    @property
    def used_temperature(self) -> float:
        default = 1.0 if self.top_k or self.top_p else 0.0
        return default if self.temperature is None else self.temperature

    def log_probs(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """At the temperature, or at 1 if that is 0; `top_k` and `top_p` do not count."""
        return (logits.float() / (self.temperature or 1)).log_softmax(-1).gather(1, chosen[:, None])[:, 0]

    def choose(self, logits: Tensor, places: Sequence[tuple[int, int]]) -> Tensor:
        """Pick a token for each row of `logits` [rows, vocabulary]; a place is a prompt's index and a step."""
        temperature = self.used_temperature
        if temperature == 0:
            return logits.argmax(-1)
        scores: Any = (logits.float() - logits.amax(-1, keepdim=True)) / temperature
        unused: Any = None
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(unused, scores)
        if self.top_p:
            scores = TopPLogitsWarper(self.top_p)(unused, scores)
        cumulative = scores.softmax(-1).cumsum(-1)
        # In (0, 1], in steps that fp32 holds exactly, so that no token without probability can be drawn.
        draws = np.array([derive_seed(self.seed, prompt, step) for prompt, step in places]) % 2**24 + 1
        shares = torch.from_numpy(draws[:, None] / 2**24).float().to(cumulative.device)
        return torch.searchsorted(cumulative, shares * cumulative[:, -1:])[:, 0]


GREEDY = Sampling()
