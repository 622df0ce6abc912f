"""Chosen and rejected answers, in stages."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import TokenizersBackend

from stagelm.batch import Ids
from stagelm.datamodules.base import Use
from stagelm.datamodules.chats import ChatData
from stagelm.datamodules.sampler import Batches, Split
from stagelm.datamodules.stages import DataSetting, Stage, StageFiles
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.datamodules.tokens.prediction_files import PredictionFile
from stagelm.datamodules.tokens.preference_files import PreferenceFile
from stagelm.encoding.masking import Masking
from stagelm.errors import StagelmError, printable
from stagelm.preferences.batch import PreferenceBatch, Side
from stagelm.reading.keys import KeySetting, PreferenceKeys
from stagelm.reading.sources import Source
from stagelm.training.interfaces import PreferenceModule


class PreferenceData(ChatData):
    """Prompts with a chosen and a rejected answer, or with one answer and a true or false label, for `PreferenceLM`.

    A pair is one row, and `max_length` is for a prompt and one answer. Beside these settings it takes those of
    `ChatData` and `StagedDataModule`.

    Args:
        chosen_key: The key or column of the chosen answer, if it is not a usual one.
        rejected_key: The same for the rejected answer.
        label_key: The key or column that says whether a row's one answer is good, or which of its two is the better.
        candidates: For two answers side by side: each one's column, with the label that says that it is the better.
            For one answer: its column, with the label that says that it is good.
    """

    batch_type = PreferenceBatch
    defaults = Stage(epochs=1, lr=1e-4, batch_size=8, max_length=1024)

    def __init__(
        self,
        *data: DataSetting,
        chosen_key: KeySetting = None,
        rejected_key: KeySetting = None,
        label_key: str | None = None,
        candidates: dict[str, bool | int | str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*data, text_key=None, **kwargs)
        sides = {
            "chosen_key": chosen_key,
            "rejected_key": rejected_key,
            "label_key": label_key,
            "candidates": candidates,
        }
        for stage in self.stage_files:
            stage.keys = PreferenceKeys(**vars(stage.keys.with_settings(sides)))

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        super().prepare(tokenizer, purpose)
        module = self._trainer.lightning_module
        self._is_unpaired = module.is_unpaired if isinstance(module, PreferenceModule) else None
        self._context = module.context if isinstance(module, PreferenceModule) else None
        self._cache = TokenCache(self.cache_dir, tokenizer, self._adapter)

    def _masking(self, max_length: int) -> Masking:
        return Masking(max_length, keep_prompts=True, is_lenient=self.is_lenient)

    def needed_length(self, source: Source, content_hash: str, limit: int) -> int:
        return self._cache.measure(source, content_hash, self._masking(limit))

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> ExampleFile:
        if use == "predict":
            return PredictionFile(source, self._cache.chat, self._adapter, max_length, self.cache_dir)
        sides = self._cache.open(source, content_hash, self._masking(max_length))
        return PreferenceFile(sides, min(max_length, self._context or max_length), self._is_unpaired)

    def _load(self, purpose: str) -> None:
        super()._load(purpose)
        for number, splits in enumerate(self._splits if purpose == "fit" and not self.is_lenient else (), 1):
            files = [file for file in splits.train.pool.files if isinstance(file, PreferenceFile)]
            good, bad = map(sum, zip(*(file.verdicts() for file in files), strict=True))
            if not (good and bad):
                raise StagelmError(
                    f"Stage {number} has {good:,} answers that are labelled true, and {bad:,} that are labelled false. "
                    "kto needs some of each, so check data.label_key. For good answers alone, use --config lora."
                )

    def collate(self, examples: list[Any], step_labels: int, seed: int | None) -> PreferenceBatch:
        sides = [side for row in examples for side in (row.sides if isinstance(row, Side) else [row])]
        return PreferenceBatch.from_examples(sides, step_labels, self._pad_id)

    def batches(self, split: Split, stage: StageFiles, training: bool) -> Batches:
        return _PreferenceBatches(**vars(super().batches(split, stage, training)))

    def shown(self, example: Side) -> str:
        texts = ((side.is_chosen, report.marked(side, self._cache.tokenizer, False, 400)) for side in example.sides)
        lines = [f"  {'chosen:  ' if is_chosen else 'rejected:'} {text}" for is_chosen, text in texts]
        title = f"A row, with what bears loss in [[brackets]] ({printable(example.file)}:{example.line}):"
        return "\n".join([title, *lines])


@dataclass
class _PreferenceBatches(Batches):
    def batch_of(self, share: Ids, step: Ids, step_labels: int, seed: int | None) -> PreferenceBatch:
        batch = super().batch_of(share, step, step_labels, seed)
        return replace(batch, step_rows=tuple(self.split.pool.examples(step)))
