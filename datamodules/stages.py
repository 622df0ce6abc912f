"""A stage's settings, and the files that they come down to."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stagelm import ranks
from stagelm.buckets import downloads
from stagelm.buckets.urls import is_url
from stagelm.errors import StagelmError, at_least, did_you_mean
from stagelm.plan import derive_seed, global_seed
from stagelm.reading.keys import OF_A_STAGE, Keys, KeySetting
from stagelm.reading.sources import Entry, Source, as_entries, find_sources
from stagelm.reading.tables import ColumnNames

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    DataSetting = Any  # in Python also rows in memory, alone or among the paths
else:
    DataSetting = str | list[str] | None  # what a config can hold


@dataclass
class Stage:
    """One stage of training. What it leaves out comes from the datamodule's setting of the same name.

    Args:
        train: Files, globs or folders to train on; in Python also rows in memory.
        epochs: Passes over them.
        lr: The peak learning rate.
        valid: The same to validate on.
        weights: For each entry of `train`, its share of the examples.
        batch_size: Examples in a batch, over all devices.
        max_length: Tokens in an example.
        seed: For shuffling. Left out, it follows from the run's seed and the stage's number.
        start_from: Whether to begin with the previous stage's last weights, or its best.
        prompt_key: The key or column of the prompt.
        answer_key: The key or column of the answer.
        text_key: The key or column of plain text.
        prompt_template: In place of prompt_key, builds the prompt from any columns, each named in braces.
        answer_template: The same for the answer.
        patience: Hand over to the next stage after this many validations in a row that bring no improvement.
    """

    train: DataSetting = None
    _: KW_ONLY
    epochs: int | None = None
    lr: float | None = None
    valid: DataSetting = None
    weights: list[float] | None = None
    batch_size: int | None = None
    max_length: int | None = None
    seed: int | None = None
    start_from: Literal["last", "best"] = "last"
    prompt_key: KeySetting = None
    answer_key: KeySetting = None
    text_key: KeySetting = None
    prompt_template: str | None = None
    answer_template: str | None = None
    patience: int | None = None


class StageFiles:
    """A stage with nothing left out. Its files are looked for only when they are needed."""

    def __init__(
        self,
        number: int,
        stage: Stage,
        shared: Stage,
        encoding: str | None,
        test: Sequence[Entry],
        keys: ColumnNames,
    ) -> None:
        self.given = set(given(stage))
        named = {name: getattr(stage, name) for name in OF_A_STAGE}
        self.keys: Any = keys.with_settings(named) if isinstance(keys, Keys) and any(named.values()) else keys
        self.weights = stage.weights or (None if "train" in self.given else shared.weights)
        stage = replace(shared, **given(stage))
        self.number, self.encoding, self.seed, self.start_from = number, encoding, stage.seed, stage.start_from
        self.epochs, self.lr = stage.epochs or 0, stage.lr or 0.0
        self.batch_size, self.max_length = stage.batch_size or 0, stage.max_length or 0
        self.patience = stage.patience
        self.entries = as_entries(stage.train, f"stage {number} train")
        self._valid, self._test = as_entries(stage.valid, f"stage {number} valid"), test
        self._hashes: dict[Source, str] = {}
        try:
            self._check()
        except StagelmError as error:
            raise StagelmError(f"Stage {number}: {error}") from None

    def _check(self) -> None:
        at_least(1, epochs=self.epochs, batch_size=self.batch_size, patience=self.patience)
        at_least(2, max_length=self.max_length)
        at_least(0, lr=self.lr)
        if self.start_from not in (("last", "best") if self.number > 1 else ("last",)):
            raise StagelmError(f"start_from is {self.start_from}; it can be last or, after the first stage, best.")
        if self.weights and (len(self.weights) != len(self.entries) or not all(0 < w < 1e300 for w in self.weights)):
            raise StagelmError(
                f"weights needs one number above 0 for each of the {len(self.entries)} entries of train."
            )

    @property
    def shuffle_seed(self) -> int:
        return derive_seed(global_seed(), "shuffle", self.number) if self.seed is None else self.seed

    @cached_property
    def train(self) -> list[list[Source]]:
        """The files of each entry, since weights go by entry."""
        if not self.entries:
            raise StagelmError(f"Stage {self.number} has no training data. Set data.train, as in --data.train FILE.")
        return [self._training_files(entry) for entry in self.entries]

    def _training_files(self, entry: Entry) -> list[Source]:
        """A folder or glob often takes in the validation and test files too. One that is named outright is meant."""
        found = self.sources([entry], f"Stage {self.number}, train")
        reserved = {source.path.resolve() for source in self.valid}
        tested = (downloads.place_of(e) if is_url(e) else Path(e) for e in self._test if isinstance(e, str))
        reserved |= {path.resolve() for path in tested}
        others = [source for source in found if source.path.resolve() not in reserved]
        for source in found:
            if source.path.resolve() in reserved and ranks.is_first():
                fate = "is left out of training" if others else "is trained on too, so its metrics will be too good"
                log.warning(f"Stage {self.number}: {source.path} is for validation or testing, and {fate}")
        return others or found

    @cached_property
    def valid(self) -> list[Source]:
        return self.sources(self._valid, f"Stage {self.number}, valid")

    def sources(self, entries: list[Entry], setting: str) -> list[Source]:
        found = (find_sources(entry, setting, self.keys, self.encoding) for entry in entries)
        return [source for sources in found for source in sources]

    def uses(self) -> list[tuple[str, Source]]:
        return [("train", s) for entry in self.train for s in entry] + [("valid", s) for s in self.valid]

    def content_hash(self, source: Source) -> str:
        if source not in self._hashes:
            self._hashes[source] = source.sha256()
        return self._hashes[source]

    def settings(self) -> dict[str, Any]:
        """All that shapes this stage. Files count by their content, so they may be moved or renamed."""
        plain = ("epochs", "lr", "weights", "batch_size", "max_length", "seed", "start_from", "patience")
        train = [self.content_hash(source)[:12] for entry in self.train for source in entry]
        valid = [self.content_hash(source)[:12] for source in self.valid]
        keys = self.keys.settings() if isinstance(self.keys, Keys) else {"text_key": vars(self.keys)["text"]}
        return {"train": train, "valid": valid} | {name: getattr(self, name) for name in plain} | keys


def given(stage: Stage) -> dict[str, Any]:
    """The settings that are not left out."""
    return {name: value for name, value in vars(stage).items() if value is not None}


def resolve_stages(
    stages: list[Stage] | None,
    shared: Stage,
    defaults: Stage,
    encoding: str | None,
    test: Sequence[Entry],
    keys: ColumnNames,
) -> list[StageFiles]:
    """`keys` are for every stage that names none."""
    stages = [_as_stage(number, stage) for number, stage in enumerate(stages or [Stage()], 1)]
    for name in ("train", "epochs", "lr"):
        if name in given(shared) and all(name in given(stage) for stage in stages):
            raise StagelmError(
                f"data.{name} would have no effect, since every stage sets its own {name}. "
                "Change data.stages instead, or set it to null for a single stage."
            )
    shared = replace(defaults, **given(shared))
    return [StageFiles(number, stage, shared, encoding, test, keys) for number, stage in enumerate(stages, 1)]


def _as_stage(number: int, stage: Stage | dict[str, Any]) -> Stage:
    if isinstance(stage, Stage):
        return stage
    known = [field.name for field in fields(Stage)]
    for key in stage:
        if key not in known:
            raise StagelmError(f"Stage {number} has the unknown setting {key}.{did_you_mean(key, known)}")
    return Stage(**stage)
