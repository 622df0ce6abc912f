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
    rollout: Tensor  # log-probs, as the engine gave them
    old: Tensor | None  # of the weights that made the rollout; None if those are the present ones
    reference: Tensor | None
    teacher: Tensor | None


@dataclass(frozen=True)
class Objective:
    clip_high: float
    kl_weight: float
    importance_cap: float | None
    teacher_weight: float = 0.0

    def __call__(self, log_probs: Tensor, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum of the tokens' losses, and plain sums of what is logged beside it."""
        old = log_probs.detach() if tokens.old is None else tokens.old
        advantage, sums = tokens.advantages, {"rollout_gap": (old - tokens.rollout).abs().sum()}
        if tokens.teacher is not None:
            advantage = advantage + self.teacher_weight * (tokens.teacher - old)
            sums["teacher_kl"] = (old - tokens.teacher).sum()
        ratio = _ratio(log_probs, old)
        plain, clipped = ratio * advantage, ratio.clamp(1 - _CLIP_LOW, 1 + self.clip_high) * advantage
        losses, sums["clip_share"] = -torch.where(clipped < plain, clipped, plain), (clipped < plain).sum()
        if self.importance_cap is not None:
            losses = losses * _ratio(old, tokens.rollout).clamp(max=self.importance_cap)
        if tokens.reference is not None:
            divergence = _ratio(tokens.reference, log_probs) - (tokens.reference - log_probs) - 1
            losses, sums["kl"] = losses + self.kl_weight * divergence, divergence.sum()
        return (losses * tokens.weights).sum(), sums


def _ratio(log_above: Tensor, log_below: Tensor) -> Tensor:
    return (log_above - log_below).clamp(max=_LARGEST_LOG_RATIO).exp()
