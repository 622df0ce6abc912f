"""A record's tokens. Each question is an example of its own, in one of two orders:

    state first:     <state> S  <question> Q  <option> A <end> <option> B <end>  <decide>
    question first:  <question> Q  <option> A <end> <option> B <end>  <state> S  <decide>

What comes first is shared in the prefix tree, and no question can see another.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, product
from string import ascii_lowercase, ascii_uppercase
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor
from transformers import TokenizersBackend

from stagelm import files
from stagelm.batch import Batch, Example, Ids, padded_inputs
from stagelm.decisions import delimiters
from stagelm.decisions.columns import Columns
from stagelm.decisions.records import TABLE_QUESTION, UNKNOWN, Asked, Question, Record
from stagelm.decisions.scope import is_out_of_scope
from stagelm.encoding import long_texts
from stagelm.encoding.segments import Place, Segmenter
from stagelm.errors import BadRowError
from stagelm.hardware import placed
from stagelm.media import Media
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed

ReadoutKind = Literal["pointer", "token"]
Order = Literal["state_first", "question_first"]


@dataclass(frozen=True, eq=False)
class DecisionExample(Example):
    """One question. Its one label sits on its last token, the decide position."""

    options: Ids = field(default_factory=lambda: np.zeros(0, np.int64))  # each one's end position, or its letter's id
    label: int = 0
    target: Sequence[float] | None = None
    shared: int = 0  # the length of what comes first

    @property
    def label_positions(self) -> Ids:
        return np.array([len(self.tokens) - 1])

    @property
    def targets(self) -> Ids:
        return np.array([self.label])


@dataclass(frozen=True, eq=False)
class EncodedQuestion:
    key: str  # equal for equal questions
    head: list[int]
    options: list[list[int]]  # without their delimiters
    length: int


@dataclass(frozen=True, eq=False)
class EncodedRecord:
    state: Ids  # with its delimiter and placeholders
    media: tuple[Media, ...]
    asked: Sequence[tuple[Asked, EncodedQuestion]]
    file: str
    line: int
    text: str

    @property
    def size(self) -> int:
        """In tokens, with its state counted once."""
        return len(self.state) + sum(question.length + 1 for _, question in self.asked)

    @property
    def is_in_scope(self) -> bool:
        """By its label."""
        asked, _ = self.asked[0]
        return len(self.asked) > 1 or not (asked.label == UNKNOWN or is_out_of_scope(asked.question.keys[asked.label]))

    def labels(self) -> str:
        """In words. Of a table's several labels, those that apply."""
        chosen = {asked.id: asked.question.keys[asked.label] for asked, _ in self.asked}
        if all(asked.question.type == "noul" for asked, _ in self.asked):
            return ", ".join(name for name, label in chosen.items() if label == "true") or "(none)"
        return chosen.get(TABLE_QUESTION) or ", ".join(f"{name}: {label}" for name, label in chosen.items())


@dataclass(frozen=True, eq=False)
class DecisionBatch(Batch):
    """Its examples are the questions of its records, in order. For an encoder, they are the records' texts."""

    made_by: ClassVar[str] = "DecisionData"

    examples: tuple[DecisionExample, ...]
    records: tuple[EncodedRecord, ...] = ()

    def units(self) -> list[list[int]]:
        if len(self.records) in (0, len(self.examples)):
            return super().units()
        starts = [0, *accumulate(len(record.asked) for record in self.records)]
        return [list(range(start, stop)) for start, stop in pairwise(starts)]

    def select(self, examples: Sequence[int]) -> Self:
        by_first = {unit[0]: record for unit, record in zip(self.units(), self.records, strict=False)}
        return replace(super().select(examples), records=tuple(by_first[i] for i in examples if i in by_first))

    def padded(self, side: Literal["right", "left"] = "right") -> dict[str, Tensor]:
        """As for sequence classification: `labels` is [questions], each the index of the right option."""
        self.refuse_media()
        rows = padded_inputs([example.tokens for example in self.examples], self.pad_id, side)
        rows["labels"] = torch.tensor([example.label for example in self.examples], dtype=torch.long)
        return {name: placed(tensor, self.tokens.device) for name, tensor in rows.items()}


