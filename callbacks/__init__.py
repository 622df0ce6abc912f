"""Callbacks for any `Trainer`. Those that write do so under its `default_root_dir`."""

from stagelm.callbacks.before_and_after import BeforeAndAfter
from stagelm.callbacks.best_checkpoint import BestCheckpoint
from stagelm.callbacks.full_optimizer_state import FullOptimizerState
from stagelm.callbacks.last_checkpoint import LastCheckpoint
from stagelm.callbacks.log_rollouts import LogRollouts
from stagelm.callbacks.progress import Progress
from stagelm.callbacks.sample_answers import SampleAnswers
from stagelm.callbacks.save_result import SaveResult
from stagelm.callbacks.score_answers import ScoreAnswers
from stagelm.callbacks.stage_switch import StageSwitch
from stagelm.callbacks.warmup_cosine import WarmupCosine

__all__ = [
    "BeforeAndAfter",
    "BestCheckpoint",
    "FullOptimizerState",
    "LastCheckpoint",
    "LogRollouts",
    "Progress",
    "SampleAnswers",
    "SaveResult",
    "ScoreAnswers",
    "StageSwitch",
    "WarmupCosine",
]
