"""The Trainer of a job: Lightning's, with our callbacks, precision and strategy."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from transformers import PreTrainedConfig

from stagelm import callbacks, hardware
from stagelm.errors import StagelmError
from stagelm.evaluation.results import mode_of
from stagelm.jobs import cluster
from stagelm.kernels import int8
from stagelm.lightning_modules import BaseModule
from stagelm.runs.config import Config
from stagelm.strategies import FSDP2Strategy
from stagelm.training import slurm, trainers
from stagelm.training.interfaces import RolloutModule

log = logging.getLogger(__name__)

_GOOD_IN_INT8, _NARROWEST_IN_INT8 = ("llama", "gpt2"), 512


def make_trainer(
    config: Config, root: Path, options: dict[str, Any], settable: dict[str, Any], model: BaseModule, tensorboard: bool
) -> Trainer:
    """`options` are the section `trainer`, and `settable` the callbacks that have a section; all instantiated."""
    if options["default_root_dir"] is not None:
        raise StagelmError("trainer.default_root_dir is not used. Set run_dir instead.")
    if isinstance(options["strategy"], str) and re.search("spawn|fork|notebook", options["strategy"]):
        raise StagelmError(f"A job starts its own processes. Use the strategy ddp, not {options['strategy']}.")
    if options["accelerator"] == "auto":
        options["accelerator"] = hardware.usual_device()
    device_type = options["accelerator"]
    if device_type == "gpu":
        device_type = "mps" if torch.backends.mps.is_available() else "cuda"
    if options["strategy"] == "fsdp":
        options["strategy"] = FSDP2Strategy()
    if options["precision"] is None and not options["plugins"]:
        is_sharded = isinstance(options["strategy"], FSDP2Strategy)
        options["precision"] = usual_precision(device_type if device_type in ("cuda", "mps") else "cpu", is_sharded)
    options |= cluster.suit(options, _listed(options["plugins"]))
    if options["max_epochs"] is None:
        options["max_epochs"] = -1
    options["logger"] = options["logger"] is not True and (options["logger"] or False)
    options["default_root_dir"] = root

    standard = [callbacks.FullOptimizerState(), callbacks.StageSwitch(), settable["warmup_cosine"]]
    if model.writes_text and (tensorboard or _has(options["logger"], TensorBoardLogger)):
        standard.append(settable["sample_answers"])
    if isinstance(model, RolloutModule) or settable["log_rollouts"].save_every:
        standard.append(settable["log_rollouts"])
    standard += [settable["score_answers"], callbacks.SaveResult(), settable["verdict"]]
    if options["enable_checkpointing"] is not False:
        monitor, mode = config["best_checkpoint.monitor"], config["best_checkpoint.mode"]
        mode = mode or (model.monitor[1] if monitor == model.monitor[0] else mode_of(monitor))
        standard += [callbacks.BestCheckpoint(monitor, mode), settable["last_checkpoint"]]
    added = _listed(options["callbacks"])  # the user's add to the standard ones, and replace one of the same class
    if options["enable_progress_bar"] is not False and not _has(added, ProgressBar):
        standard.append(callbacks.Progress())
    options["callbacks"] = [callback for callback in standard if not _has(added, type(callback))] + added
    try:
        trainer = Trainer(**options)
    except (ValueError, TypeError) as error:
        raise StagelmError(f"trainer: {error}") from error
    slurm.ignore_hpc_checkpoints(trainer)
    return trainer


def _listed(option: Any) -> list[Any]:
    return option if isinstance(option, list) else [option] if option else []


def _has(option: Any, kind: type) -> bool:
    return any(isinstance(item, kind) for item in _listed(option))


def usual_precision(device_type: str, is_sharded: bool) -> str:
    if hardware.has_native_bf16(device_type):
        return "bf16-mixed"
    if device_type != "cuda":
        return "32-true"
    if is_sharded:
        log.warning("This GPU has no bf16, and fsdp takes no float16, so it computes in fp32. ddp would be faster")
        return "32-true"
    log.info(
        "This GPU has no bf16, so it computes in float16, with loss scaling. If the loss overflows, as Gemma's can, "
        "set --trainer.precision 32-true"
    )
    return "16-mixed"


def is_int8_better(config: PreTrainedConfig, trainer: Trainer) -> bool:
    """For a frozen base: if its matmuls are faster that way, and it is of a kind that was measured to lose nothing."""
    is_known = config.model_type in _GOOD_IN_INT8 and config.hidden_size >= _NARROWEST_IN_INT8
    is_here = trainer.strategy.root_device.type == "cpu" and hardware.fast_paths_are_on() and trainer.num_nodes == 1
    return is_known and is_here and int8.input_type(trainers.frozen(trainer, "int8").dtype) is not None
