"""A saved Decider, and the passes that give its probabilities."""

import logging
import math
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagelm.batch import Batch, Ids
from stagelm.decisions.abstention import Abstention, Reading, readings_of
from stagelm.decisions.columns import Columns
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.layout import BaseLayout, DecisionExample, EncodedRecord, Layout
from stagelm.decisions.linear_head import readout_for
from stagelm.decisions.prefixes import PrefixCache
from stagelm.decisions.promise import Promise
from stagelm.decisions.records import TABLE_QUESTION, UNKNOWN, UnknownLabelError, parse_record, with_unknown_label
from stagelm.errors import BadRowError, StagelmError, at_least, printable
from stagelm.generation.answers import Answer
from stagelm.hardware import fast_paths_are_on
from stagelm.load_errors import explained
from stagelm.models.adapters.encoder import EncoderAdapter, micro_batches
from stagelm.models.adapters.pooling import Pooling
from stagelm.models.placement import Spread
from stagelm.models.source import ModelSource
from stagelm.models.weights import for_inference
from stagelm.reading.rows import batched

log = logging.getLogger(__name__)

_MEANT_FOR_THE_MODEL = re.compile(r"(image|video|audio)s?$|.*\(in a question\)$")

Answers = dict[str, dict[str, Any]]
_Found = dict[DecisionExample, tuple[Tensor, list[float]]]  # its state at the decide position, and its probabilities


def answers_of(
    readings: Sequence[Reading],
    abstention: Abstention,
    min_confidence: float | None = None,
    kept: Promise | None = None,
) -> list[Answers]:
    """To keep a promise, it abstains on all that is out of scope."""
    answers = []
    for (record, _, rows), is_flagged in zip(readings, abstention.flags(readings), strict=True):
        least = max(min_confidence or 0, math.inf if is_flagged else kept.min_confidence) if kept else min_confidence
        pairs = zip(record.asked, rows, strict=True)
        answers.append({asked.id: asked.question.answer(row, is_flagged, least) for (asked, _), row in pairs})
    return answers


def as_answers(reading: Reading, is_flagged: bool | None = None) -> list[Answer]:
    """One for each labelled question, to be scored. Where the model lacks the label, nothing is expected."""
    record, answers = reading.record, []
    for (asked, _), row in zip(record.asked, reading.probabilities, strict=True):
        keys, chosen = asked.question.keys, row.index(max(row))
        answer = Answer("", None, keys[chosen], file=record.file, line=record.line, confidence=row[chosen])
        answer = replace(answer, is_flagged=is_flagged, is_out_of_scope=not record.is_in_scope)
        if asked.label != UNKNOWN:
            weights = dict(enumerate(asked.target)) if asked.target else {asked.label: 1.0}
            loss = -sum(weight * math.log(max(row[i], sys.float_info.min)) for i, weight in weights.items())
            answer = replace(answer, expected=keys[asked.label], loss=loss, labels=1)
        is_the_only = asked.id == TABLE_QUESTION and len(record.asked) == 1
        answers.append(replace(answer, question="" if is_the_only else asked.id))
    return answers


class BaseDecider:
    """Encoding is apart from answering, so that a caller can name a bad record and go on."""

    def __init__(self, layout: BaseLayout) -> None:
        self.layout, self._context, self._reported_keys = layout, sys.maxsize, set[str]()

    def encode(self, value: Any, folder: Path, columns: Columns | None = None, labelled: bool = False) -> EncodedRecord:
        """A table's row may have a label that the model lacks."""
        columns = columns or self.layout.columns
        value = {columns.whole_text_key: value} if isinstance(value, str) else value
        try:
            record = parse_record(value, columns, self.layout.table, labelled)
        except UnknownLabelError:
            if columns.multi_label:
                raise
            record = with_unknown_label(value, columns, self.layout.table)
        for key in filter(_MEANT_FOR_THE_MODEL.match, set(record.unused_keys) - self._reported_keys):
            self._reported_keys.add(key)
            log.warning(f"The model does not see the key {printable(key, 60)}")
        placed = replace(record, media=tuple(item.under(folder) for item in record.media))
        encoded = self.layout.encode(placed, max_length=self._context)
        length = self._length(encoded)
        if length > self._context:
            raise BadRowError(f"it takes {length:,} tokens, more than the model's context of {self._context:,}")
        return encoded

    def _length(self, record: EncodedRecord) -> int:
        return len(record.state)

    def read_and_flag(self, records: Sequence[EncodedRecord], batch_size: int) -> list[tuple[Reading, bool | None]]:
        """With whether each is out of scope."""
        raise NotImplementedError


