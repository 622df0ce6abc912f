"""How a pruned model is trained: on what the run makes of many texts, and then as the run itself was."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stagelm import files, progress
from stagelm.datamodules.stages import DataSetting
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.decisions.inference import LoadedDecider
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masking
from stagelm.errors import BadRowError
from stagelm.generation import Generator
from stagelm.jobs.fit import fit
from stagelm.jobs.held_out import Row, sample
from stagelm.jobs.stored_data import datamodule_of
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.json_values import as_written
from stagelm.reading.rows import batched
from stagelm.runs.classes import arguments_for
from stagelm.runs.config import Config, section
from stagelm.runs.run import Run
from stagelm.shrinking.augmenting import variants

_SCHEDULE = ("epochs", "lr", "batch_size", "patience")
_LONGEST = 512  # tokens of a text that pruning goes by
_AT_ONCE = 256
_MOST_VARIANTS = 100_000
_LIKELIEST = 12  # labels, of a teacher's distribution


class Teaching:
    """A subclass is for one kind of model.

    Attributes:
        tokens: How many the training rows have.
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

    def used_tokens(self) -> set[int]:
        used, self.tokens = set[int](), 0
        for ids in self.token_ids(self._teacher, self._rows):
            used.update(ids)
            self.tokens += len(ids)
        return used.union(*self.token_ids(self._teacher, self._unlabelled))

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


class ClassifierTeaching(Teaching):
    recipe, fewest_epochs, most_epochs = "classifier", 2, 24

    def token_ids(self, model: ModelSource, rows: Sequence[Row]) -> Iterator[Sequence[int]]:
        layout: Any = LoadedDecider(model, "cpu", None, "auto").layout
        texts = chain(layout.table.texts if rows is self._rows else (), (row.content.text for row in rows))
        return (layout.tokens(text).tolist()[: None if rows is self._rows else layout.pooling.window] for text in texts)

    def _labelled(self, deadline: float) -> Iterator[dict[str, Any]]:
        """Its distribution before calibration, which is the softer one, and so says more of which classes are alike."""
        teacher = LoadedDecider(self._teacher, None, None, "auto")
        assert teacher.layout.table
        teacher.readout.temperature.clamp_(min=1)
        real = [row.content.text for row in (*self._rows, *self._unlabelled)]
        classes = [tuple(row.content.labels) for row in (*self._rows, *self._unlabelled)]
        more = islice(variants(real, classes), min(_MOST_VARIANTS, int(self.most_epochs * len(self._rows))))
        labels, is_multi_label = teacher.layout.table.keys, teacher.layout.columns.multi_label
        for number, texts in enumerate(batched(progress.shown(chain(real, more), "Labelling"), _AT_ONCE)):
            if number * _AT_ONCE > len(self._rows) and time.monotonic() > deadline:
                return
            records = []
            for text in texts:
                with suppress(BadRowError):
                    records.append(teacher.encode(text, Path()))
            for record, _, rows in teacher.read(records, _AT_ONCE):
                chances = np.array([row[1] for row in rows] if is_multi_label else rows[0])
                likeliest = np.argsort(-chances)[: None if is_multi_label else _LIKELIEST]
                yield {"text": record.text, "label": {labels[i]: round(float(chances[i]), 4) for i in likeliest}}

    def _passes(self, epochs: float, share: float) -> tuple[int, int]:
        return max(round((epochs - 1) / share), 1), 1

    def train(self, pruned: Path, folder: Path, epochs: float, is_whole: bool) -> Run:
        if not is_whole:
            decider = self._teacher.record["decider"]
            passes, _ = self._passes(epochs, self._transfer_rows / len(self._rows))
            table = {"options": list(decider["table"]["keys"]), "multi_label": decider["columns"]["multi_label"]}
            pruned = self._distil(pruned, folder, epochs=passes, lr=4e-4, batch_size=64, **table).path
        return self._finish(pruned, folder, epochs=1, lr=1e-6 if is_whole else 2e-5)

    def milliseconds(self, model: ModelSource, rows: Sequence[Row]) -> float:
        decider, times = LoadedDecider(model, None, None, "auto"), []
        for row in sample(rows, 50):
            began = time.perf_counter()
            decider.read([decider.encode(row.content.text, Path())], 1)
            times.append(time.perf_counter() - began)
        return 1000 * float(np.median(times))


class LanguageTeaching(Teaching):
    recipe, most_epochs = "lora", 12

    def token_ids(self, model: ModelSource, rows: Sequence[Row]) -> Iterator[Sequence[int]]:
        chat = ChatFormat(model.tokenizer)
        if rows is self._unlabelled:
            return (chat.text_ids(text) for row in rows for text in row.content.texts())
        encoded = Encoder(chat, Masking(model.context or 4096)).encode(row.content for row in rows)
        return (list(map(int, sequence.tokens)) for row in encoded for sequence in row.sequences)

    def _labelled(self, deadline: float) -> Iterator[dict[str, Any]]:
        teacher = Generator(self._teacher, raw=False) if self._unlabelled else None
        for rows in batched(progress.shown(self._unlabelled, "Labelling"), _AT_ONCE // 4):
            if not teacher or time.monotonic() > deadline:
                return
            prompts = []
            for row in rows:
                with suppress(BadRowError):
                    teacher.check(prompt := row.content.prompt(row.source.path.parent))
                    prompts.append(prompt)
            for prompt, response in zip(prompts, teacher.generate(prompts), strict=True):
                if response.finish_reason == "stop" and response.text.strip():
                    asked = (
                        {"messages": prompt.messages, "tools": prompt.tools}
                        if isinstance(prompt, Conversation)
                        else {"prompt": prompt}
                    )
                    yield asked | {"system": teacher.system, "response": response.text, "finish_reason": "stop"}

    def _passes(self, epochs: float, share: float) -> tuple[int, int]:
        return (max(round(epochs / (1 + share)), 1),) * 2

    def train(self, pruned: Path, folder: Path, epochs: float, is_whole: bool) -> Run:
        lr = 1e-6 if is_whole else 3e-4 * (576 / self._teacher.config().hidden_size) ** 0.78
        each, _ = self._passes(epochs, self._transfer_rows / len(self._rows))
        if self._transfer_rows and not is_whole:
            pruned = self._distil(pruned, folder, epochs=each, lr=lr, batch_size=8).path
        return self._finish(pruned, folder, epochs=1 if is_whole else each, lr=lr, batch_size=8)

    def milliseconds(self, model: ModelSource, rows: Sequence[Row]) -> float:
        generator, times = Generator(model), []
        for row in sample(rows, 3):
            steps = generator.stream(row.content.prompt(row.source.path.parent), max_new_tokens=16)
            times += np.diff([time.perf_counter() for _ in steps]).tolist()
        return 1000 * float(np.median(times or [0]))
