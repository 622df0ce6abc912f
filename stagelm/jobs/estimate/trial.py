"""A short real fit, on chosen batches and against the clock. Work is counted in the tokens that a batch computes."""

import math
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import hardware, ranks
from stagelm.batch import Batch, Ids
from stagelm.callbacks import BeforeAndAfter, SampleAnswers, ScoreAnswers
from stagelm.datamodules import DecisionData
from stagelm.datamodules.base import StagedDataModule
from stagelm.datamodules.sampler import Batches
from stagelm.encoding import storage
from stagelm.evaluation.collected import ROWS_AT_ONCE
from stagelm.jobs.estimate.answering import AnswerTimer
from stagelm.lightning_modules import BaseModule
from stagelm.models.scoring import evaluating
from stagelm.plan import global_seed
from stagelm.training import checkpoints, trainers

_SAMPLED_BATCHES = 40
_SEARCHED_EPOCHS = 20
_ANSWERS_FOR_A_VERDICT = 3  # times the expected length: once after training, and twice before, when few answers end
_FRAGMENTATION = 0.35  # of what the first steps take. A heap goes on growing by about that, as batches differ in size.
_LARGEST_SAVED = 1e9  # bytes; a larger checkpoint is not written, but taken to need a second for each gigabyte


def size_of(batch: Any) -> float:
    if isinstance(batch, Batch):
        return len(batch.tokens) + sum(len(example.tokens) for example in batch.examples if example.media)
    return len(batch.examples)  # prompts, whose responses are most of the work


def in_order(loader: Batches, order: Ids, batch_size: int | None = None) -> Batches:
    return replace(loader, batch_size=batch_size or loader.batch_size, limit=None, resume=lambda: (order, 0, 0))


def mean_size(loader: Batches, shuffled: bool = False) -> float:
    """The last batch of an epoch may be smaller."""
    order = loader.split.order(0, 0) if shuffled else loader.split.members()
    whole = np.array_split(order, range(loader.batch_size, len(order), loader.batch_size))
    picked = whole[:: math.ceil(len(whole) / _SAMPLED_BATCHES)]
    sizes = [size_of(next(iter(in_order(loader, rows)))) for rows in picked]
    return sum(sizes) / sum(map(len, picked)) * len(order) / len(whole)


@dataclass
class Pace:
    seconds: float = 0.0
    tokens: float = 0.0

    @property
    def seconds_per_token(self) -> float:
        return self.seconds / max(self.tokens, 1)


