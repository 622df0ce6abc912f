"""Conversations, prompts with answers, and plain text, in stages."""

from typing import Any

from transformers import TokenizersBackend

from stagelm.batch import Batch, Example
from stagelm.datamodules.base import Use
from stagelm.datamodules.chats import ChatData
from stagelm.datamodules.stages import DataSetting, Stage
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.datamodules.tokens.corpus import StageCorpus
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.datamodules.tokens.prediction_files import PredictionFile
from stagelm.encoding.masking import LossOn, Masking
from stagelm.errors import StagelmError, printable
from stagelm.reading.sources import Source
from stagelm.training.interfaces import RewritesAnswers


class SupervisedData(ChatData):
    """Files of conversations, prompts with answers, or plain text, as prefix-tree batches.

    The tokenizer is the module's: what its `prepare_tokenizer` returns, or else its `tokenizer` attribute.
    Beside these settings it takes those of `ChatData` and `StagedDataModule`.

    Args:
        loss_on: Each assistant turn, only the last, or all tokens.
        min_reward: Of rows that are saved rollouts, learn only those with at least this reward.
        reward_key: Picks the number out of a reward that is a dict.
    """

    batch_type = Batch
    defaults = Stage(epochs=3, lr=8e-4, batch_size=64, max_length=128)

    def __init__(
        self,
        *data: DataSetting,
        loss_on: LossOn = "assistant",
        min_reward: float | None = None,
        reward_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        if loss_on not in ("assistant", "last", "all"):
            raise StagelmError(f"loss_on is {loss_on}; it can be assistant, last or all.")
        super().__init__(*data, **kwargs)
        self._loss_on, self._filter = loss_on, (min_reward, reward_key)

    def corpus(self) -> StageCorpus:
        return StageCorpus(self.stage_files, self.cache_dir)

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        super().prepare(tokenizer, purpose)
        module = self._trainer.lightning_module
        self._answerer = module.answerer if isinstance(module, RewritesAnswers) else None
        if self._answerer and self._loss_on == "all":
            raise StagelmError("own_answers replaces the tokens that bear loss, so loss_on cannot be all.")
        self._cache = TokenCache(self.cache_dir, tokenizer, self._adapter, self._answerer)

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> ExampleFile:
        if self._answerer:  # which cannot write past its context
            max_length = min(max_length, self._answerer.context or max_length)
        if use == "predict":
            return PredictionFile(source, self._cache.chat, self._adapter, max_length, self.cache_dir)
        keep_prompts = use == "test" or self._answerer is not None
        return self._cache.open(source, content_hash, self._masking(max_length, keep_prompts))

    def _masking(self, max_length: int, keep_prompts: bool) -> Masking:
        return Masking(max_length, self._loss_on, keep_prompts, *self._filter, self.is_lenient)

    def needed_length(self, source: Source, content_hash: str, limit: int) -> int:
        return 0 if self._answerer else self._cache.measure(source, content_hash, self._masking(limit, False))

    def collate(self, examples: list[Example], step_labels: int, seed: int | None) -> Batch:
        return Batch.from_examples(examples, step_labels, self._pad_id)

    def shown(self, example: Example) -> str:
        text = report.marked(example, self._cache.tokenizer, colour=False, most=400)
        return f"An example, with what bears loss in [[brackets]] ({printable(example.file)}:{example.line}):\n  {text}"

    def describe(self) -> dict[str, Any]:
        last = self._splits[self._stage_index()].train.pool.files
        has_answers = any(set(file.summary.shapes) != {"text"} for file in last)
        return super().describe() | {"answers": has_answers}
