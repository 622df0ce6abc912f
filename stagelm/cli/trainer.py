"""`stagelm fit`, `estimate`, `validate` and `test`: LightningCLI, with our callbacks, defaults and strategy."""

import logging
import os
import re
import warnings
from typing import Any, Literal, NoReturn

import torch
import yaml
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim import Optimizer
from transformers.utils.logging import disable_progress_bar

import stagelm.datamodules  # noqa: F401 - so that a config can name its classes without their module
from stagelm import callbacks, hardware, user_code
from stagelm.cli import config_files, demo, estimate, memory, mistakes, results, stored_classes
from stagelm.cli.arguments import TRAINER_COMMANDS, TRUST
from stagelm.cli.failures import shared_failure
from stagelm.cli.jobs import Job
from stagelm.cli.precision import usual_precision
from stagelm.errors import StagelmError, at_least
from stagelm.lightning_modules.base import BaseModule
from stagelm.strategies import FSDP2Strategy
from stagelm.training.interfaces import RolloutModule

_SETTABLE_CALLBACKS: dict[str, type[Callback]] = {
    "warmup_cosine": callbacks.WarmupCosine,
    "last_checkpoint": callbacks.LastCheckpoint,
    "sample_answers": callbacks.SampleAnswers,
    "score_answers": callbacks.ScoreAnswers,
    "log_rollouts": callbacks.LogRollouts,
}
_MONITOR_HELP = "The metric that picks each stage's best checkpoint. Left out: valid/loss, or for GRPO valid/reward."
_MODE_HELP = "Whether its lowest or its highest value is the best. Needed only for a metric of your own."
_EPILOG = f"With {TRUST}, code that comes with a run or its base is executed. With --json, estimate prints JSON."
_TRAINER_DEFAULTS = {
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def run(argv: list[str]) -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # where `--trainer.profiler` reports
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", "LightningCLI's args parameter|.*LeafSpec|.*no `val_dataloader`|Total length of")
    disable_progress_bar()
    hardware.keep_freed_memory()
    as_json = argv[0] == "estimate" and "--json" in argv
    try:
        with user_code.guarded() as guard:
            line = config_files.read_command_line([own for own in argv if not (as_json and own == "--json")], guard)
            _Command(line).run(as_json)
    except MisconfigurationException as error:
        raise StagelmError(str(error)) from error


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """The cause alone, without pages of usage."""
        if not self.exit_on_error:
            super().error(message, ex)
        raise StagelmError(mistakes.explain(message, [action.dest for action in self._actions]))


class _Command(LightningCLI):
    model: BaseModule

    def __init__(self, line: config_files.CommandLine) -> None:
        self._line, self._command = line, line.command
        super().__init__(
            BaseModule,
            subclass_mode_model=True,
            args=line.flags,
            run=False,  # with no subcommands, since the parser would check each setting once more for them
            parser_class=_Parser,
            parser_kwargs={
                "prog": f"stagelm {self._command}",
                "description": TRAINER_COMMANDS[self._command],
                "epilog": _EPILOG,
            },
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=str, required=True, help="The folder for all that the run writes.")
        parser.add_argument("--threads", type=int | None, help="CPU threads on a node, divided among its processes.")
        parser.add_subclass_arguments(BaseModule, "model", skip={"optimizer"}, required=True)
        parser.add_subclass_arguments(LightningDataModule, "data", required=True, fail_untyped=False)
        parser.add_subclass_arguments(
            Optimizer, "optimizer", skip={"params", "lr"}, instantiate=False, fail_untyped=False
        )
        for key, callback in _SETTABLE_CALLBACKS.items():
            parser.add_class_arguments(callback, key)
        parser.add_argument("--best_checkpoint.monitor", type=str | None, help=_MONITOR_HELP)
        parser.add_argument("--best_checkpoint.mode", type=Literal["min", "max"] | None, help=_MODE_HELP)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to use in place of the run's own.")
        parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})

    def _set_seed(self) -> None:
        try:
            super()._set_seed()
        except ValueError as error:
            raise StagelmError(f"seed_everything: {error}") from error

    def before_instantiate_classes(self) -> None:
        if self._line.run and not self._line.trusts_code:
            stored_classes.check(yaml.safe_load(self.parser.dump(self.config, skip_validation=True)), self._line.run)
        settings = self._get(self.config, "model").get("init_args", {})
        if self._line.trusts_code and "trust_remote_code" in settings:
            settings["trust_remote_code"] = True
        # Once it is parsed, a normalization that the user chose looks like the default.
        if "normalize_answers" in settings and self._names("normalization") and not self._names("normalize_answers"):
            settings["normalize_answers"] = True

    def _names(self, setting: str) -> bool:
        return any(re.search(rf'^--model\.(init_args\.)?{setting}\b|\b{setting}"?:', part) for part in self._line.flags)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # the parser wraps whatever a constructor raises
            raise error.__cause__ if isinstance(error.__cause__, StagelmError) else error from None

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        optimizer = self._get(self.config, "optimizer")
        if optimizer:
            self.model.optimizer_factory = lambda groups: instantiate_class(groups, optimizer.as_dict())

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = dict(self._get(self.config_init, "trainer")) | kwargs
        if config["default_root_dir"] is not None:
            raise StagelmError("trainer.default_root_dir is not used. Set run_dir instead.")
        if isinstance(config["strategy"], str) and re.search("spawn|fork|notebook", config["strategy"]):
            raise StagelmError(f"The command starts its own processes. Use the strategy ddp, not {config['strategy']}.")
        on_gpu = config["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()
        on_mps = config["accelerator"] in ("auto", "gpu", "mps") and torch.backends.mps.is_available()
        if on_mps and config["accelerator"] == "auto" and config["strategy"] != "auto":  # MPS is a single device
            config["accelerator"], on_mps = "cpu", False
        if config["precision"] is None and not config["plugins"]:
            is_sharded = config["strategy"] == "fsdp" or isinstance(config["strategy"], FSDP2Strategy)
            config["precision"] = usual_precision("cuda" if on_gpu else "mps" if on_mps else "cpu", is_sharded)
        if config["strategy"] == "fsdp":
            config["strategy"] = FSDP2Strategy()
        if config["max_epochs"] is None:
            config["max_epochs"] = -1
        self._wants_tensorboard = config["logger"] in (None, True) and not config["fast_dev_run"]
        config["logger"] = config["logger"] is not True and (config["logger"] or False)
        config["callbacks"] = self._callbacks(config)
        config["default_root_dir"] = os.path.expanduser(self._get(self.config, "run_dir"))  # noqa: PTH111
        try:
            return Trainer(**config)
        except (ValueError, TypeError) as error:
            raise StagelmError(f"trainer: {error}") from error

    def _callbacks(self, config: dict[str, Any]) -> list[Callback]:
        """The user's own add to the standard ones, and replace one of the same class."""
        own = config["callbacks"] or []
        own = own if isinstance(own, list) else [own]
        settable = {key: self._get(self.config_init, key) for key in _SETTABLE_CALLBACKS}
        standard = [callbacks.FullOptimizerState(), callbacks.StageSwitch(), settable["warmup_cosine"]]
        loggers = config["logger"] if isinstance(config["logger"], list) else [config["logger"]]
        if self.model.writes_text and (
            self._wants_tensorboard or any(isinstance(o, TensorBoardLogger) for o in loggers)
        ):
            standard.append(settable["sample_answers"])
        if isinstance(self.model, RolloutModule) or settable["log_rollouts"].save_every:
            standard.append(settable["log_rollouts"])
        standard += [settable["score_answers"], callbacks.SaveResult()]
        if config["enable_checkpointing"] is not False:
            standard += [self._best_checkpoint(), settable["last_checkpoint"]]
        if config["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in own):
            standard.append(callbacks.Progress())
        return [callback for callback in standard if not any(isinstance(c, type(callback)) for c in own)] + own

    def _best_checkpoint(self) -> callbacks.BestCheckpoint:
        given, (monitor, mode) = self._get(self.config, "best_checkpoint"), self.model.monitor
        if given.monitor:
            return callbacks.BestCheckpoint(given.monitor, given.mode or results.mode_of(given.monitor))
        return callbacks.BestCheckpoint(monitor, given.mode or mode)

    def run(self, as_json: bool) -> None:
        """Start the processes first, so that rank 0 can decide for all of them where the run goes on."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_none=False, skip_validation=True))
        at_least(1, threads=config["threads"])
        threads = config["threads"] or (None if "OMP_NUM_THREADS" in os.environ else torch.get_num_threads())
        job = Job(self.trainer, self.model, self.datamodule, config, self._line, self._wants_tensorboard)

        def work() -> None:
            self.model.trainer = self.trainer
            self.trainer.strategy.connect(self.model)
            self.trainer.strategy.setup_environment()
            if threads:
                torch.set_num_threads(max(threads // self.trainer.num_devices, 1))
            with shared_failure(self.trainer.strategy.launcher), memory.explained(self.trainer, config):
                if "demo" in self._line.configs:
                    demo.write_data()
                if self._command == "fit":
                    job.fit()
                elif self._command == "estimate":
                    estimate.run(self.trainer, self.model, self.datamodule, config, as_json)
                else:
                    job.evaluate(self._command)

        strategy: Any = self.trainer.strategy
        if strategy.launcher:
            try:
                strategy.cluster_environment.validate_settings(self.trainer.num_devices, self.trainer.num_nodes)
            except ValueError as error:
                raise StagelmError(str(error)) from error
            strategy.launcher.launch(work, trainer=self.trainer)
        else:
            work()
