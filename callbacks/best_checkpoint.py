import logging
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from stagelm import files, ranks
from stagelm.callbacks.bucket_sync import BucketSync
from stagelm.errors import StagelmError, did_you_mean
from stagelm.runs.run import Run
from stagelm.training import checkpoints
from stagelm.training.interfaces import VALID_LOSS
from stagelm.training.trainers import is_dry_run, is_fitting, stage_number, validation_examples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Best:
    path: Path
    step: int
    value: float  # of the monitored metric


class BestCheckpoint(Checkpoint):
    """Keep each stage's best checkpoint, as `checkpoints/stageN-best.ckpt`.

    Args:
        monitor: The logged metric to go by. `valid/loss` is the mean over all loss-bearing validation tokens.
        mode: Whether its lowest or its highest value is the best.
        min_examples: On fewer validation examples chance would choose, so the stage's last weights stand, and the
            file holds those that were validated last. A run that is resumed keeps the number that it began with.
    """

    def __init__(self, monitor: str = VALID_LOSS, mode: Literal["min", "max"] = "min", min_examples: int = 30) -> None:
        if mode not in ("min", "max"):
            raise StagelmError(f"BestCheckpoint's mode is {mode}; it can be min or max.")
        self.monitor, self.mode, self.min_examples = monitor, mode, min_examples
        self._sign = 1 if mode == "min" else -1
        self._run = Run(Path(), must_exist=False)
        self._scores: dict[int, tuple[int, float]] = {}  # by stage: the step, and the metric times the sign
        self._undecided: set[int] = set()  # the stages with too few examples

    @classmethod
    def of(cls, trainer: Trainer) -> Self | None:
        return next((callback for callback in trainer.checkpoint_callbacks if isinstance(callback, cls)), None)

    def best(self, stage: int) -> Best | None:
        """None if nothing was chosen."""
        return None if stage in self._undecided else self.kept(stage)

    def kept(self, stage: int) -> Best | None:
        if stage not in self._scores:
            return None
        step, score = self._scores[stage]
        return Best(self._path(stage), step, self._sign * score)

    @property
    def best_model_path(self) -> str:
        """What Lightning loads for `ckpt_path="best"`: the best of the latest stage."""
        return str(self._path(max(self._scores))) if self._scores else ""

    def _path(self, stage: int) -> Path:
        return self._run.checkpoint(f"stage{stage}-best")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        checkpoints.use_atomic_writes(trainer)
        BucketSync.add_to(trainer)
        self._run = Run.of(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drop_missing(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.restore_checkpoint_after_setup:  # then there were no scores yet at the fit's start
            self._drop_missing(trainer)

    def _drop_missing(self, trainer: Trainer) -> None:
        """After a resume, keep the scores whose weights can still be had."""
        origin = Path(trainer.ckpt_path).parent if trainer.ckpt_path else self._run.checkpoints
        self._scores = ranks.on_first(lambda: {n: s for n, s in self._scores.items() if self._fetch(n, origin)})

    def _fetch(self, stage: int, origin: Path) -> bool:
        path, step = self._path(stage), self._scores[stage][0]
        for source in dict.fromkeys([path, origin / path.name]):
            try:
                if checkpoints.read(source, verify=True)["global_step"] != step:
                    continue
            except StagelmError:
                continue
            if source != path:
                with files.atomic(path) as partial:
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial)
            return True
        log.warning(f"{path} is missing, damaged or not of step {step}, so the stage's best so far is forgotten")
        return False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_fitting(trainer) or is_dry_run(trainer):
            return
        if self.monitor not in trainer.callback_metrics:
            logged = ", ".join(trainer.callback_metrics)
            raise StagelmError(
                f"BestCheckpoint monitors {self.monitor}, but the module logs only: {logged}."
                + did_you_mean(self.monitor, trainer.callback_metrics)
            )
        stage = stage_number(trainer)
        score = self._sign * ranks.gather(float(trainer.callback_metrics[self.monitor]))[0]
        examples = validation_examples(trainer)
        if examples is not None and examples < self.min_examples and stage not in self._undecided:
            self._undecided.add(stage)
            if trainer.is_global_zero:
                log.info(
                    f"Stage {stage} ends on its last weights: to choose the best takes {self.min_examples} validation "
                    f"examples, and it has {examples}"
                )
        is_best = score <= self._scores.get(stage, (0, math.inf))[1]  # of equals, the later
        if math.isfinite(score) and (is_best or stage in self._undecided):
            self._scores[stage] = (trainer.global_step, score)
            checkpoints.save(trainer, self._path(stage))

    def state_dict(self) -> dict[str, Any]:
        choosing = {"min_examples": self.min_examples, "undecided": sorted(self._undecided)}
        return {"scores": dict(self._scores), "monitor": [self.monitor, self.mode]} | choosing

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored = state_dict["monitor"]
        self.min_examples, self._undecided = state_dict["min_examples"], set(state_dict["undecided"])
        self._scores = dict(state_dict["scores"]) if stored == [self.monitor, self.mode] else {}
        if state_dict["scores"] and not self._scores and ranks.is_first():
            log.warning(f"The best checkpoints so far went by {stored[0]}; from here on they go by {self.monitor}")
