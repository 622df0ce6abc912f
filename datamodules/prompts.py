"""Prompts with labels, in stages, for a module that generates its own responses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers import TokenizersBackend

from stagelm.datamodules.base import Use
from stagelm.datamodules.chats import ChatData
from stagelm.datamodules.sampler import Batches, Split
from stagelm.datamodules.stages import DataSetting, Stage, StageFiles
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.prompt_files import PromptFile
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode
from stagelm.errors import at_least, printable
from stagelm.plan import derive_seed
from stagelm.reading.json_values import as_written
from stagelm.reading.sources import Source
from stagelm.rollouts.prompts import Prompt, PromptBatch
from stagelm.training.interfaces import RolloutModule

_GREEDY_FACTOR = 8  # a validation batch has this many times the prompts, since each gets one response


class PromptData(ChatData):
    """Prompts in any shape that `SupervisedData` reads, each with its label, for `GRPO` and `Distiller`.

    A row's label is what `answer_key` names, or its "label", or else its last answer. A prompt that is longer than
    `max_length` is skipped, not cut. Beside these settings it takes those of `ChatData` and `StagedDataModule`.

    Args:
        updates: Optimizer steps on each rollout. With 1, every sample is on-policy and nothing is ever clipped.
    """

    batch_type = PromptBatch
    defaults = Stage(epochs=1, lr=1e-5, batch_size=32, max_length=1024)

    def __init__(self, *data: DataSetting, updates: int = 1, **kwargs: Any) -> None:
        at_least(1, updates=updates)
        super().__init__(*data, text_key=None, **kwargs)
        self._updates = updates

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        super().prepare(tokenizer, purpose)
        module = self._trainer.lightning_module
        self._chat = ChatFormat(tokenizer, self._adapter.placeholder)
        self._needs_labels = isinstance(module, RolloutModule) and module.needs_labels()
        self._has_own_rewards = isinstance(module, RolloutModule) and not self._needs_labels

    def _choose_max_length(self, purpose: str) -> None:
        """A prompt must leave room for its response, so the default stands."""

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> PromptFile:
        needs_labels = self._needs_labels and use != "predict"
        return PromptFile(
            source, self._chat, self._adapter, needs_labels, max_length, self.cache_dir, self._has_own_rewards
        )

    def shown(self, example: Prompt) -> str:
        text = report.shortened(decode(self._chat.tokenizer, example.tokens), 400)
        label = "" if example.label is None else f"\n  Its label: {report.shortened(as_written(example.label), 200)}"
        return f"A prompt ({printable(example.file)}:{example.line}):\n  {text}{label}"

    def batches(self, split: Split, stage: StageFiles, training: bool) -> Batches:
        batches = _PromptBatches(**vars(super().batches(split, stage, training)), pad_id=self._pad_id)
        if training:
            return replace(batches, accumulation=self._trainer.accumulate_grad_batches, updates=self._updates)
        return replace(batches, batch_size=stage.batch_size * _GREEDY_FACTOR)


@dataclass
class _PromptBatches(Batches):
    """Each step has all its accumulated batches, empty or not, and comes `updates` times in a row."""

    updates: int = 1
    pad_id: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.split) / (self.batch_size * self.accumulation)) * self.accumulation * self.updates

    def __iter__(self) -> Iterator[PromptBatch]:
        order, first, seed = self.resume() if self.resume else (self.split.members(), 0, 0)
        size, limit = self.batch_size, self.limit or len(self)
        for number in range(first, limit):
            step, part = divmod(number, self.accumulation)
            rollout, update = divmod(step, self.updates)
            start, parts = rollout * size * self.accumulation, min(self.accumulation, limit - step * self.accumulation)
            prompts = self.split.pool.examples(order[start : start + size * (self.accumulation if update else parts)])
            shares = [
                range(len(prompts))[i * size : (i + 1) * size][self.rank :: self.world_size] for i in range(parts)
            ]
            yield PromptBatch(prompts, shares, part, derive_seed(seed, rollout), update, self.updates, self.pad_id)
