from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import progress, ranks
from stagelm.errors import StagelmError, at_least
from stagelm.evaluation.collected import ROWS_AT_ONCE
from stagelm.evaluation.verdict import Grades, Verdict, changes_of, grades_of
from stagelm.models.scoring import evaluating
from stagelm.training import checkpoints, trainers

_WRITTEN_ROWS, _OTHER_ROWS = 200, 1000
_BATCHES = 30  # of a module that has only a batch's sums to give, so that there is something to resample


class BeforeAndAfter(Callback):
    """Score the model on held-out rows before the first step, and after the last. Put it after `SaveResult`.

    Args:
        rows: The most rows to score; 0 for none. Left out: 200 if the model has to write answers, and else 1,000.

    Attributes:
        verdict: Once the fit has ended.
    """

    def __init__(self, rows: int | None = None) -> None:
        at_least(0, rows=rows)
        self._limit = rows
        self.before: Grades = {}
        self.after: Grades = {}
        self.verdict: Verdict | None = None
        self._stage = 0  # the first that `before` has not been through

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not (trainers.module_of(trainer) and trainers.data_of(trainer)):
            raise StagelmError("BeforeAndAfter needs a stagelm module and a stagelm datamodule.")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """For stages that are added to a run, the run is what came before."""
        data, history = trainers.data_of(trainer), pl_module.history
        assert data and data.plan
        stage = data.plan.stages[min(data.finished_stages, len(data.plan.stages) - 1)]
        if self._stage != stage.number:
            is_at_start = (history.epoch, history.batch) == (stage.first_epoch, 0)
            self.before, self._stage = self._grade(trainer, pl_module) if is_at_start else {}, stage.number

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        plan, history = trainers.plan_of(trainer), pl_module.history
        if trainers.is_dry_run(trainer) or not (plan and history.totals) or self._limit == 0:
            return
        trainer.strategy.model_to_device()
        self.after = self._grade(trainer, pl_module)
        loaders, is_test = self.loaders(trainer, pl_module)
        last = [epoch.valid_loss for epoch in history.totals if epoch.stage == history.totals[-1].stage]
        self.verdict = Verdict(
            changes_of(self.before, self.after),
            sum(len(loader.split) for loader in loaders),
            "test" if is_test else "held_out",
            [loss for loss in last if loss is not None],
            history.epoch >= plan.epochs,
        )

    def loaders(self, trainer: Trainer, module: Any) -> tuple[list[Any], bool]:
        """With whether they are of the test rows."""
        data, rows = trainers.data_of(trainer), self._limit or (_WRITTEN_ROWS if module.writes_text else _OTHER_ROWS)
        assert data
        if self._limit == 0:
            return [], False
        size = ROWS_AT_ONCE * trainer.world_size
        if not (module.writes_text or module.answer_metrics):
            held = sum(len(loader.split) for loader in data.held_out_batches(rows, size)[0])
            size = max(held // _BATCHES, 1 if module.is_additive else data.stage_files[-1].batch_size)
            size = min(size, data.stage_files[-1].batch_size)
        return data.held_out_batches(rows, size)

    def _grade(self, trainer: Trainer, module: Any) -> Grades:
        is_wanted = trainer.limit_val_batches and not trainers.is_dry_run(trainer)
        batches = (batch for loader in self.loaders(trainer, module)[0] if is_wanted for batch in loader)
        answers = []
        with evaluating(module), trainer.precision_plugin.forward_context():
            for batch in progress.shown(batches, "Scoring held-out rows", "batches"):
                answers += module.graded(trainer.strategy.batch_to_device(batch))
        checkpoints.reshard(module)
        return grades_of([answer for share in ranks.gather(answers) for answer in share])

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self._stage, "before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stage, self.before = state_dict["stage"], state_dict["before"]
