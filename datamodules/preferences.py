"""Chosen and rejected answers, in stages."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import TokenizersBackend

from stagelm.batch import Ids
from stagelm.datamodules.base import StagedDataModule, Use
from stagelm.datamodules.chat_settings import ChatSettings
from stagelm.datamodules.sampler import Batches, Split
from stagelm.datamodules.stages import DataSetting, Stage, StageFiles
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.datamodules.tokens.masking import Masking
from stagelm.datamodules.tokens.prediction_files import PredictionFile
from stagelm.datamodules.tokens.preference_files import PreferenceFile
from stagelm.errors import printable
from stagelm.preferences.batch import PreferenceBatch, Side
from stagelm.reading.preferences import PreferenceKeys
from stagelm.reading.sources import Source
from stagelm.training.interfaces import PreferenceModule

_DEFAULTS = Stage(epochs=1, lr=1e-4, batch_size=8, max_length=1024)


class PreferenceData(StagedDataModule):
    """Prompts with a chosen and a rejected answer, or with one answer and a true or false label, for `PreferenceLM`.

    Args:
        train: Files, globs or folders to train on, for every stage that names none. In Python, also a list of dicts or
            a datasets.Dataset.
        valid: The same to validate on, with a curve for each file. Left out, a seeded slice is held out of training.
        test: The same to test on, and to predict.
        stages: The stages, in order. Left out, there is one.
        epochs: For every stage that sets none. Left out: 1.
        lr: The peak learning rate, for every stage that sets none. Left out: 1e-4.
        batch_size: Rows in a batch, over all devices. A pair is one row.
        max_length: Tokens of a prompt and one answer.
        weights: For each entry of `train`, its share of the rows. Left out, each row is seen once an epoch.
        patience: For every stage that sets none: end it after this many validations in a row without improvement.
        prompt_key: The key or column of the prompt, if it is not a usual one.
        prompt_template: In place of prompt_key, builds the prompt from any columns, each named in braces.
        chosen_key: The key or column of the chosen answer, if it is not a usual one.
        rejected_key: The same for the rejected answer.
        answer_key: For rows with a label: the key or column of the answer.
        label_key: The same for the label.
        chat_template: A Jinja file, or plain or chatml, in place of the tokenizer's own. It is saved with the model.
        chat_template_kwargs: Arguments of the template, such as {enable_thinking: false}. They are saved with it.
        encoding: For files that are not UTF-8 and have no byte-order mark.
        holdout: The share of prompts to hold out where there is no `valid`; at most 1,000. 0 for no validation.
        max_bad_share: The run stops if a larger share of any file's rows cannot be used.
        cache_dir: For tokens and the reference's log-probs. Left out: $STAGELM_CACHE, or the user's cache folder.
    """

    batch_type = PreferenceBatch

    def __init__(
        self,
        train: DataSetting = None,
        valid: DataSetting = None,
        test: DataSetting = None,
        stages: list[Stage] | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int = 8,
        max_length: int = 1024,
        weights: list[float] | None = None,
        patience: int | None = None,
        prompt_key: str | None = None,
        prompt_template: str | None = None,
        chosen_key: str | None = None,
        rejected_key: str | None = None,
        answer_key: str | None = None,
        label_key: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        encoding: str | None = None,
        holdout: float = 0.05,
        max_bad_share: float = 0.1,
        cache_dir: str | None = None,
    ) -> None:
        keys: dict[str, Any] = {"prompt_key": prompt_key, "answer_key": answer_key, "prompt_template": prompt_template}
        shared = Stage(train, epochs, lr, valid, weights, batch_size, max_length, patience=patience, **keys)
        super().__init__(stages, shared, _DEFAULTS, test, encoding, holdout, max_bad_share, cache_dir)
        self._chat_settings = ChatSettings(chat_template, chat_template_kwargs)
        self._keys = {"chosen": chosen_key, "rejected": rejected_key, "label": label_key}

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        self._chat_settings.apply(tokenizer)
        module = self._trainer.lightning_module
        self._is_unpaired = module.is_unpaired if isinstance(module, PreferenceModule) else None
        self._context = module.context if isinstance(module, PreferenceModule) else None
        self._cache = TokenCache(self.cache_dir, tokenizer, self._adapter)

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> ExampleFile:
        if use == "predict":
            return PredictionFile(source, self._cache.chat, self._adapter, max_length, self.cache_dir)
        source = replace(source, keys=PreferenceKeys(**vars(source.keys), **self._keys))
        sides = self._cache.open(source, content_hash, Masking(max_length, keep_prompts=True))
        return PreferenceFile(sides, min(max_length, self._context or max_length), self._is_unpaired)

    def collate(self, examples: list[Any], step_labels: int, seed: int | None) -> PreferenceBatch:
        sides = [side for row in examples for side in (row.sides if isinstance(row, Side) else [row])]
        return PreferenceBatch.from_examples(sides, step_labels, self._pad_id)

    def batches(self, split: Split, stage: StageFiles, training: bool) -> Batches:
        return _PreferenceBatches(**vars(super().batches(split, stage, training)))

    def shown(self, example: Side) -> str:
        texts = ((side.is_chosen, report.marked(side, self._cache.tokenizer, False, 400)) for side in example.sides)
        lines = [f"  {'chosen:  ' if is_chosen else 'rejected:'} {text}" for is_chosen, text in texts]
        return "\n".join(
            [f"A row, with what bears loss in [[brackets]] ({printable(example.file)}:{example.line}):", *lines]
        )

    def settings(self) -> dict[str, Any]:
        keys = {f"data.{name}_key": key for name, key in self._keys.items()}
        return keys | self._chat_settings.settings() | super().settings()

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.describe_prompts()


@dataclass
class _PreferenceBatches(Batches):
    def batch_of(self, share: Ids, step: Ids, step_labels: int, seed: int | None) -> PreferenceBatch:
        return replace(
            super().batch_of(share, step, step_labels, seed), step_rows=tuple(self.split.pool.examples(step))
        )
