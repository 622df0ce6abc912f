"""What shapes a run, and how that differs from what a command asks for."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stagelm import files, migrations
from stagelm.encoding.training import KINDS
from stagelm.errors import StagelmError, printable
from stagelm.models.fingerprints import of_weights
from stagelm.models.folders import model_folder
from stagelm.runs.config import CLASSES, Config
from stagelm.training.interfaces import StagedData
from stagelm.training.optimizers import CLIP_NORM

IN_CHECKPOINT = "stagelm_settings"

_SIZES = ("epochs", "lr", "batch_size", "max_length")
SHAPE = ("vocab_size", "hidden_size", "num_layers", "num_heads", "intermediate_size")
_OF_THE_MODULE = tuple(f"model.{name}" for name in ("lora_rank", "sft_weight", *SHAPE))
# Left out, each of these is worked out as the run begins.
DECIDED = (
    *_OF_THE_MODULE,
    "calibration_folds",
    "best_checkpoint.monitor",
    "trainer.gradient_clip_val",
    "data.holdout",
    *(f"data.{name}" for name in _SIZES),
)
_SECTIONS = (*CLASSES, "seed_everything", "warmup_cosine", "best_checkpoint", "calibration_folds")
_OF_THE_TRAINER = ("accumulate_grad_batches", "limit_train_batches", "gradient_clip_val", "gradient_clip_algorithm")
# These are for each command to give anew. So are devices and precision, since a run may move to other hardware.
_OF_A_COMMAND = {"model.activation_checkpointing", "model.compile", "model.attention", "model.trust_remote_code"}
_OF_A_COMMAND |= {"model.server_url", "model.server_concurrency", "model.server_timeout", "model.server_retries"}
_OF_A_COMMAND |= {"data.test", "data.cache_dir"}
# A run keeps these, but the user may change them.
_CHANGEABLE = {"model.dtype", "model.sampler_dtype", "model.tokens_per_pass", "model.feature_cache_gb"}
_CHANGEABLE |= {"calibration_folds", "data", "data.max_bad_share", "data.stages"}
_FOLDERS = ("model.tokenizer", "model.base", "model.teacher")
_FILES = ("model.draft_template", "model.draft_config")


@dataclass(frozen=True)
class Change:
    name: str
    stage: int  # 0 for a setting of the whole run
    before: str
    now: str

    def __str__(self) -> str:
        return f"\n  {f'stage {self.stage} ' if self.stage else ''}{self.name}: was {self.before}, is now {self.now}"

    @property
    def keeps_a_checkpoint_valid(self) -> bool:
        """Whether its weights, optimizer state and position still mean the same."""
        sections = ("warmup_cosine.", "trainer.gradient_clip", "best_checkpoint.")
        return f".{self.name}".endswith((".lr", "dropout")) or self.name.startswith(sections)


@dataclass(frozen=True)
class Settings:
    """All are plain values, with nothing left for a default to decide."""

    values: Config
    checksums: dict[str, str | None]  # of the values that count by their content, so that they may move but not change
    stages: list[dict[str, Any]]  # each with all that it takes from the data's settings, and its files' checksums
    given: list[str] = field(default_factory=list)  # the names of the values that the user chose
    recipes: list[str] = field(default_factory=list)

    def in_place_of_defaults(self, config: Config, given: Collection[str], recipes: list[str]) -> Config:
        """The run's values, where those of `config` differ though the user has chosen neither."""
        if self.recipes and recipes and self.recipes != recipes:
            return {}
        chosen = {*given, *self.given, "model", "data"}
        other_classes = [
            name for name in chosen & {*CLASSES} & {*self.values} if _class(self.values, name) != _class(config, name)
        ]
        return {
            name: value
            for name, value in self.values.items()
            if _is_kept(name) and name not in chosen and name.partition(".")[0] not in other_classes
            if value != config.get(name) and (name in config or name.startswith("optimizer"))
        }

    def with_decided(self, config: Config, data: StagedData) -> "Settings":
        decided = {name: config[name] for name in DECIDED if name in self.values}
        return replace(self, values=self.values | decided, stages=[stage.settings() for stage in data.stage_files])

    def changes(self, now: "Settings", only: str = "") -> list[Change]:
        """A setting that the run has never heard of differs only if the user has set it."""
        before, after = dict(self._compared(now, only)), dict(now._compared(self, only))
        for name in (name for name in _FOLDERS if (0, name) in after and before.get((0, name)) != after[0, name]):
            if migrations.is_checksum_of(before.get((0, name)), _folder(Path(str(now.values.get(name))))):
                before[0, name] = after[0, name]
        return [
            Change(
                name,
                stage,
                *(json.dumps(side[stage, name]) if (stage, name) in side else "absent" for side in (before, after)),
            )
            for stage, name in before | after
            if before.get((stage, name)) != after.get((stage, name))
            if stage or (0, name) in before or (name in now.given and after[0, name])
        ]

    def _compared(self, other: "Settings", only: str) -> Iterator[tuple[tuple[int, str], Any]]:
        by_stage = {f"data.{name}" for stage in (*self.stages, *other.stages) for name in stage}
        values = json.loads(json.dumps(self.values | self.checksums | {"model": _class(self.values, "model")}))
        for name, value in values.items():
            if _is_kept(name) and name.startswith(only) and name not in _CHANGEABLE | by_stage:
                yield (0, name), value
        for number, stage in enumerate(json.loads(json.dumps(self.stages)) if not only else (), 1):
            yield from (((number, name), value) for name, value in stage.items())


