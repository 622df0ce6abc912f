"""Advantages and the clipped objective of GRPO (Shao et al., 2024).

Beyond the paper: the upper clip can differ from the lower, the mean can be over tokens, and a truncated importance
weight can make up for an engine whose probabilities differ from the trainer's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stagelm.rollouts.sample import Sample

_CLIP_LOW = 0.2
_LARGEST_LOG_RATIO = 20  # so that no exponential overflows


def advantages(group: Sequence[Sample], reward_key: str | None) -> dict[int, float]:
    """By place in the group, for the samples that count. The deviation is that of a sample, with n - 1."""
    rewards = {i: s.reward_value(reward_key) for i, s in enumerate(group) if s.is_usable and s.reward is not None}
    if len(set(rewards.values())) < 2:
        return dict.fromkeys(rewards, 0.0)
    values = np.array(list(rewards.values()))
    return dict(zip(rewards, ((values - values.mean()) / (values.std(ddof=1) + 1e-6)).tolist(), strict=True))


@dataclass(frozen=True)
class Tokens:
    """One value for each loss-bearing token of a batch."""

    weights: Tensor
    advantages: Tensor  # of the token's sample
    rollout: Tensor  # log-probs, as the engine gave them; NaN where a generate function kept none
    scores: dict[str, Tensor]  # log-probs, by the name of the model that gave them

    def at(self, labels: Tensor) -> "Tokens":
        scores = {name: values[labels] for name, values in self.scores.items()}
        return Tokens(self.weights[labels], self.advantages[labels], self.rollout[labels], scores)

    def old(self, log_probs: Tensor) -> Tensor:
        """Of the weights that made the rollout, given those of the present ones."""
        return self.scores.get("old", log_probs.detach())


@dataclass(frozen=True)
class Objective:
    clip_high: float
    kl_weight: float
    importance_cap: float | None

    def __call__(self, log_probs: Tensor, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum of the tokens' losses, and plain sums of what is logged beside it."""
        old, reference = tokens.old(log_probs), tokens.scores.get("reference")
        rollout = torch.where(tokens.rollout.isnan(), old, tokens.rollout)
        advantage, sums = tokens.advantages, {"rollout_gap": (old - rollout).abs().sum()}
        ratio = _ratio(log_probs, old)
        plain, clipped = ratio * advantage, ratio.clamp(1 - _CLIP_LOW, 1 + self.clip_high) * advantage
        losses, sums["clip_share"] = -torch.where(clipped < plain, clipped, plain), (clipped < plain).sum()
        if self.importance_cap is not None:
            losses = losses * _ratio(old, rollout).clamp(max=self.importance_cap)
        if reference is not None:
            divergence = _ratio(reference, log_probs) - (reference - log_probs) - 1
            losses, sums["kl"] = losses + self.kl_weight * divergence, divergence.sum()
        return (losses * tokens.weights).sum(), sums


def _ratio(log_above: Tensor, log_below: Tensor) -> Tensor:
    return (log_above - log_below).clamp(max=_LARGEST_LOG_RATIO).exp()