class Trial(Callback):
    """It is its own training loader, which can so look at the clock and the memory between two steps."""

    def __init__(
        self, model: BaseModule, data: StagedDataModule, callbacks: Sequence[Callback], seconds: float
    ) -> None:
        self.model, self.data, self._callbacks, self._seconds = model, data, callbacks, seconds
        self.training, self.validating = Pace(), Pace()
        self.loading_seconds = self.saving_seconds = self.testing_seconds = self.scoring_seconds = 0.0
        self.answering_seconds: dict[int, float] = {}  # at one validation, by stage
        self.peak_bytes = self.lacking_bytes = self.checkpoint_bytes = self.result_bytes = self._loaded_bytes = 0
        self._clock, self._graphs = time.monotonic(), 0

    def run(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self._folder, self._device = trainer, folder, trainer.strategy.root_device
        trainer.loggers, self.data.tests_after_fit = [], True
        self.data.train_dataloader = lambda: self  # type: ignore[assignment, method-assign, return-value]
        self._lap()
        trainer.fit(self.model, datamodule=self.data)

    def _lap(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        before, self._clock = self._clock, time.monotonic()
        return self._clock - before

    def _add_lap(self, pace: Pace, batch: Any) -> None:
        """One in which a kernel was compiled says nothing of the pace."""
        seconds, graphs = self._lap(), self._graphs
        self._graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        if self._graphs == graphs:
            pace.seconds, pace.tokens = pace.seconds + seconds, pace.tokens + size_of(batch)
        else:
            self.loading_seconds += seconds

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.loading_seconds = self._lap()
        if ranks.largest(self.loading_seconds > 3):  # the fit will find the tokens in the cache
            self.data.setup("fit")
            self.loading_seconds = self._lap()
        trainers.train_for_one_epoch(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loading_seconds += self._lap()
        self._loaded_bytes = hardware.peak_bytes(self._device)

    def __len__(self) -> int:
        return sys.maxsize // 2

    def __iter__(self) -> Iterator[Any]:
        assert self.data.plan
        loaders = [(stage, *self.data.loaders_of(stage.number)) for stage in self.data.plan.stages]
        longest = [(loader, _longest_batch(loader, seed, stage.epochs)) for stage, loader, _, seed in loaders]
        share = yield from self._work_up_to(*max(longest, key=lambda pair: _lengths(pair[0])[pair[1]].sum()))
        usual = [_endless(loader, max(int(share * loader.batch_size), 1)) for _, loader, _, _ in loaders]
        self._lap()
        for batch in map(next, cycle(usual)):
            yield batch
            self._add_lap(self.training, batch)
            if ranks.largest(self.training.seconds > self._seconds):
                return

    def _work_up_to(self, loader: Batches, rows: Ids) -> Generator[Any, None, float]:
        """Try more and more of the longest batch, as long as the next try should fit. Returns the share that did."""
        peaks: list[tuple[int, int]] = []
        for size in sorted({max(len(rows) // part, 1) for part in (len(rows), 16, 4, 1)}):
            if len(peaks) > 1:
                (few, lower), (more, higher) = peaks[0], peaks[-1]
                row_bytes, free = (higher - lower) / (more - few), hardware.free_bytes(self._device)
                sharing = self._trainer.num_devices if self._device.type == "cpu" else 1
                if ranks.largest(row_bytes * (size - more) * sharing > free):
                    self.peak_bytes = int(higher + row_bytes * (len(rows) - more))
                    self.lacking_bytes = max(self.peak_bytes - higher - free, 1)
                    return more / len(rows)
            yield next(iter(in_order(loader, rows[:size])))
            peaks.append((size, hardware.peak_bytes(self._device)))
        return 1.0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.data.plan
        valid = {stage.number: self.data.loaders_of(stage.number)[1] for stage in self.data.plan.stages}
        test = [self.data.test_dataloader()] if self.data.has_test else []
        with evaluating(self.model), trainer.precision_plugin.forward_context():
            self._time_validation([loader for loaders in (*valid.values(), test) for loader in loaders])
            timer = AnswerTimer(self.model)
            self.answering_seconds = {
                number: self._at_a_validation(timer, loaders) for number, loaders in valid.items()
            }
            for loader in test:
                self.testing_seconds += len(loader) * mean_size(loader) * self.validating.seconds_per_token
                self.testing_seconds += timer.for_loader(loader, ROWS_AT_ONCE)
            for grader in (callback for callback in self._callbacks if isinstance(callback, BeforeAndAfter)):
                for loader in grader.loaders(trainer, self.model)[0]:
                    passes = 2 * len(loader) * mean_size(loader) * self.validating.seconds_per_token
                    self.scoring_seconds += passes + _ANSWERS_FOR_A_VERDICT * timer.for_loader(loader, ROWS_AT_ONCE)
        if isinstance(self.data, DecisionData):  # its survey is reckoned, and not made
            records = chain(*self.data.records_to_survey())
            self.scoring_seconds += sum(record.size for record in records) * self.validating.seconds_per_token
            self.data.records_to_survey = lambda: ([], [])  # type: ignore[method-assign]
        self._time_saving()
        self.peak_bytes = max(self.peak_bytes, hardware.peak_bytes(self._device))
        if self._device.type == "cpu" and not self.lacking_bytes:
            self.peak_bytes += int(_FRAGMENTATION * (self.peak_bytes - self._loaded_bytes))

    def _time_validation(self, loaders: list[Batches]) -> None:
        self._lap()
        for batch in islice(chain(*loaders), _SAMPLED_BATCHES):
            placed = self.model.as_batch(self._trainer.strategy.batch_to_device(batch))
            self.model.step_runner.evaluate(placed, ["valid/{}"])
            self._add_lap(self.validating, batch)
            if ranks.largest(self.validating.seconds > self._seconds / 5):
                return

    def _at_a_validation(self, timer: AnswerTimer, loaders: list[Batches]) -> float:
        seconds = 0.0
        for callback in self._callbacks if loaders else ():
            if isinstance(callback, SampleAnswers):
                split = loaders[0].split
                seconds += timer.for_batch(split.pool.examples(split.order(global_seed(), 0)[: callback.count]))
            elif isinstance(callback, ScoreAnswers) and callback.names:
                seconds += sum(timer.for_loader(loader, ROWS_AT_ONCE) for loader in loaders)
        return seconds

    def _time_saving(self) -> None:
        weights = {id(value): value for value in self.model.state_dict(keep_vars=True).values()}  # tied ones count once
        states = [value for opt in self._trainer.optimizers for state in opt.state.values() for value in state.values()]
        texts = sum(map(len, storage.to_texts(self.model.tokenizer).values()))
        self.result_bytes = texts + _bytes_of(weights.values())
        self.checkpoint_bytes = self.result_bytes + _bytes_of(states)
        self.saving_seconds = self.checkpoint_bytes / _LARGEST_SAVED
        if self.checkpoint_bytes < _LARGEST_SAVED:
            path = ranks.on_first(lambda: self._folder / "last.ckpt")
            checkpoints.use_atomic_writes(self._trainer)
            self._lap()
            checkpoints.save(self._trainer, path)
            self.saving_seconds = self._lap()


def _bytes_of(values: Iterable[Any]) -> int:
    return sum(value.numel() * value.element_size() for value in values if isinstance(value, torch.Tensor))


def _lengths(loader: Batches) -> Ids:
    return loader.split.pool.column("length").astype(np.int64)


def _longest_batch(loader: Batches, seed: int, epochs: int) -> Ids:
    """Of those that the fit will meet, with its longest row first."""
    lengths, size, found = _lengths(loader), loader.batch_size, []
    for order in (loader.split.order(seed, epoch) for epoch in range(min(epochs, _SEARCHED_EPOCHS))):
        start = size * int(np.add.reduceat(lengths[order], range(0, len(order), size)).argmax())
        found.append(order[start : start + size])
    rows = max(found, key=lambda rows: lengths[rows].sum())
    return rows[np.argsort(-lengths[rows])]


def _endless(loader: Batches, batch_size: int) -> Iterator[Any]:
    return (batch for epoch in count() for batch in in_order(loader, loader.split.order(0, epoch), batch_size))
