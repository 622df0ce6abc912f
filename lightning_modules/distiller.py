"""On-policy distillation: GRPO in which a teacher gives each token its advantage."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from stagelm import ranks
from stagelm.batch import Batch
from stagelm.errors import StagelmError, at_least, printable
from stagelm.lightning_modules.grpo import GRPO, Sums
from stagelm.models import folders
from stagelm.models.fingerprints import Expected, Fingerprint, described
from stagelm.models.scoring import by_example
from stagelm.models.source import ModelSource, absolute_name
from stagelm.rollouts.objective import Tokens
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.rewards import RewardSetting
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.scoring import example_of
from stagelm.training import checkpoints
from stagelm.training.interfaces import VALID_LOSS


class Distiller(GRPO):
    """The student samples, and each token's advantage is the teacher's log-prob minus the student's.

    Beside these settings it takes those of `GRPO`.

    Args:
        base: The student: a hub name, a model folder or a run folder.
        teacher: The same for the teacher. It must have the student's vocabulary.
        teacher_revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        teacher_weight: Of the teacher's advantage, beside that of the rewards.
        rewards: As for GRPO. Their advantage is added to that of each token.
        group_size: Responses to each prompt. With rewards, two or more.
    """

    kind = "Distiller"
    is_additive = True
    needs_rewards = False

    def __init__(
        self,
        base: str,
        teacher: str,
        *,
        teacher_revision: str | None = None,
        teacher_weight: float = 1.0,
        rewards: RewardSetting = None,
        group_size: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(base, rewards=rewards, group_size=group_size, **kwargs)
        at_least(0, teacher_weight=teacher_weight)
        if self.hparams["drop_flat_groups"]:
            raise StagelmError(
                "A Distiller learns from every response, so drop_flat_groups does not apply. Leave it out."
            )
        self.hparams["teacher"] = absolute_name(teacher)
        if not rewards:
            self.monitor = VALID_LOSS, "min"
        self._teacher_commit = teacher_revision
        self._teacher_vocab_size = sys.maxsize
        self._expected_teacher = Expected()

    def setup(self, stage: str) -> None:
        name, stored = self.hparams["teacher"], self.backbone.result_record.get("teacher")
        if stored:
            self._teacher_commit = stored["revision"]
            self._expect_teacher(stored["fingerprint"])
        teacher = ModelSource(name, self._teacher_commit, "auto", self.backbone.trust_remote_code)
        if not teacher.folder:
            self._teacher_commit = teacher.pin_revision()
        theirs, ours = ranks.first_then_rest(lambda: teacher.tokenizer.get_vocab()), self.tokenizer.get_vocab()
        differing = sorted(theirs.items() ^ ours.items(), key=lambda entry: entry[1])
        if differing:
            raise StagelmError(
                f"The teacher {name} has another vocabulary than the student: {len(theirs):,} tokens against "
                f'{len(ours):,}, differing first at id {differing[0][1]}, "{printable(differing[0][0])}". A teacher '
                "must score the student's very tokens. For a TinyLM student, set its tokenizer to the teacher."
            )
        super().setup(stage)
        self.scorers["teacher"] = self.load_scorer(teacher)
        ranks.first_then_rest(lambda: self._expect_teacher(teacher.fingerprint()))
        self.backbone.context_limit = teacher.context or sys.maxsize
        self._teacher_vocab_size = teacher.config().get_text_config().vocab_size

    def _expect_teacher(self, seen: Fingerprint | str | None) -> None:
        if differences := self._expected_teacher.differences(seen):
            raise StagelmError(
                f"The student learned from {described(differences)} than its teacher {self.hparams['teacher']} has "
                "now. If you still have the earlier teacher, point at it with --model.teacher PATH. If not, begin a "
                "new run."
            )

    def reward(self, sample: Sample) -> None:
        """Two models with one tokenizer may pad their tables to different sizes."""
        if sample.is_usable and max(sample.tokens) >= self._teacher_vocab_size:
            sample.fail("the student wrote an id that is no token")
        super().reward(sample)

    def advantages(self, group: Sequence[Sample]) -> dict[int, float]:
        """A response teaches something whatever its reward, and without one."""
        by_reward = super().advantages(group)
        return {i: by_reward.get(i, 0.0) for i, sample in enumerate(group) if sample.is_usable}

    def loss(self, log_probs: Tensor, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        gain = tokens.scores["teacher"] - tokens.old(log_probs)
        advantages = tokens.advantages + self.hparams["teacher_weight"] * gain
        loss, sums = super().loss(log_probs, replace(tokens, advantages=advantages))
        return loss, sums | {"teacher_kl": -gain.sum()}

    @property
    def validation_loss(self) -> str:
        return "reward" if self.rewards else "teacher_loss"

    def sample_sums(self, prompts: Sequence[Prompt], samples: Sequence[Sample]) -> list[Sums]:
        """With the teacher's loss on the student's tokens."""
        usable = [(sample, prompt) for prompt, sample in zip(prompts, samples, strict=True) if sample.is_usable]
        batch = Batch.from_examples([example_of(*pair) for pair in usable])
        losses = zip(
            (-by_example(self.score("teacher", batch), batch)).tolist(), batch.label_counts.tolist(), strict=True
        )
        failed = math.log(len(self.tokenizer)), 1  # or failing would look good
        return [
            (sums if self.rewards else {}) | {"teacher_loss": next(losses) if sample.is_usable else failed}
            for sample, sums in zip(samples, super().sample_sums(prompts, samples), strict=True)
        ]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.STATE]["teacher_revision"] = self._teacher_commit
        checkpoint[checkpoints.STATE]["teacher_fingerprint"] = self._expected_teacher.text

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        commit = checkpoint[checkpoints.STATE]["teacher_revision"]
        if "teacher" in self.scorers and commit != self._teacher_commit:
            raise StagelmError(f"The checkpoint's teacher is of revision {commit}. Set teacher_revision to that.")
        self._teacher_commit = commit
        self._expect_teacher(checkpoint[checkpoints.STATE]["teacher_fingerprint"])

    def describe(self) -> folders.Record:
        teacher = {"name": self.hparams["teacher"], "revision": self._teacher_commit}
        fingerprint = self._expected_teacher.text
        known = {"teacher": teacher | {"fingerprint": fingerprint}} if fingerprint else {}
        return super().describe() | known
