"""Speak up if rollouts teach nothing."""

import logging
from collections.abc import Iterable, Sequence

from stagelm import ranks
from stagelm.errors import StagelmError, printable
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.rollout import Rollout
from stagelm.rollouts.sample import Sample, Status
from stagelm.rollouts.scoring import notes

log = logging.getLogger(__name__)

_NAMED_CAUSES, _PATIENCE = 5, 10


class Health:
    def __init__(self) -> None:
        self._causes: set[str] = set()
        self._failed_rollouts = self._flat_rollouts = 0

    def name_failures(self, samples: Iterable[tuple[Prompt, Sample]]) -> None:
        """The first few causes are named; the rest show in the curve of statuses."""
        for prompt, sample in samples:
            cause = str(sample.metadata.get("error"))
            is_new = sample.status == Status.FAILED and cause not in self._causes
            if is_new and len(self._causes) < _NAMED_CAUSES and ranks.is_first():
                self._causes.add(cause)
                log.warning(printable(f"{prompt.file}:{prompt.line}: a sample failed and is left out: {cause}"))

    def check_failures(self, prompts: Sequence[Prompt], rollout: Rollout, steps_done: int) -> None:
        groups = zip(prompts, rollout.groups, strict=True)
        self.name_failures((prompt, sample) for prompt, group in groups for sample in group)
        has_failed = all(sample.status == Status.FAILED for sample in rollout.samples)
        self._failed_rollouts = self._failed_rollouts + 1 if has_failed else 0
        if self._failed_rollouts >= (_PATIENCE if steps_done else 1):
            first = rollout.samples[0].metadata.get("error")
            raise StagelmError(f"Every sample fails. The first sample of step {steps_done + 1} failed with: {first}")

    def check_rewards(self, rollout: Rollout) -> None:
        learns = any(notes(sample).get("advantage") for sample in rollout.samples)
        self._flat_rollouts = 0 if learns else self._flat_rollouts + 1
        if self._flat_rollouts == _PATIENCE and ranks.is_first():
            log.warning(
                f"In {_PATIENCE} rollouts no group had rewards that differ, so nothing is learned. The task may be too "
                "hard or too easy, or the reward may not fit the responses: see train/samples in TensorBoard."
            )
