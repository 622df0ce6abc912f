"""On-policy distillation: GRPO in which a teacher gives each token its advantage."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stagelm import ranks
from stagelm.batch import Batch
from stagelm.errors import StagelmError, at_least, printable
from stagelm.lightning_modules.grpo import GRPO
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.rewards import RewardSetting
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.scoring import FrozenModel, example_of


class Distiller(GRPO):
    """The student samples, and each token's advantage is the teacher's log-prob minus the student's.

    Args:
        base: The student: a hub name, a model folder or a run folder.
        teacher: The same for the teacher. It must have the student's vocabulary.
        teacher_revision: A branch, tag or commit on the hub.
        teacher_weight: Of the teacher's advantage, beside that of the rewards.
        rewards: As for GRPO. Their advantage is added to that of each token.
        group_size: Responses to each prompt. With rewards, two or more.
    """

    kind = "Distiller"

    def __init__(
        self,
        base: str,
        teacher: str,
        teacher_revision: str | None = None,
        teacher_weight: float = 1.0,
        rewards: RewardSetting = None,
        group_size: int = 2,
        **kwargs: Any,
    ) -> None:
        teacher = str(Path(teacher).resolve() if Path(teacher).is_dir() else teacher)
        super().__init__(base, rewards=rewards, group_size=group_size, **kwargs)
        at_least(0, teacher_weight=teacher_weight)
        if self.hparams["drop_flat_groups"]:
            raise StagelmError("drop_flat_groups does not apply to a Distiller, which learns from every response.")
        self.objective = replace(self.objective, teacher_weight=teacher_weight)

    def setup(self, stage: str) -> None:
        name, revision, trust = (self.hparams[key] for key in ("teacher", "teacher_revision", "trust_remote_code"))
        teacher = ranks.first_then_rest(lambda: FrozenModel(name, revision, "auto", trust))
        theirs, ours = teacher.tokenizer.get_vocab(), self.prepare_tokenizer().get_vocab()
        if differing := sorted(theirs.items() ^ ours.items(), key=lambda entry: entry[1]):
            raise StagelmError(
                f"The teacher {name} has another vocabulary than the student: {len(theirs):,} tokens against "
                f'{len(ours):,}, differing first at id {differing[0][1]}, "{printable(differing[0][0])}". A teacher '
                "must score the student's very tokens. For a TinyLM student, set its tokenizer to the teacher."
            )
        self.frozen["teacher"] = teacher
        super().setup(stage)

    @property
    def context(self) -> int:
        return min(super().context, self.frozen["teacher"].context or super().context)

    def judge(self, prompts: Sequence[Prompt], samples: Sequence[Sample]) -> dict[str, list[float]]:
        """Without rewards, `loss` is the teacher's loss on the student's tokens."""
        examples = [
            example_of(sample, prompt) for prompt, sample in zip(prompts, samples, strict=True) if sample.is_usable
        ]
        losses = (-self.score("teacher", Batch.from_examples(examples))).tolist()
        figures = super().judge(prompts, samples) | {"teacher_loss": losses}
        return figures if self.rewards else figures | {"loss": losses, "reward": []}
