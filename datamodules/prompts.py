"""Prompts with labels, in stages, for a module that generates its own responses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import TokenizersBackend

from stagelm.datamodules.base import StagedDataModule, Use
from stagelm.datamodules.chat_settings import ChatSettings
from stagelm.datamodules.sampler import Batches, Split
from stagelm.datamodules.stages import DataSetting, Stage, StageFiles
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.prompt_files import PromptFile
from stagelm.errors import at_least, printable
from stagelm.plan import derive_seed
from stagelm.reading.json_values import as_written
from stagelm.reading.sources import Source
from stagelm.rollouts.prompts import Prompt, PromptBatch
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.decoding import decode
from stagelm.training.interfaces import RolloutModule

_DEFAULTS = Stage(epochs=1, lr=1e-5, batch_size=32, max_length=1024)
_GREEDY_FACTOR = 8  # a validation batch has this many times the prompts, since each gets one response


class PromptData(StagedDataModule):
    """Prompts in any shape that `SupervisedData` reads, each with its label, for `GRPO` and `Distiller`.

    Args:
        train: Files, globs or folders to train on, for every stage that names none. In Python, also a list of dicts or
            a datasets.Dataset.
        valid: The same to validate on, with a curve for each file. Left out, a seeded slice is held out of training.
        test: The same to test on, and to predict.
        stages: The stages, in order. Left out, there is one.
        epochs: For every stage that sets none. Left out: 1.
        lr: The peak learning rate, for every stage that sets none. Left out: 1e-5.
        batch_size: Prompts in a batch, over all devices.
        max_length: Tokens in a prompt. A longer one is skipped, not cut.
        updates: Optimizer steps on each rollout. With 1, every sample is on-policy and nothing is ever clipped.
        weights: For each entry of `train`, its share of the prompts. Left out, each row is seen once an epoch.
        prompt_key: The key or column of the prompt, if it is not a usual one.
        answer_key: The key or column of the label. Left out: "label", or else the row's last answer.
        chat_template: A Jinja file, or plain or chatml, in place of the tokenizer's own. It is saved with the model.
        encoding: For files that are not UTF-8 and have no byte-order mark.
        holdout: The share of rows to hold out where there is no `valid`; at most 1,000 rows. 0 for no validation.
        max_bad_share: The run stops if a larger share of any file's rows cannot be used.
        cache_dir: For what was learned about media files. Left out: $STAGELM_CACHE, or the user's cache folder.
        chat_template_kwargs: Arguments of the template, such as {enable_thinking: false}. They are saved with it.
        prompt_template: In place of prompt_key, builds the prompt from any columns, each named in braces.
        answer_template: The same for the label.
        patience: For every stage that sets none: end it after this many validations in a row without improvement.
    """

    batch_type = PromptBatch

    def __init__(
        self,
        train: DataSetting = None,
        valid: DataSetting = None,
        test: DataSetting = None,
        stages: list[Stage] | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int = 32,
        max_length: int = 1024,
        updates: int = 1,
        weights: list[float] | None = None,
        prompt_key: str | None = None,
        answer_key: str | None = None,
        chat_template: str | None = None,
        encoding: str | None = None,
        holdout: float = 0.05,
        max_bad_share: float = 0.1,
        cache_dir: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        prompt_template: str | None = None,
        answer_template: str | None = None,
        patience: int | None = None,
    ) -> None:
        at_least(1, updates=updates)
        keys: dict[str, Any] = {"prompt_key": prompt_key, "answer_key": answer_key}
        keys |= {"prompt_template": prompt_template, "answer_template": answer_template}
        shared = Stage(train, epochs, lr, valid, weights, batch_size, max_length, patience=patience, **keys)
        super().__init__(stages, shared, _DEFAULTS, test, encoding, holdout, max_bad_share, cache_dir)
        self._updates = updates
        self._chat_settings = ChatSettings(chat_template, chat_template_kwargs)

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        self._chat_settings.apply(tokenizer)
        module = self._trainer.lightning_module
        self._chat = ChatFormat(tokenizer, self._adapter.placeholder)
        self._needs_labels = isinstance(module, RolloutModule) and module.needs_labels()

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> PromptFile:
        needs_labels = self._needs_labels and use != "predict"
        return PromptFile(source, self._chat, self._adapter, needs_labels, max_length, self.cache_dir)

    def shown(self, example: Prompt) -> str:
        text = report.shortened(decode(self._chat.tokenizer, example.tokens), 400)
        label = "" if example.label is None else f"\n  Its label: {report.shortened(as_written(example.label), 200)}"
        return f"A prompt ({printable(example.file)}:{example.line}):\n  {text}{label}"

    def batches(self, split: Split, stage: StageFiles, training: bool) -> Batches:
        size, trainer = stage.batch_size * (1 if training else _GREEDY_FACTOR), self._trainer
        accumulation, updates = (trainer.accumulate_grad_batches, self._updates) if training else (1, 1)
        return _PromptBatches(
            split,
            size,
            trainer.global_rank,
            trainer.world_size,
            self.collate,
            accumulation,
            updates=updates,
            pad_id=self._pad_id,
        )

    def settings(self) -> dict[str, Any]:
        return {"data.updates": self._updates} | self._chat_settings.settings() | super().settings()

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.describe_prompts()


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
