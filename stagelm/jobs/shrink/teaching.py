"""How a pruned model is trained: on what the run makes of many texts, and then as the run itself was."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.datamodules.stages import DataSetting
from stagelm.jobs.fit import fit
from stagelm.jobs.held_out import Row, sample
from stagelm.jobs.stored_data import datamodule_of
from stagelm.models.source import ModelSource
from stagelm.reading.json_values import as_written
from stagelm.runs.classes import arguments_for
from stagelm.runs.config import Config, section
from stagelm.runs.run import Run

_SCHEDULE = ("epochs", "lr", "batch_size", "patience")
_LONGEST = 512  # tokens of a text that pruning goes by


class Teaching:
    """A subclass is for one kind of model.

    Attributes:
        tokens: How many the training rows have.
        computed_tokens: The same, but for those that all rows begin with.
    """

    recipe: str
    fewest_epochs = 1.0  # over the training rows, below which a pruned model has no chance
    most_epochs: float

    def __init__(
        self,
        run: Run,
        teacher: ModelSource,
        rows: Sequence[Row],
        unlabelled: Sequence[Row],
        valid: DataSetting,
        folder: Path,
    ) -> None:
        self._run, self._teacher, self._rows, self._unlabelled = run, teacher, rows, unlabelled
        self._valid = valid
        self._transfer_file = folder / "transfer.jsonl"

    def token_ids(self, model: ModelSource, rows: Sequence[Row]) -> Iterator[Sequence[int]]:
        raise NotImplementedError

    def used_tokens(self) -> Counter[int]:
        """With the number of rows that have each."""
        used, self.tokens = Counter[int](), 0
        for ids in self.token_ids(self._teacher, self._rows):
            used.update(set(ids))
            self.tokens += len(ids)
        shared = len(os.path.commonprefix(self.samples(self._teacher, 2000)))  # type: ignore[arg-type]
        self.computed_tokens = max(self.tokens - shared * len(self._rows), self.tokens // 8)
        for ids in self.token_ids(self._teacher, self._unlabelled):
            used.update(set(ids))
        return used

    def samples(self, model: ModelSource, tokens: int) -> list[Sequence[int]]:
        rows = sample(self._rows, max(tokens * len(self._rows) // self.tokens, 1))
        return [ids[:_LONGEST] for ids in self.token_ids(model, rows)]

    def label(self, seconds: float) -> None:
        """The teacher does, for about that long. It is done once for all candidates."""
        if not self._transfer_file.exists():
            with files.atomic(self._transfer_file) as partial, partial.open("w", encoding="utf-8") as lines:
                lines.writelines(as_written(row) + "\n" for row in self._labelled(time.monotonic() + seconds))
        with self._transfer_file.open("rb") as file:
            self._transfer_rows = sum(1 for _ in file)

    def _labelled(self, deadline: float) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def train(self, pruned: Path, folder: Path, epochs: float, is_whole: bool) -> Run:
        """As long as that many passes over the training rows take. If it `is_whole`, it has only lost tokens."""
        raise NotImplementedError

    def planned(self, epochs: float, is_whole: bool) -> float:
        """What that comes to, in whole passes over each file."""
        share = self._transfer_rows / len(self._rows)
        return (
            1
            if is_whole
            else sum(passes * size for passes, size in zip(self._passes(epochs, share), (share, 1), strict=True))
        )

    def _passes(self, epochs: float, share: float) -> tuple[int, int]:
        """Over the teacher's labels, which are `share` times as many, and over the training rows."""
        raise NotImplementedError

    def milliseconds(self, model: ModelSource, rows: Sequence[Row]) -> float:
        """For one text or one new token, alone."""
        raise NotImplementedError

    def _distil(self, base: Path, folder: Path, **data: Any) -> Run:
        """On the teacher's labels."""
        data |= {"train": str(self._transfer_file), "holdout": 0}
        settings: Config = {"calibration_folds": 0, "verdict.rows": 0, "trainer.logger": False}
        return self._fit(base, folder / "distilled", settings | {f"data.{name}": value for name, value in data.items()})

    def _finish(self, base: Path, folder: Path, **schedule: Any) -> Run:
        """With the run's data and seed, and so with the same held-out rows."""
        config = self._run.config
        data = arguments_for(type(datamodule_of(self._run)), section(config, "data"))
        replaced = (*_SCHEDULE, *([] if self._valid is None else ["valid"]))
        stages = [{k: v for k, v in stage.items() if k not in replaced} for stage in data.get("stages") or ()]
        data |= dict.fromkeys([*replaced, "test", "cache_dir"]) | {"stages": stages or None} | schedule
        data |= {} if self._valid is None else {"valid": self._valid}
        settings = {f"data.{name}": value for name, value in data.items() if value is not None}
        return self._fit(
            base, folder / "run", settings | {"seed_everything": config["seed_everything"], "verdict.rows": 0}
        )

    def _fit(self, base: Path, folder: Path, settings: Config) -> Run:
        settings |= {"model.base": str(base), "model.lora_rank": 0, "run_dir": str(folder)}
        return fit([self.recipe, settings], trust_remote_code=self._teacher.trusts_code)
