"""Which side of each preference a model finds likelier, and which has gained more since its reference."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from stagelm import progress
from stagelm.batch import Batch, Example
from stagelm.cli.arguments import placing
from stagelm.cli.evaluate.reading import Input, TestRow, shown
from stagelm.datamodules.tokens.encoding import Encoder
from stagelm.datamodules.tokens.masking import Masking
from stagelm.datamodules.tokens.sides import encode_sides
from stagelm.errors import StagelmError, printable
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.evaluation.metrics import Metric
from stagelm.generation import Generator
from stagelm.generation.answers import Answer
from stagelm.generation.generator import source_of
from stagelm.models.log_probs import log_probs
from stagelm.models.source import ModelSource
from stagelm.preferences.reference import by_example, in_batches

log = logging.getLogger(__name__)


@dataclass
class Ranked(Entry):
    is_of_preferences: bool = True
    sides: dict[RowKey, list[Example]] = field(default_factory=dict)
    log_probs: dict[RowKey, list[float]] = field(default_factory=dict)


def ranked(name: str, generator: Generator, own: Input, arguments: Namespace) -> Ranked:
    entry, masking = Ranked(name, {}), Masking(min(arguments.max_length, generator.context), keep_prompts=True)
    sides = ([row.parsed, *filter(None, [row.rejected])] for row in own.rows)
    for row, encoded in zip(own.rows, encode_sides(Encoder(generator.chat, masking), sides), strict=True):
        for remark in encoded.remarks:
            log.warning(printable(f"{own.name}:{remark.line}: {remark.action}: {remark.cause}"))
        if encoded.sample:
            entry.sides[row.key] = [sequence.as_example(own.path) for sequence in encoded.sequences]
    entry.log_probs = _log_probs(generator, entry.sides)
    for row in (row for row in own.rows if row.key in entry.sides):
        labels = int(entry.sides[row.key][0].loss_mask.sum())
        entry.answers[row.key] = _as_answer(row, own, entry.log_probs[row.key], labels)
    return entry


def _as_answer(row: TestRow, own: Input, values: list[float], labels: int) -> Answer:
    """Its loss is that of the chosen answer."""
    assert row.conversation
    answer = Answer(shown(row.conversation), None, row.expected or "", file=own.name, line=row.key[0])
    answer = answer if row.parsed.is_rejected else replace(answer, loss=-values[0], labels=labels)
    if row.rejected is None:
        return answer
    chosen, rejected = ("".join(side.texts("assistant")[-1:]) for side in (row.parsed, row.rejected))
    is_right = values[0] > values[1]
    return replace(answer, expected=chosen, generated=chosen if is_right else rejected, is_whole=is_right)


def _margin(row: TestRow, values: list[float]) -> float:
    return -values[0] if row.parsed.is_rejected else values[0] - sum(values[1:])


@torch.no_grad()
def _log_probs(generator: Generator, sides: dict[RowKey, list[Example]]) -> dict[RowKey, list[float]]:
    found: dict[Example, float] = {}
    generator.adapter.probe(generator.model)
    for examples in progress.shown(in_batches(side for own in sides.values() for side in own), "Ranking", "batches"):
        batch = Batch.from_examples(examples).to(generator.model.device)
        values = by_example(log_probs(generator.adapter, generator.model, batch), batch)
        found |= zip(examples, values.tolist(), strict=True)
    return {key: [found[side] for side in own] for key, own in sides.items()}


def add_rewards(
    source: ModelSource,
    entries: Sequence[Entry],
    inputs: Sequence[Input],
    metrics: Sequence[Sequence[Metric]],
    arguments: Namespace,
) -> None:
    """Only a run that was trained against a reference has any."""
    reference = None
    for entry, own, wanted in zip(entries, inputs, metrics, strict=True):
        if isinstance(entry, Ranked) and "reference" in source.record and "reward_accuracy" in (m.name for m in wanted):
            reference = reference or _load_reference(source, arguments)
            before = _log_probs(reference, entry.sides) if reference else {}
            for row in (row for row in own.rows if row.key in before):
                reward = _margin(row, entry.log_probs[row.key]) - _margin(row, before[row.key])
                entry.answers[row.key] = replace(entry.answers[row.key], reward=reward)


def _load_reference(source: ModelSource, arguments: Namespace) -> Generator | None:
    record = source.record["reference"]
    name = source.base.name if record["is_base"] else record["name"]
    try:
        if source_of(name, None, arguments.trust_remote_code, None).fingerprint() != record["fingerprint"]:
            raise StagelmError(f"{name} has other weights now.")
        return Generator(
            name, arguments.device, False, arguments.trust_remote_code, dtype=arguments.dtype, **placing(arguments)
        )
    except StagelmError as error:
        log.warning(f"reward_accuracy is left out for {source.folder}, since it needs that run's reference: {error}")
        return None