class BaseLayout:
    """All that must be the same in training and in use. `order` and `table` follow from the training data."""

    readout: str

    def __init__(self) -> None:
        self.order: Order | None = None
        self.table: Question | None = None
        self.columns = Columns()
        self.label_rows: dict[str, float] = {}  # how many training rows have each of the table's labels
        self.has_table_from_data = False  # a fit has just set the table and the columns
        self.inherited: Question | None = None  # the table of the Decider that is trained further
        self.inherited_rows: dict[str, float] = {}

    def settings(self) -> dict[str, Any]:
        most_rows = {label: max(rows, self.inherited_rows.get(label, 0)) for label, rows in self.label_rows.items()}
        return {
            "readout": self.readout,
            "order": self.order,
            "table": self.table and asdict(self.table),
            "columns": asdict(replace(self.columns, is_lenient=False)),
            "label_rows": self.label_rows,
            "most_label_rows": most_rows,  # in this run's data or in that of an earlier one
        }

    def restore(self, settings: dict[str, Any]) -> None:
        self.order = settings["order"]
        if self.has_table_from_data:  # whose added stages may have brought more labels
            return
        self.columns, table = Columns(**settings["columns"]), settings["table"]
        self.label_rows = settings.get("label_rows", {})
        if table:
            self.table = Question(table["type"], table["instructions"], tuple(table["keys"]), tuple(table["texts"]))

    def use_table(self, table: Question, columns: Columns, label_rows: dict[str, float]) -> None:
        """Of a fit's data."""
        self.table, self.columns, self.label_rows, self.has_table_from_data = table, columns, label_rows, True

    def inherit(self, settings: dict[str, Any]) -> None:
        self.restore(settings)
        self.inherited, self.inherited_rows = self.table, settings.get("most_label_rows", {})

    def encode(self, record: Record, file: str = "", line: int = 0, max_length: int = sys.maxsize) -> EncodedRecord:
        raise NotImplementedError

    def check_readable(self, text: str) -> None:
        """Refuse a text of which the tokenizer would lose much."""

    def beside_state(self, record: EncodedRecord) -> int:
        """The tokens that the record's longest example has beside those of the state."""
        raise NotImplementedError

    def examples(self, record: EncodedRecord, seed: int | None = None) -> list[DecisionExample]:
        raise NotImplementedError


