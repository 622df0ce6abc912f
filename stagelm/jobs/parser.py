"""LightningCLI's parser, with our sections."""

from typing import Literal

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from torch.optim import Optimizer

import stagelm.datamodules  # noqa: F401 - so that a config can name its classes without their module
from stagelm import callbacks
from stagelm.lightning_modules import BaseModule

CALLBACKS: dict[str, type[Callback]] = {
    "warmup_cosine": callbacks.WarmupCosine,
    "last_checkpoint": callbacks.LastCheckpoint,
    "sample_answers": callbacks.SampleAnswers,
    "score_answers": callbacks.ScoreAnswers,
    "log_rollouts": callbacks.LogRollouts,
    "verdict": callbacks.BeforeAndAfter,
}
_MONITOR = "The metric that picks each stage's best checkpoint. Left out: valid/loss, or for GRPO valid/reward."
_MODE = "Whether its lowest or its highest value is the best. Needed only for a metric of your own."
_FOLDS = (
    "A Decider without validation rows is calibrated by cross-validation with this many folds; 0 for none. Left out: "
    "5 for under 4,000 rows, which are then all trained on."
)
_EPILOG = (
    "With --trust_remote_code, code that comes with a run or its base is executed. With --json, estimate prints JSON."
)
_TRAINER_DEFAULTS = {"log_every_n_steps": 10, "num_sanity_val_steps": 0, "enable_model_summary": False}


def make_parser(command: str) -> LightningArgumentParser:
    description = "Every key of a config is also a flag, and later ones win."
    parser = LightningArgumentParser(
        prog=f"stagelm {command}", description=description, epilog=_EPILOG, exit_on_error=False
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file, or the name of a recipe.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The seed of all that is random.")
    parser.add_argument("--run_dir", type=str, required=True, help="The folder for all that the run writes.")
    parser.add_argument("--threads", type=int | None, help="CPU threads on a node, divided among its processes.")
    parser.add_subclass_arguments(BaseModule, "model", skip={"optimizer"}, required=True)
    parser.add_subclass_arguments(LightningDataModule, "data", required=True, fail_untyped=False)
    parser.add_subclass_arguments(Optimizer, "optimizer", skip={"params", "lr"}, instantiate=False, fail_untyped=False)
    for key, callback in CALLBACKS.items():
        parser.add_class_arguments(callback, key)
    parser.add_argument("--best_checkpoint.monitor", type=str | None, help=_MONITOR)
    parser.add_argument("--best_checkpoint.mode", type=Literal["min", "max"] | None, help=_MODE)
    parser.add_argument("--calibration_folds", type=int | None, help=_FOLDS)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to use in place of the run's newest.")
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    return parser
