"""The settings that shape training, by which a command tells whether a run is its own."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.callbacks import WarmupCosine
from stagelm.cli.run_folder import Settings, differences, stage_of
from stagelm.errors import StagelmError, printable
from stagelm.models.bases import by_content
from stagelm.models.folders import model_folder
from stagelm.tokenization.training import KINDS
from stagelm.training import checkpoints
from stagelm.training.interfaces import StagedData

IN_CHECKPOINT = "stagelm_settings"

_NOT_SHAPING: tuple[str, ...] = ("activation_checkpointing", "compile", "dtype", "attention", "trust_remote_code")
_NOT_SHAPING += ("server_url", "server_concurrency", "server_timeout", "server_retries", "feature_cache_gb")
_NOT_SHAPING += ("normalize_answers",)  # a run that is resumed has its tokenizer
_NOT_SHAPING += ("tokens_per_pass", "sampler_dtype")
_OFF_IF_ABSENT: tuple[str, ...] = ("use_rslora", "use_dora", "zero_init")  # the first release's runs name none of them
_OFF_IF_ABSENT += ("add_prefix_space", "router_loss_weight", "replay_routing", "slime_args")
_FOLDERS = {"tokenizer": "tokenizer.json", "base": "*.safetensors", "teacher": "*.safetensors"}
_FILES = ("draft_template", "draft_config")


def may_change_on_resume(name: str) -> bool:
    """These leave a checkpoint's weights, optimizer state and position meaningful."""
    sections = ("warmup_cosine.", "trainer.gradient_clip", "best_checkpoint.")
    return name.endswith((" lr", ".lr", "dropout")) or name.startswith(sections)


def of_model(config: dict[str, Any], kind: type, left_out: Collection[str] = ()) -> Settings:
    arguments = {name: value for name, value in config["model"].get("init_args", {}).items() if name not in left_out}
    arguments = {name: value for name, value in arguments.items() if value or name not in _OFF_IF_ABSENT}
    settings = {f"model.{name}": value for name, value in arguments.items() if name not in _NOT_SHAPING}
    paths = {name: Path(value) for name, value in arguments.items() if isinstance(value, str) and value not in KINDS}
    for name, path in paths.items():  # by content, so that they may move but not change
        if name in _FOLDERS and path.is_dir():
            is_a_run = (path / "run.json").exists()
            settings[f"model.{name}"] = by_content(model_folder(path) if is_a_run else path, _FOLDERS[name])
        elif name in _FOLDERS and path.is_absolute():
            raise StagelmError(
                f"model.{name}: {printable(str(path), 300)} is neither a run folder nor a model folder. If it has "
                f"moved, point at it with --model.{name} PATH."
            )
        elif name in _FILES and path.is_file():
            settings[f"model.{name}"] = f"SHA-256 {files.sha256(path)[:12]}"
    return {"model": kind.__name__} | settings


def advice(config: dict[str, Any], changed: Collection[str]) -> str:
    """A line for each folder that differs, since a hash does not say which is meant."""
    arguments = config["model"].get("init_args", {})
    return "".join(
        f"\n{printable(str(arguments[name]), 300)} is not the {name} that the run began on. If that one has moved, "
        f"point at it with --model.{name} PATH."
        for name in _FOLDERS
        if f"model.{name}" in changed and name in arguments and arguments[name] not in KINDS
    )


def of_run(config: dict[str, Any], kind: type, data: StagedData, schedule: WarmupCosine) -> Settings:
    """Devices, strategy and precision do not count: a run may move to other hardware."""
    settings = of_model(config, kind) | data.settings()
    settings |= {name: config[name] for name in ("seed_everything", "optimizer")}
    for name in ("accumulate_grad_batches", "limit_train_batches", "gradient_clip_val", "gradient_clip_algorithm"):
        settings[f"trainer.{name}"] = config["trainer"][name]
    settings |= {f"best_checkpoint.{name}": value for name, value in config["best_checkpoint"].items()}
    return settings | {f"warmup_cosine.{name}": getattr(schedule, name) for name in config["warmup_cosine"]}


def changed_since(checkpoint: dict[str, Any], path: Path, settings: Settings) -> dict[str, str]:
    if checkpoints.STATE not in checkpoint:
        raise StagelmError(f"{path} was not saved by a stagelm module.")
    if IN_CHECKPOINT in checkpoint:
        return differences(checkpoint[IN_CHECKPOINT], settings)
    hparams = checkpoint.get("hyper_parameters", {})  # all that a plain Trainer keeps
    stored = {f"model.{name}": value for name, value in hparams.items() if name not in (*_FOLDERS, *_FILES)}
    known = [name for name in stored if name in settings]
    return differences({name: stored[name] for name in known}, {name: settings[name] for name in known})


def has_new_files(settings: Settings, done: int) -> bool:
    """Whether the stages after the first `done` train on a file that those did not."""
    used = {stage_of(name): set(value) for name, value in settings.items() if name.endswith("train (SHA-256)")}
    return set().union(*used.values()) != set().union(*(hashes for stage, hashes in used.items() if stage <= done))
