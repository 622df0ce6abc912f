"""Conversations, prompts with answers, and plain text, in stages."""

from typing import Any

from transformers import TokenizersBackend

from stagelm.batch import Batch, Example
from stagelm.datamodules.base import StagedDataModule, Use
from stagelm.datamodules.chat_settings import ChatSettings
from stagelm.datamodules.stages import DataSetting, Stage
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.datamodules.tokens.corpus import StageCorpus
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.datamodules.tokens.masking import LossOn, Masking
from stagelm.datamodules.tokens.prediction_files import PredictionFile
from stagelm.errors import StagelmError, printable
from stagelm.reading.sources import Source
from stagelm.training.interfaces import RewritesAnswers

_DEFAULTS = Stage(epochs=3, lr=8e-4, batch_size=64, max_length=128)


class SupervisedData(StagedDataModule):
    """Files of conversations, prompts with answers, or plain text, as prefix-tree batches.

    The tokenizer is the module's: what its `prepare_tokenizer` returns, or else its `tokenizer` attribute.

    Args:
        train: Files, globs or folders to train on, for every stage that names none. In Python, also a list of dicts or
            a datasets.Dataset.
        valid: The same to validate on, with a curve for each file. Left out, a seeded slice is held out of training.
        test: The same to test on, and to predict.
        stages: The stages, in order. Left out, there is one.
        epochs: For every stage that sets none. Left out: 3.
        lr: The peak learning rate, for every stage that sets none. Left out: 8e-4.
        batch_size: Examples in a batch, over all devices.
        max_length: Tokens in an example.
        weights: For each entry of `train`, its share of the examples. Left out, each row is seen once an epoch.
        prompt_key: The key or column of the prompt, if it is not a usual one.
        answer_key: The key or column of the answer, if it is not a usual one.
        text_key: The key or column of plain text, if it is not "text".
        loss_on: Each assistant turn, only the last, or all tokens.
        min_reward: Of rows that are saved rollouts, learn only those with at least this reward.
        reward_key: Picks the number out of a reward that is a dict.
        chat_template: A Jinja file, or plain or chatml, in place of the tokenizer's own. It is saved with the model.
        encoding: For files that are not UTF-8 and have no byte-order mark.
        holdout: The share of rows to hold out where there is no `valid`; at most 1,000 rows. 0 for no validation.
        max_bad_share: The run stops if a larger share of any file's rows cannot be used.
        cache_dir: For tokenised files. Left out: $STAGELM_CACHE, or the user's cache folder.
        chat_template_kwargs: Arguments of the template, such as {enable_thinking: false}. They are saved with it.
        prompt_template: In place of prompt_key, builds the prompt from any columns, each named in braces.
        answer_template: The same for the answer.
        patience: For every stage that sets none: end it after this many validations in a row without improvement.
    """

    batch_type = Batch

    def __init__(
        self,
        train: DataSetting = None,
        valid: DataSetting = None,
        test: DataSetting = None,
        stages: list[Stage] | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int = 64,
        max_length: int = 128,
        weights: list[float] | None = None,
        prompt_key: str | None = None,
        answer_key: str | None = None,
        text_key: str | None = None,
        loss_on: LossOn = "assistant",
        min_reward: float | None = None,
        reward_key: str | None = None,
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
        if loss_on not in ("assistant", "last", "all"):
            raise StagelmError(f"loss_on is {loss_on}; it can be assistant, last or all.")
        keys: dict[str, Any] = {"prompt_key": prompt_key, "answer_key": answer_key, "text_key": text_key}
        keys |= {"prompt_template": prompt_template, "answer_template": answer_template}
        shared = Stage(train, epochs, lr, valid, weights, batch_size, max_length, patience=patience, **keys)
        super().__init__(stages, shared, _DEFAULTS, test, encoding, holdout, max_bad_share, cache_dir)
        self._loss_on, self._filter = loss_on, (min_reward, reward_key)
        self._chat_settings = ChatSettings(chat_template, chat_template_kwargs)

    def corpus(self) -> StageCorpus:
        return StageCorpus(self._stages, self.cache_dir)

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        self._chat_settings.apply(tokenizer)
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
        return self._cache.open(source, content_hash, Masking(max_length, self._loss_on, keep_prompts, *self._filter))

    def collate(self, examples: list[Example], step_labels: int, seed: int | None) -> Batch:
        return Batch.from_examples(examples, step_labels, self._pad_id)

    def shown(self, example: Example) -> str:
        text = report.marked(example, self._cache.tokenizer, colour=False, most=400)
        return f"An example, with what bears loss in [[brackets]] ({printable(example.file)}:{example.line}):\n  {text}"

    def settings(self) -> dict[str, Any]:
        rewards = dict(zip(("data.min_reward", "data.reward_key"), self._filter, strict=True))
        return {"data.loss_on": self._loss_on} | self._chat_settings.settings() | rewards | super().settings()

    def describe(self) -> dict[str, Any]:
        last = self._splits[self._stage_index()].train.pool.files
        has_answers = any(set(file.summary.shapes) != {"text"} for file in last)
        return super().describe() | self.describe_prompts() | {"answers": has_answers}