class LoadedDecider(BaseDecider):
    """In PyTorch."""

    def __init__(
        self, source: ModelSource, device: str | None, spread: Spread | None, dtype: str, prefix_cache: bool = True
    ) -> None:
        settings = source.record.get("decider")
        if not settings or not source.folder:
            raise StagelmError(f"{source} holds no decision model. For a language model, use stagelm generate.")
        self.source, self._adapter = source, source.adapter
        with explained("decision model", source.folder):
            if isinstance(self._adapter, EncoderAdapter):
                super().__init__(EncoderLayout(source.tokenizer, self._adapter, Pooling(**settings["pooling"])))
            else:
                super().__init__(Layout(source.tokenizer, self._adapter, settings["readout"]))
            self.layout.inherit(settings)
        self._model = for_inference(source, device, dtype, spread)
        capabilities, decoder = self._adapter.probe(self._model), self._adapter.decoder(self._model)
        self._context = capabilities.context_window or sys.maxsize
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        is_long_rope = rope.get("rope_type") == "longrope"
        self._shared_length = rope["original_max_position_embeddings"] if is_long_rope else sys.maxsize
        can_keep = prefix_cache and capabilities.prefix_cache and fast_paths_are_on()
        self._prefixes = PrefixCache(decoder, capabilities.tree_batches) if can_keep else None
        self.readout = readout_for(self.layout, self._model).eval()
        self.readout.load(source.folder)
        self.readout.to(self._model.device)
        self.abstention = Abstention.load(source.folder)

    def _length(self, record: EncodedRecord) -> int:
        state = self._adapter.media_inputs(record.state, record.media) if record.media else record.state
        return len(state) + self.layout.beside_state(record)

    def read_and_flag(self, records: Sequence[EncodedRecord], batch_size: int) -> list[tuple[Reading, bool | None]]:
        readings = self.read(records, batch_size)
        return list(zip(readings, self.abstention.flags(readings), strict=True))

    def answer(
        self,
        records: Sequence[EncodedRecord],
        batch_size: int,
        min_confidence: float | None = None,
        kept: Promise | None = None,
    ) -> list[Answers]:
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise StagelmError(f"min_confidence is a probability from 0 to 1, but is {min_confidence}.")
        return answers_of(self.read(records, batch_size), self.abstention, min_confidence, kept)

    def read(self, records: Sequence[EncodedRecord], batch_size: int) -> list[Reading]:
        at_least(1, batch_size=batch_size)
        readings = []
        for batch in batched(iter(records), batch_size):
            examples = [example for record in batch for example in self.layout.examples(record)]
            readings += readings_of(batch, *self._states_and_probabilities(examples))
        return readings

    @torch.no_grad()
    def _states_and_probabilities(self, examples: list[DecisionExample]) -> tuple[Tensor, list[list[float]]]:
        if isinstance(self._adapter, EncoderAdapter):
            batches = micro_batches([example.tokens for example in examples])
            pooled = torch.cat([self._adapter.pooled(self._model, texts) for texts in batches])
            return pooled, self.readout.probabilities(self.readout(pooled, examples, (), None), examples)
        found: _Found = {}
        groups: dict[bytes, list[DecisionExample]] = defaultdict(list)
        for example in examples:
            if len(example.tokens) > self._shared_length:  # LongRoPE would switch its factors for all of a pass
                found |= self._as_tree([example])
            elif not example.media:
                groups[example.tokens[: example.shared].tobytes()].append(example)
        for group in groups.values():
            prefix = group[0].tokens[: group[0].shared]
            if self._prefixes and self._prefixes.is_worth_keeping(prefix):
                found |= self._read(group, *self._prefixes.hidden_states(prefix, [e.tokens[e.shared :] for e in group]))
        rest = [example for example in examples if example not in found]
        if rest:
            found |= self._as_tree(rest)
        return torch.stack([found[example][0] for example in examples]), [found[example][1] for example in examples]

    def _as_tree(self, examples: list[DecisionExample]) -> _Found:
        batch = Batch.from_examples(examples).to(self._model.device)
        return self._read(examples, self._adapter.hidden_states(self._model, batch), batch.example_nodes)

    def _read(self, examples: list[DecisionExample], hidden: Tensor, nodes: Sequence[Ids]) -> _Found:
        scores = self.readout(hidden, examples, nodes, lambda states: self._adapter.logits(self._model, states))
        results = zip(self.readout.deciding(hidden, nodes), self.readout.probabilities(scores, examples), strict=True)
        return dict(zip(examples, results, strict=True))
