import logging
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from stagelm import checkpoints, files, ranks
from stagelm.contracts import VALID_LOSS, is_dry_run, stage_number
from stagelm.errors import StagelmError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Best:
    path: Path
    step: int
    loss: float


class BestCheckpoint(Checkpoint):
    """Keep each stage's checkpoint with the lowest validation loss, as `checkpoints/stageN-best.ckpt`.

    Args:
        monitor: The logged figure to minimise. Ours is the mean over all loss-bearing validation tokens.
    """

    def __init__(self, monitor: str = VALID_LOSS) -> None:
        self.monitor = monitor
        self._folder = Path()
        self._scores: dict[int, tuple[int, float]] = {}  # by stage: step and loss

    @classmethod
    def of(cls, trainer: Trainer) -> Self | None:
        return next((callback for callback in trainer.checkpoint_callbacks if isinstance(callback, cls)), None)

    def best(self, stage: int) -> Best | None:
        return Best(self._path(stage), *self._scores[stage]) if stage in self._scores else None

    @property
    def best_model_path(self) -> str:
        """What Lightning loads for `ckpt_path="best"`: the best of the latest stage."""
        return str(self._path(max(self._scores))) if self._scores else ""

    def _path(self, stage: int) -> Path:
        return self._folder / f"stage{stage}-best.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        checkpoints.use_atomic_writes(trainer)
        self._folder = checkpoints.folder_of(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.restore_checkpoint_after_setup:  # then there were no scores yet at the fit's start
            self._settle(trainer)

    def _settle(self, trainer: Trainer) -> None:
        """After a resume, keep the scores whose weights can still be had."""
        origin = Path(trainer.ckpt_path).parent if trainer.ckpt_path else self._folder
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
        if trainer.state.fn != "fit" or trainer.sanity_checking or is_dry_run(trainer):
            return
        if self.monitor not in trainer.callback_metrics:
            logged = ", ".join(trainer.callback_metrics)
            raise StagelmError(f"BestCheckpoint monitors {self.monitor}, but the module logs only: {logged}.")
        stage = stage_number(trainer)
        loss = ranks.gather(float(trainer.callback_metrics[self.monitor]))[0]
        if math.isfinite(loss) and loss <= self._scores.get(stage, (0, math.inf))[1]:  # of equals, the later
            self._scores[stage] = (trainer.global_step, loss)
            checkpoints.save(trainer, self._path(stage))

    def state_dict(self) -> dict[str, Any]:
        return {"scores": dict(self._scores)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scores = dict(state_dict["scores"])
