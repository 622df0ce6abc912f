from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import ranks
from stagelm.batch import Example
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.errors import StagelmError
from stagelm.evaluation import metrics
from stagelm.evaluation.collected import ANSWER_ACCURACY
from stagelm.training.interfaces import Module
from stagelm.training.trainers import module_of, validation_tags

_LOGGED_ANYWAY = ("loss", "accuracy", "reward_accuracy")


class ScoreAnswers(Callback):
    """Generate an answer to each validation prompt, and log metrics of those answers, such as `valid/field_f1`.

    Args:
        metrics: exact_match, chrf, final_number, json, field_f1, accuracy, macro_f1, or your own as module:function.
            One that `BestCheckpoint` monitors is added. A test takes the same, or else those that suit its answers.
    """

    ROWS_AT_ONCE = 64

    def __init__(self, metrics: list[str] | str | None = None) -> None:
        self._asked = [metrics] if isinstance(metrics, str) else metrics or []
        self.names: list[str] = []
        self._waiting: dict[tuple[str, ...], list[Example]] = {}  # by the tags of their loader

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
            waiting = self._waiting.setdefault(tuple(validation_tags(trainer, dataloader_idx)), [])
            waiting += module.as_batch(batch).to_answer()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = module_of(trainer)
        if self.names and module:
            self._answer(module)
            module.collected.names = [*module.answer_metrics, *self.names]

    def _answer(self, module: Module) -> None:
        waiting, self._waiting = self._waiting, {}
        for tags, examples in waiting.items():
            examples.sort(key=lambda example: len(example.tokens))
            most = ranks.largest(len(examples))  # FSDP needs every rank for each call
            for start in range(0, most, self.ROWS_AT_ONCE):
                module.collected.add_answers(tags, module.answer(examples[start : start + self.ROWS_AT_ONCE]))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = module_of(trainer)
        if self.names and module:
            module.collected.names = [*module.answer_metrics, *self.names]