class Layout(BaseLayout):
    """For a decoder."""

    def __init__(self, tokenizer: TokenizersBackend, adapter: BackboneAdapter, readout: ReadoutKind) -> None:
        super().__init__()
        self.readout, self.marks = readout, delimiters.read(tokenizer)
        self._adapter = adapter
        added = tokenizer.added_tokens_decoder.items()
        self._reserved = {i: token.content for i, token in added if token.special or i in self.marks}
        self._segmenter = Segmenter(tokenizer, set(self._reserved.values()))
        self._plain = self._segmenter.plain(Place.WITHIN_TEXT)
        self._start = [i for i in tokenizer.encode("")[:1] if i == tokenizer.bos_token_id]
        self._question = lru_cache(maxsize=4096)(self._encode_question)

    @cached_property
    def _letters(self) -> list[int]:
        """A to Z, a to z, then pairs of capitals, as far as each is a single token."""
        names = [*ascii_uppercase, *ascii_lowercase, *map("".join, product(ascii_uppercase, repeat=2))]
        encodings = self._plain.encode_batch_fast(names, add_special_tokens=False)
        return list(dict.fromkeys(encoding.ids[0] for encoding in encodings if len(encoding.ids) == 1))

    def _text(self, text: str) -> list[int]:
        """After a space, as words mostly stand. If merges happen to give a marker, it is spelled out instead."""
        ids = long_texts.encoded(f" {text}", self._plain, self._plain) if text else []
        if self._reserved.keys().isdisjoint(ids):
            return ids
        spelled = (self._spelled(self._reserved[i]) if i in self._reserved else [i] for i in ids)
        return [i for part in spelled for i in part]

    def _spelled(self, text: str) -> list[int]:
        return [i for letter in text for i in self._plain.encode(letter, add_special_tokens=False).ids]

    def _encode_question(self, question: Question) -> EncodedQuestion:
        head, options = [self.marks.question, *self._text(question.instructions)], list(map(self._text, question.texts))
        if self.readout == "token" and len(options) > len(self._letters):
            raise BadRowError(
                f"it has {len(options):,} options, but the tokenizer has letters for {len(self._letters)}; "
                "the pointer readout has no such limit"
            )
        marks_per_option = 3 if self.readout == "token" else 2  # its delimiters, and any letter
        length = len(head) + sum(map(len, options)) + len(options) * marks_per_option
        return EncodedQuestion(files.digest([head, options]), head, options, length)

    def encode(self, record: Record, file: str = "", line: int = 0, max_length: int = sys.maxsize) -> EncodedRecord:
        self._segmenter.refuse_if_longer(record.state, max_length)
        placeholders = "".join(self._adapter.placeholder(item.type) for item in record.media)
        most = self._adapter.max_media_questions
        if record.media and most and len(record.asked) > most:
            raise BadRowError(
                f"it asks {len(record.asked):,} questions about media, but the model takes {most}; split it"
            )
        media = self._segmenter.encode([(placeholders, Place.AFTER_MARKER)])[0] if placeholders else []
        state = np.array([self.marks.state, *media, *self._text(record.state)], np.int64)
        return EncodedRecord(
            state, record.media, [(a, self._question(a.question)) for a in record.asked], file, line, record.state
        )

    def beside_state(self, record: EncodedRecord) -> int:
        return len(self._start) + max(question.length for _, question in record.asked) + 1

    def examples(self, record: EncodedRecord, seed: int | None = None) -> list[DecisionExample]:
        """With a seed the options of a choice are shuffled, alike for equal questions."""
        examples = []
        for asked, question in record.asked:
            tokens, places = self._with_options(question, seed if asked.question.type == "choice" else None)
            is_state_first = self.order == "state_first"
            first, second = (record.state, tokens) if is_state_first else (tokens, record.state)
            whole = np.concatenate([np.array(self._start, np.int64), first, second, [self.marks.decide]])
            if self.readout == "pointer":
                places = places + len(self._start) + (len(record.state) if is_state_first else 0)
            source = {"file": record.file, "line": record.line, "media": record.media}
            answer: dict[str, Any] = {"options": places, "label": asked.label, "target": asked.target, **source}
            examples.append(DecisionExample(whole, np.zeros(0, bool), shared=len(self._start) + len(first), **answer))
        return examples

    def _with_options(self, question: EncodedQuestion, seed: int | None) -> tuple[Ids, Ids]:
        count = len(question.options)
        order: Any = range(count) if seed is None else _permutation(derive_seed(seed, question.key), count)
        tokens, places = list(question.head), np.zeros(count, np.int64)
        for slot, option in enumerate(order):
            letter = [self._letters[slot]] if self.readout == "token" else []
            tokens += [self.marks.option, *letter, *question.options[option], self.marks.option_end]
            places[option] = letter[0] if letter else len(tokens) - 1
        return np.array(tokens, np.int64), places


@lru_cache(maxsize=16)
def _permutation(seed: int, count: int) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()


def cheaper_order(batches: Iterable[Sequence[EncodedRecord]]) -> Order:
    """The order in which these batches have fewer nodes. Records with media share nothing either way."""
    saved_by_states = saved_by_questions = 0
    for batch in batches:
        pairs = [(record.state, question) for record in batch if not record.media for _, question in record.asked]
        saved_by_states += sum(len(s) for s, _ in pairs) - sum({s.tobytes(): len(s) for s, _ in pairs}.values())
        saved_by_questions += sum(q.length for _, q in pairs) - sum({q.key: q.length for _, q in pairs}.values())
    return "question_first" if saved_by_questions > saved_by_states else "state_first"
