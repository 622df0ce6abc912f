"""What modules, datamodules and callbacks may ask of one another."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from transformers import TokenizersBackend

from stagelm.batch import Example
from stagelm.decisions.layout import BaseLayout, EncodedRecord
from stagelm.encoding.training import Corpus
from stagelm.evaluation.collected import Collected
from stagelm.generation.answers import Answer, Answerer
from stagelm.models import Backbone
from stagelm.plan import Plan
from stagelm.rollouts.rollout import Rollout
from stagelm.training.defaults import Profile
from stagelm.training.history import History

VALID_LOSS = "valid/loss"


class BatchType(Protocol):
    made_by: ClassVar[str]  # the datamodule that gives such batches


@runtime_checkable
class HasTokenizer(Protocol):
    """All that a datamodule needs of a plain LightningModule."""

    tokenizer: Any


@runtime_checkable
class PreparesTokenizer(Protocol):
    def prepare_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend | None: ...


@runtime_checkable
class Module(Protocol):
    """A `BaseModule`."""

    batch_type: ClassVar[type[BatchType]]
    writes_text: ClassVar[bool]
    answer_metrics: ClassVar[tuple[str, ...]]
    backbone: Backbone
    collected: Collected
    history: History
    lr: float | None

    def as_batch(self, batch: Any) -> Any: ...

    def answer(self, examples: Sequence[Any]) -> list[Answer]: ...

    def graded(self, batch: Any) -> list[Answer]: ...

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None: ...


@runtime_checkable
class RewritesAnswers(Protocol):
    @property
    def answerer(self) -> Answerer | None:
        """The model whose own answers are to replace those of the data, if any."""


@runtime_checkable
class DecisionModule(Protocol):
    @property
    def layout(self) -> BaseLayout: ...


@runtime_checkable
class DecisionRecords(Protocol):
    def records_to_survey(self) -> tuple[list[EncodedRecord], list[EncodedRecord]]: ...

    def collate(self, examples: list[EncodedRecord], step_labels: int, seed: int | None) -> Any: ...


@runtime_checkable
class PreferenceModule(Protocol):
    is_unpaired: bool  # its loss judges each answer alone, and needs a mismatched one beside it

    @property
    def context(self) -> int | None: ...


@runtime_checkable
class RolloutModule(Protocol):
    rollout: Rollout | None  # the latest

    def needs_labels(self) -> bool:
        """A prompt without a label is then a bad row."""


@runtime_checkable
class StagedData(Protocol):
    """One of our datamodules."""

    arguments: dict[str, Any]
    stage_files: list[Any]
    plan: Plan | None
    profile: Profile | None
    finished_stages: int
    holdout: float | None
    cache_dir: Path

    @property
    def context_length(self) -> int: ...

    def longest_example(self) -> int: ...

    def token_count(self) -> int: ...

    def training_examples(self, stages: int | None = None) -> Iterator[Any]: ...

    def all_examples(self) -> Iterator[Example]: ...

    def sample_examples(self, count: int) -> list[Example]: ...

    def held_out_batches(self, rows: int, batch_size: int) -> tuple[list[Any], bool]: ...

    def checksums(self) -> dict[str, str | None]: ...

    def describe(self) -> dict[str, Any]: ...

    def write_skipped(self, path: Path) -> None: ...
