"""Which side of each preference a model finds likelier, and which has gained more since its reference."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stagelm.batch import Example
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.datamodules.tokens.sides import encode_sides
from stagelm.encoding.masking import Masking
from stagelm.errors import StagelmError, printable
from stagelm.evaluation.comparison import Entry, RowKey
from stagelm.evaluation.metrics import Metric
from stagelm.generation import Generator
from stagelm.generation.answers import Answer
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input, TestRow, shown
from stagelm.models.source import ModelSource

log = logging.getLogger(__name__)


@dataclass
class Ranked(Entry):
    sides: dict[RowKey, list[Example]] = field(default_factory=dict)
    log_probs: dict[RowKey, list[float]] = field(default_factory=dict)


def ranked(name: str, generator: Generator, file: Input, options: Options) -> Ranked:
    entry, masking = Ranked(name, {}), Masking(min(options.max_length, generator.context), keep_prompts=True)
    sides = ([row.parsed, *filter(None, [row.rejected])] for row in file.rows)
    for row, encoded in zip(file.rows, encode_sides(Encoder(generator.chat, masking), sides), strict=True):
        for notice in encoded.notices:
            log.warning(printable(f"{file.name}:{notice.line}: {notice.action}: {notice.cause}"))
        if encoded.sample:
            entry.sides[row.key] = [sequence.as_example(file.source.path) for sequence in encoded.sequences]
    entry.log_probs = _log_probs(generator, entry.sides)
    for row in (row for row in file.rows if row.key in entry.sides):
        labels = int(entry.sides[row.key][0].loss_mask.sum())
        entry.answers[row.key] = _as_answer(row, file, entry.log_probs[row.key], labels)
    return entry


def _as_answer(row: TestRow, file: Input, values: list[float], labels: int) -> Answer:
    """Its loss is that of the chosen answer."""
    assert row.conversation
    answer = Answer(shown(row.conversation), None, "", file=file.name, line=row.key[0])
    answer = answer if row.parsed.is_rejected else replace(answer, loss=-values[0], labels=labels)
    if row.rejected is None:
        return replace(answer, sides={"rejected" if row.parsed.is_rejected else "chosen": row.expected or ""})
    chosen, rejected = ("".join(side.texts("assistant")[-1:]) for side in (row.parsed, row.rejected))
    answer = replace(answer, expected=chosen, sides={"chosen": chosen, "rejected": rejected})
    return replace(answer, preferred="chosen" if values[0] > values[1] else "rejected")


def _margin(row: TestRow, values: list[float]) -> float:
    return -values[0] if row.parsed.is_rejected else values[0] - sum(values[1:])


def _log_probs(generator: Generator, sides: dict[RowKey, list[Example]]) -> dict[RowKey, list[float]]:
    found = dict(generator.score(side for pair in sides.values() for side in pair))
    return {key: [found[side] for side in pair] for key, pair in sides.items()}


def add_rewards(
    source: ModelSource,
    entries: Sequence[Entry],
    inputs: Sequence[Input],
    metrics: Sequence[Sequence[Metric]],
    options: Options,
) -> None:
    """Only a run that was trained against a reference has any."""
    reference = None
    for entry, file, wanted in zip(entries, inputs, metrics, strict=True):
        if isinstance(entry, Ranked) and "reference" in source.record and "reward_accuracy" in (m.name for m in wanted):
            reference = reference or _load_reference(source, options)
            before = _log_probs(reference, entry.sides) if reference else {}
            for row in (row for row in file.rows if row.key in before):
                reward = _margin(row, entry.log_probs[row.key]) - _margin(row, before[row.key])
                entry.answers[row.key] = replace(entry.answers[row.key], reward=reward)


def _load_reference(source: ModelSource, options: Options) -> Generator | None:
    record = source.record["reference"]
    name = source.base.name if record["is_base"] else record["name"]
    try:
        reference = ModelSource(name, trust_remote_code=options.trust_remote_code)
        if reference.fingerprint() != record["fingerprint"]:
            raise StagelmError(f"{name} has other weights now.")
        return options.generator(reference)
    except StagelmError as error:
        log.warning(f"reward_accuracy is left out for {source.folder}, since it needs that run's reference: {error}")
        return None
