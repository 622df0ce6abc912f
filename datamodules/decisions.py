"""States with labelled questions, or texts with labels, in stages."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from transformers import TokenizersBackend

from stagelm import files, ranks
from stagelm.batch import Ids
from stagelm.datamodules.base import StagedDataModule, Use
from stagelm.datamodules.sampler import Split
from stagelm.datamodules.stages import DataSetting, Stage
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.decision_files import DecisionFile
from stagelm.datamodules.tokens.decision_tables import (
    TableRows,
    as_classes,
    check_classes,
    describe_labels,
    refuse_forgetting,
    with_inherited,
)
from stagelm.decisions import delimiters
from stagelm.decisions.columns import Columns
from stagelm.decisions.labels import is_missing
from stagelm.decisions.layout import DecisionBatch, EncodedRecord, Layout, cheaper_order
from stagelm.decisions.reader import read_rows
from stagelm.decisions.records import Question
from stagelm.errors import StagelmError, printable
from stagelm.reading.json_values import as_text
from stagelm.reading.keys import KeySetting, as_columns, as_key
from stagelm.reading.reader import as_flags
from stagelm.reading.sources import Source, as_entries
from stagelm.reading.twins import prompt_key
from stagelm.runs.run import Run
from stagelm.training import trainers
from stagelm.training.interfaces import DecisionModule

log = logging.getLogger(__name__)

_SAMPLED_BATCHES, _SAMPLED_TEXTS = 20, 1000
_SURVEYED_ROWS, _SURVEYED_TOKENS, _FEWEST_SURVEYED = 10_000, 250_000, 1000


class DecisionData(StagedDataModule):
    """Records of a state and typed questions about it, or a table of texts and labels, for a `Decider`.

    A record whose state, media and one question exceed `max_length` is skipped, not cut. The validation rows also
    fit the temperature. Beside these settings it takes those of `StagedDataModule`.

    Args:
        text_key: For a table: the column of the text, a path into one, a list of columns to join, or a template.
        label_key: For a table: the column of the label, or a path into one.
        prompt_template: In place of text_key, builds the text from any columns, each named in braces.
        ignore_keys: Columns that the model is not to see, and that need no explaining.
        instructions: For a table: the question that each text is asked.
        options: For a table: its labels, as a list or each with a description. Left out: those in the training files.
        multi_label: For a table: a row has any number of labels, in a list or separated by commas, semicolons or bars.
        label_columns: For a table with a column for each label: those columns. By default, those of flags or weights.
        holdout_by_class: Each class gives its share of the held-out rows, and keeps at least one.
    """

    batch_type = DecisionBatch
    defaults = Stage(epochs=3, lr=8e-4, batch_size=32, max_length=2048)

    def __init__(
        self,
        *data: DataSetting,
        text_key: KeySetting = None,
        label_key: str | None = None,
        prompt_template: str | None = None,
        ignore_keys: KeySetting = None,
        instructions: str = "Which of these fits the text?",
        options: list[str | int] | dict[str, str | None] | None = None,
        multi_label: bool = False,
        label_columns: list[str] | None = None,
        holdout_by_class: bool = True,
        **kwargs: Any,
    ) -> None:
        if label_key and label_columns:
            raise StagelmError("data.label_key and data.label_columns both say where the labels are. Set only one.")
        if text_key and prompt_template:
            raise StagelmError("data.text_key and data.prompt_template both say where the text is. Set only one.")
        text, ignore = as_key(text_key) or prompt_template, as_columns(ignore_keys)
        columns = Columns(
            text, label_key, multi_label=multi_label, label_columns=tuple(label_columns or ()), ignore=ignore
        )
        self._instructions, self._holdout_by_class = instructions, holdout_by_class
        super().__init__(*data, keys=columns, **kwargs)
        self._tokenizer: TokenizersBackend | None = None
        described = options if isinstance(options, dict) else dict.fromkeys(options or ())
        self._options = {as_text(label, "options"): text for label, text in described.items()}
        self._files: dict[tuple[Source, str, int, bool, bool], DecisionFile] = {}
        for stage in self.stage_files:
            keys = sorted(name for name in stage.given if name.endswith(("_key", "_template")))
            if keys:
                raise StagelmError(
                    f"Stage {stage.number} sets {keys[0]}. Set data.text_key and data.label_key instead."
                )

    def first_texts(self) -> list[str]:
        """Of each training file. One that cannot be read is refused when it is opened."""
        texts: list[str] = []
        with suppress(StagelmError):
            for source in (source for stage in self.stage_files for entry in stage.train for source in entry):
                rows = islice(read_rows(source, lambda read: read.text, labelled=False), _SAMPLED_TEXTS)
                texts += [text for text in rows if isinstance(text, str)]
        return texts

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        module = self._trainer.lightning_module
        if trainers.module_of(self._trainer) and isinstance(module, DecisionModule):
            self._layout = module.layout
        elif tokenizer is not self._tokenizer:
            if delimiters.choose(tokenizer) and ranks.is_first():
                log.warning(
                    f"The tokenizer gained five delimiters. The model needs embeddings for {len(tokenizer):,} ids"
                )
            self._layout = Layout(tokenizer, self._adapter, "pointer")
        self._tokenizer = tokenizer
        if purpose == "fit":
            self._files.clear()
            self._find_table()

    def _find_table(self) -> None:
        """If the training files have rows of a text and a label, those make the layout's table."""
        layout = self._layout
        sources = dict.fromkeys(source for stage in self.stage_files for entry in stage.train for source in entry)
        rows = TableRows(list(sources))
        columns, counts = rows.count(rows.columns(self.stage_files[0].keys, list(self._options)), self._options)
        if not counts:
            return
        known = list(self._options or (layout.inherited.keys if layout.inherited else ()))
        if not (self.is_lenient or columns.label_columns or columns.positions):
            if not self._options:
                check_classes({label.casefold(): rows for label, rows in counts.items() if not is_missing(label)})
            counts = as_classes(counts, known, is_open=not self._options)
        table = Question.of_table(
            self._instructions, self._options or dict.fromkeys(columns.positions or sorted(counts))
        )
        if not (self.is_lenient or self._options):
            self._check_rehearsal(known, counts, columns)
        if layout.inherited and not self._options:
            table = with_inherited(layout.inherited, table)
        if len(table.keys) < 2 and not columns.multi_label:
            raise StagelmError(
                f"The table has only the label {printable(table.keys[0], 60)}. A choice needs two or more."
            )
        if any(stage.weights for stage in self.stage_files):  # which then say how common the earlier labels are to be
            layout.inherited_rows = {}
        layout.use_table(table, columns, {label: counts.get(label, 0) for label in table.keys})
        if ranks.is_first():
            describe_labels(layout.label_rows, columns, layout.inherited.keys if layout.inherited else ())

    def _check_rehearsal(self, inherited: list[str], counts: dict[str, float], columns: Columns) -> None:
        """A model forgets the labels that it is no longer shown."""
        module: Any = self._trainer.lightning_module
        entries = self.stage_files[-1].entries
        lacking = [label for label in inherited if not counts.get(label)]
        if lacking:
            run = Run.around(module.backbone.source.folder)
            earlier = as_entries(run.config.get("data.train"), "train") if run and run.config_file.is_file() else []
            remedy = "Mix in some rows of each."
            if earlier and all(isinstance(entry, str) for entry in entries):
                remedy = f"To rehearse them on the base's own data, add:\n  {as_flags({'train': [*entries, *earlier]})}"
            refuse_forgetting(lacking, f"{remedy}\nTo drop those labels, list the others in data.options.")
        if self.finished_stages:
            last = TableRows([source for entry in self.stage_files[-1].train for source in entry])
            taught = as_classes(last.count(columns, ())[1], list(counts), is_open=False)
            remedy = "Add the earlier stages' files to the last stage's train, or some rows of each label."
            refuse_forgetting([label for label in counts if label not in taught], remedy)

    def _classes(self, split: Split) -> Ids | None:
        """A record with several questions or labels goes by the rarest of its answers."""
        if not self._holdout_by_class:
            return None
        records = split.pool.examples(np.arange(len(split.pool)))
        counts = Counter((asked.id, asked.label) for record in records for asked, _ in record.asked)
        rarity = {answer: place for place, answer in enumerate(sorted(counts, key=lambda key: (counts[key], key)))}
        return np.array([min(rarity[asked.id, asked.label] for asked, _ in record.asked) for record in records])

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> DecisionFile:
        labelled = use != "predict"
        validates = use == "train" and any(source in stage.valid for stage in self.stage_files)
        key = source, content_hash, max_length, labelled, validates
        if key not in self._files or self._trainer.state.fn != "fit":
            self._files[key] = DecisionFile(source, self._layout, self._adapter, max_length, self.cache_dir, *key[3:])
        return self._files[key]

    def records_to_survey(self) -> tuple[list[EncodedRecord], list[EncodedRecord]]:
        """Seeded samples: of the training rows in scope, and of the held-out rows, with those of unknown labels."""
        trained = [record for record in dict.fromkeys(self.training_examples()) if record.is_in_scope]
        valid = self._splits[-1].valid
        seen = {key for splits in self._splits for key in splits.train.row_keys().tolist()} | self.trained_before.keys
        held_out: dict[int, EncodedRecord] = {}  # one of each text, since twins are no independent trials
        for split in valid:
            members, is_given = split.members(), bool(self.stage_files[-1].valid)
            held_out |= dict(zip(split.pool.column("key")[members].tolist(), split.pool.examples(members), strict=True))
            for file in (file for file in split.pool.files if is_given and isinstance(file, DecisionFile)):
                held_out |= {prompt_key(record.text): record for record in file.unknown}
        return _sample(trained), _sample([record for key, record in held_out.items() if key not in seen])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self._layout.order is None:
            batches = []
            for settings, splits in zip(self.stage_files, self._splits, strict=False):
                size, order = settings.batch_size, splits.train.order(0, 0)
                starts = range(0, min(len(order), size * _SAMPLED_BATCHES), size)
                batches += [splits.train.pool.examples(order[start : start + size]) for start in starts]
            self._layout.order = cheaper_order(batches)
            if ranks.is_first():
                log.info(f"The cheaper order for this data is {self._layout.order}")
        if stage == "fit" and not (self.has_validation or self.fewest_to_hold_out) and ranks.is_first():
            log.warning("The last stage has no validation data, so the probabilities will not be calibrated")

    def collate(self, examples: list[EncodedRecord], step_labels: int, seed: int | None) -> DecisionBatch:
        questions = [question for record in examples for question in self._layout.examples(record, seed)]
        return replace(DecisionBatch.from_examples(questions, step_labels, self._pad_id), records=tuple(examples))

    def shown(self, example: EncodedRecord) -> str:
        text = report.shortened(example.text, 400)
        place, labels = printable(f"{example.file}:{example.line}"), printable(example.labels(), 200)
        return f"A text and its label ({place}):\n  {text}  ->  {labels}"

    def checksums(self) -> dict[str, str | None]:
        return {"options": files.digest(list(self._options.items()))[:12] if self._options else None}


def _sample(records: list[EncodedRecord]) -> list[EncodedRecord]:
    drawn = [records[i] for i in np.random.default_rng(0).permutation(len(records))[:_SURVEYED_ROWS]]
    within = np.searchsorted(np.cumsum([record.size for record in drawn]), _SURVEYED_TOKENS)
    return drawn[: max(int(within), _FEWEST_SURVEYED)]