def _is_kept(name: str) -> bool:
    section, _, inner = name.partition(".")
    return (section in _SECTIONS or (section == "trainer" and inner in _OF_THE_TRAINER)) and name not in _OF_A_COMMAND


def _class(config: Config, name: str) -> str:
    return str(config.get(name)).rpartition(".")[2]


def completed(config: Config, module: Any, data: StagedData | None) -> Config:
    """With the value that a default has given to each setting that was left out."""
    decided = {
        **{name: module.hparams.get(name.removeprefix("model.")) for name in _OF_THE_MODULE},
        "best_checkpoint.monitor": module.monitor[0],
        "trainer.gradient_clip_val": CLIP_NORM,
        "data.holdout": data.holdout if data else None,
    }
    for name in _SIZES:
        taken = [getattr(stage, name) for stage in data.stage_files if name not in stage.given] if data else []
        decided[f"data.{name}"] = taken[0] if taken else None
    return config | {name: value for name, value in decided.items() if name in config and config[name] is None}


def settings_of(config: Config, data: StagedData | None, given: Collection[str], recipes: list[str]) -> Settings:
    """`config` is complete, and has absolute paths."""
    values = {name: value for name, value in config.items() if _is_kept(name)}
    checksums = _model_checksums(config) | {
        f"data.{name}": value for name, value in (data.checksums() if data else {}).items()
    }
    stages = [stage.settings() for stage in data.stage_files] if data else []
    return Settings(
        json.loads(json.dumps(values, default=str)), checksums, stages, sorted(values.keys() & given), recipes
    )


def _model_checksums(config: Config) -> dict[str, str | None]:
    checksums: dict[str, str | None] = {}
    for name in (name for name in (*_FOLDERS, *_FILES) if isinstance(config.get(name), str)):
        path = Path(config[name])
        if name in _FILES and path.is_file():
            checksums[name] = f"SHA-256 {files.sha256(path)[:12]}"
        elif name in _FOLDERS and path.is_dir() and config[name] not in KINDS:
            checksums[name] = _by_content(name, _folder(path))
        elif name in _FOLDERS and path.is_absolute():
            raise StagelmError(
                f"{name}: {printable(str(path), 300)} is neither a run folder nor a model folder. If it has moved, "
                f"point at it with --{name} PATH."
            )
    return checksums


def _folder(path: Path) -> Path:
    return model_folder(path) if (path / "run.json").exists() else path


def _by_content(name: str, folder: Path) -> str:
    if name == "model.tokenizer":
        return f"SHA-256 {files.digest([files.sha256(file) for file in folder.glob('tokenizer.json')])[:12]}"
    return f"weights {of_weights(sorted(folder.glob('*.safetensors')))[:12]}"


def advice(config: Config, changes: Collection[Change]) -> str:
    """A line for each folder that differs, since a checksum does not say which is meant."""
    return "".join(
        f"\n{printable(str(config[name]), 300)} is not the {name.removeprefix('model.')} that the run began on. If "
        f"that one has moved, point at it with --{name} PATH."
        for name in (change.name for change in changes)
        if name in _FOLDERS and config.get(name, KINDS[0]) not in KINDS
    )
