"""The samples of one optimizer step, from all ranks, and what training takes from them."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch

from stagelm.batch import Batch
from stagelm.hardware import placed
from stagelm.rollouts.objective import Tokens
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.sample import Sample, Status, to_json
from stagelm.rollouts.scoring import example_of, notes, response_mask, scores_of


def mark_for_training(group: Sequence[Sample], advantages: dict[int, float]) -> None:
    """The samples that will be trained on are those with an advantage. These go by place in the group."""
    for i, advantage in advantages.items():
        if group[i].effective_response_length:
            notes(group[i])["advantage"] = advantage


def is_trained(sample: Sample) -> bool:
    return "advantage" in (sample.train_metadata or ())


def tree_of(
    groups: Iterable[tuple[Prompt, Sequence[Sample]]], replays: bool, step_labels: int = 0
) -> tuple[list[Sample], Batch]:
    pairs = [(sample, prompt) for prompt, group in groups for sample in group if is_trained(sample)]
    examples = [example_of(sample, prompt, replays) for sample, prompt in pairs]
    return [sample for sample, _ in pairs], Batch.from_examples(examples, step_labels)


@dataclass(eq=False)
class Rollout:
    seed: int  # names it
    groups: list[list[Sample]]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]

    @cached_property
    def _lengths(self) -> list[int]:
        return [sample.effective_response_length for sample in self.samples if is_trained(sample)]

    @property
    def labels(self) -> int:
        return sum(self._lengths)

    def tokens(
        self, samples: Sequence[Sample], by_sample: bool, scorers: Iterable[str], device: torch.device
    ) -> Tokens:
        """For some of its samples. The weights of all its tokens sum to `labels`, by which the loss is divided."""
        masks = [response_mask(sample) for sample in samples]
        bears_loss, ends = np.concatenate([np.zeros(0, bool), *masks]), list(accumulate(map(len, masks)))

        def column(value_of: Callable[[Sample], Any]) -> torch.Tensor:
            values = np.empty(len(bears_loss), np.float32)
            for sample, mask, end in zip(samples, masks, ends, strict=True):
                values[end - len(mask) : end] = value_of(sample)
            return placed(values[bears_loss], device)

        mean_length = self.labels / max(len(self._lengths), 1)
        return Tokens(
            weights=column(lambda sample: mean_length / sample.effective_response_length if by_sample else 1),
            advantages=column(lambda sample: notes(sample)["advantage"]),
            rollout=column(lambda sample: sample.rollout_log_probs or np.nan),
            scores={scorer: column(partial(scores_of, scorer)) for scorer in scorers},
        )

    def metrics(self, reward_key: str | None) -> dict[str, float]:
        samples = self.samples
        statuses = Counter(sample.status for sample in samples)
        metrics = {f"status/{s}": statuses[s] / len(samples) for s in Status if s != Status.PENDING}
        metrics["response_length"] = fmean(sample.response_length for sample in samples)
        metrics["trained_share"] = len(self._lengths) / len(samples)
        rewarded = [sample for sample in samples if sample.is_usable and sample.reward is not None]
        if rewarded:
            metrics["reward"] = fmean(sample.reward_value(reward_key) for sample in rewarded)
        parts = [notes(sample)["rewards"] for sample in rewarded if len(notes(sample).get("rewards", ())) > 1]
        if parts:
            metrics |= {f"reward/{name}": fmean(rewards[name] for rewards in parts) for name in parts[0]}
        return metrics

    def state(self) -> dict[str, Any]:
        return {"seed": self.seed, "groups": [list(map(to_json, group)) for group in self.groups]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(state["seed"], [[Sample.from_dict(json.loads(line)) for line in group] for group in state["groups"]])
