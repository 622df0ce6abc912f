from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.errors import StagelmError
from stagelm.evaluation import metrics
from stagelm.evaluation.collected import ANSWER_ACCURACY
from stagelm.training.trainers import module_of, validation_tags

_LOGGED_ANYWAY = ("loss", "accuracy", "reward_accuracy")


class ScoreAnswers(Callback):
    """Generate an answer to each validation prompt, and log metrics of those answers, such as `valid/field_f1`.

    Args:
        metrics: exact_match, chrf, final_number, json, field_f1, accuracy, macro_f1, or your own as module:function.
            One that `BestCheckpoint` monitors is added. A test takes the same, or else those that suit its answers.
    """

    def __init__(self, metrics: list[str] | str | None = None) -> None:
        self._asked = [metrics] if isinstance(metrics, str) else metrics or []
        self.names: list[str] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        keeper, module = BestCheckpoint.of(trainer), module_of(trainer)
        monitored = keeper.monitor.partition("/")[2].partition("/")[0] if keeper else ""
        is_ours = monitored not in _LOGGED_ANYWAY and (
            monitored in (*metrics.BUILT_IN, ANSWER_ACCURACY) or ":" in monitored
        )
        asked = [*self._asked, monitored] if is_ours else self._asked
        for name in asked:
            metrics.named("accuracy" if name == ANSWER_ACCURACY else name)
        if self._asked and not (module and (module.writes_text or module.answer_metrics)):
            raise StagelmError("ScoreAnswers needs a stagelm module that writes text, or a Decider.")
        by_token = {"accuracy": ANSWER_ACCURACY} if module and module.writes_text else {}
        names = [by_token.get(name, name) for name in asked if name != "loss"]
        self.names = list(dict.fromkeys(names)) if module else []

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        module = module_of(trainer)
        if self.names and module and module.writes_text and not module.collected.answers:  # or it has answered already
            tags = tuple(validation_tags(trainer, dataloader_idx))
            module.collected.unanswered[tags] += module.as_batch(batch).to_answer()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = module_of(trainer)
        if self.names and module:
            module.collected.names = [*module.answer_metrics, *self.names]

    on_test_epoch_end = on_validation_epoch_end
