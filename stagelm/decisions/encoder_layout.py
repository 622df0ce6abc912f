"""A record's tokens for an encoder: the text alone, since the labels are rows of the head.

A long text takes several windows, `[CLS] prefix text [SEP]`, one after the other. All but the last are full.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from stagelm.batch import Ids
from stagelm.decisions.columns import Columns
from stagelm.decisions.layout import BaseLayout, DecisionExample, EncodedQuestion, EncodedRecord
from stagelm.decisions.records import Asked, Question, Record
from stagelm.decisions.scripts import MOST_UNKNOWN, MULTILINGUAL, unknown_share
from stagelm.decisions.sparse import Sparse
from stagelm.encoding import long_texts
from stagelm.encoding.segments import Place, Segmenter
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.models.adapters.encoder import EncoderAdapter
from stagelm.models.adapters.pooling import Pooling

USE_A_DECODER = "use a decoder as the base, such as HuggingFaceTB/SmolLM2-135M with the recipe decider"

_NO_QUESTION = EncodedQuestion("", [], [], 0)
_MOST_TOKENS = 131_072
_TOKENS_FOR_THE_HEAD, _FEWEST_FOR_THE_HEAD = 500_000, 10  # and rows of a label


class EncoderLayout(BaseLayout):
    readout = "linear"

    def __init__(self, tokenizer: TokenizersBackend, adapter: EncoderAdapter, pooling: Pooling) -> None:
        super().__init__()
        self.order, self._adapter = "state_first", adapter
        markers = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._segmenter = Segmenter(tokenizer, markers)
        framed = self._segmenter.plain(Place.START).encode("a")
        first, stop = framed.special_tokens_mask.index(0), len(framed) - framed.special_tokens_mask[::-1].index(0)
        self._start, self._end = framed.ids[:first], framed.ids[stop:]
        self._unknown_id = tokenizer.unk_token_id
        self._usual: list[tuple[Asked, EncodedQuestion]] = []
        self._zeros: list[float] = []
        self._use(pooling)

    def _use(self, pooling: Pooling) -> None:
        self._adapter.pooling = self.pooling = pooling
        self._prefix = self._ids(pooling.prefix.rstrip())
        is_left_out = self._prefix and not pooling.pools_prefix
        self._adapter.unpooled_tokens = len(self._start + self._prefix) if is_left_out else 0
        self._room = pooling.window - len(self._start + self._prefix + self._end)
        if self._room < 1:
            raise StagelmError(
                f"The prefix leaves no room for a text in the model's {pooling.window:,} tokens. Shorten it."
            )

    @property
    def frame(self) -> tuple[int, int, int]:
        """The tokens that each window has before its text and after it, and how many of the first are not pooled."""
        return len(self._start + self._prefix), len(self._end), self._adapter.unpooled_tokens

    @property
    def plain_tokenizer(self) -> Tokenizer:
        return self._segmenter.plain(Place.START)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"pooling": asdict(self.pooling)}

    def restore(self, settings: dict[str, Any]) -> None:
        added = [key for key in self.table.keys if key not in settings["table"]["keys"]] if self.table else []
        if self.has_table_from_data and added:
            raise StagelmError(
                f'The added stages bring the new label "{printable(added[0], 60)}", for which the head has no row. '
                "Take them out again, and begin a new run with this one as model.base, which keeps its labels."
            )
        super().restore(settings)
        self._use(Pooling(**settings["pooling"]))

    def use_table(self, table: Question, columns: Columns, label_rows: dict[str, float]) -> None:
        if self.inherited and columns.multi_label != self.columns.multi_label:
            raise StagelmError(f"The base's head needs data.multi_label to be {str(self.columns.multi_label).lower()}.")
        self._usual = []
        super().use_table(table, columns, label_rows)

    def _ids(self, text: str) -> list[int]:
        plain = self._segmenter.plain
        text = text.lower() if self.pooling.lower_case else text
        return long_texts.encoded(text, plain(Place.START), plain(Place.WITHIN_TEXT))

    def tokens(self, text: str) -> Ids:
        ids = self._ids((self.pooling.prefix + text).strip())
        prefix, body = ids[: len(self._prefix)], ids[len(self._prefix) :]
        parts = [body[start : start + self._room] for start in range(0, len(body), self._room)] or [[]]
        return np.array([i for part in parts for i in (*self._start, *prefix, *part, *self._end)], np.int64)

    def encode(self, record: Record, file: str = "", line: int = 0, max_length: int = sys.maxsize) -> EncodedRecord:
        if not record.is_from_table:
            raise BadRowError(f"it has questions of its own, which an encoder cannot read; {USE_A_DECODER}")
        for item in record.media:
            self._adapter.placeholder(item.type)
        self._segmenter.refuse_if_longer(record.state, min(max_length, _MOST_TOKENS))
        tokens = self.tokens(record.state)
        if len(tokens) > _MOST_TOKENS:
            raise BadRowError(f"it takes {len(tokens):,} tokens, more than the limit of {_MOST_TOKENS:,}")
        return EncodedRecord(tokens, (), self._paired(record.asked), file, line, record.state)

    def check_readable(self, text: str) -> None:
        if unknown_share(self._segmenter.plain(Place.START), self._unknown_id, text) > MOST_UNKNOWN:
            raise BadRowError(
                "the base cannot read its script, and would see [UNK] in place of its words; choose one that can, as "
                f"with --model.base {MULTILINGUAL}"
            )

    def _paired(self, asked: Sequence[Asked]) -> Sequence[tuple[Asked, EncodedQuestion]]:
        if not isinstance(asked, Sparse):
            return [(one, _NO_QUESTION) for one in asked]
        if len(self._usual) != len(asked):
            self._usual, self._zeros = [(one, _NO_QUESTION) for one in asked.usual], [0.0] * len(asked)
        return Sparse(self._usual, {place: (one, _NO_QUESTION) for place, one in asked.others.items()})

    def beside_state(self, record: EncodedRecord) -> int:
        return 0

    def examples(self, record: EncodedRecord, seed: int | None = None) -> list[DecisionExample]:
        """One for all of its questions. With several labels, its target has the probability of each."""
        first, _ = record.asked[0]
        target: Sequence[float] | None = first.target
        if isinstance(record.asked, Sparse):
            others = record.asked.others.items()
            target = Sparse(
                self._zeros, {i: asked.target[1] if asked.target else asked.label for i, (asked, _) in others}
            )
        source: dict[str, Any] = {"file": record.file, "line": record.line}
        return [DecisionExample(record.state, np.zeros(0, bool), label=first.label, target=target, **source)]

    def examples_for_the_head(
        self, first: list[EncodedRecord], every: Iterable[EncodedRecord]
    ) -> list[DecisionExample]:
        """A sample of the first stage's records, with some of each label, from any stage if that has none. And each
        label's name as a text of that label, unless it is a number."""
        assert self.table
        examples, tokens, counts = [], 0, Counter[int]()

        def labels_of(record: EncodedRecord) -> list[int]:
            if isinstance(record.asked, Sparse):
                return [place for place, (asked, _) in record.asked.others.items() if asked.label]
            return [asked.label for asked, _ in record.asked]

        known = {label for record in first for label in labels_of(record)}
        records = first + [record for record in every if not known.issuperset(labels_of(record))]
        for record in map(records.__getitem__, np.random.default_rng(0).permutation(len(records))):
            has_rare_label = any(counts[label] < _FEWEST_FOR_THE_HEAD for label in labels_of(record))
            if tokens < _TOKENS_FOR_THE_HEAD or has_rare_label:
                examples += self.examples(record)
                tokens += len(record.state)
                counts.update(labels_of(record))
        for label, name in enumerate(self.table.texts):
            target = Sparse(self._zeros, {label: 1.0}) if self.columns.multi_label else None
            if any(map(str.isalpha, name)):
                examples.append(DecisionExample(self.tokens(name), np.zeros(0, bool), label=label, target=target))
        return examples
