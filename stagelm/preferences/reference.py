"""The log-prob that the reference model gives to each answer. It is computed once, and looked up by the tokens."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm import files, progress, ranks
from stagelm.batch import Batch, Example, common_prefix
from stagelm.reading.rows import batched

FORMAT = 1  # part of the cache's key; raise it whenever the same input would give other values

Scorer = Callable[[Batch], Tensor]  # gives the log-probs of a batch's labels

_NODES_AT_ONCE = 1024
_SORTED_TOGETHER = 4096  # examples


def by_example(log_probs: Tensor, batch: Batch) -> Tensor:
    """[examples]: sums of [labels]. In the same order on any device, as `index_add` would not."""
    counts = batch.on_host.label_counts.tolist()
    return torch.stack([part.sum() for part in log_probs.split(counts)]) if counts else log_probs[:0]


def _key(example: Example) -> int:
    content = example.tokens.tobytes() + example.loss_mask.tobytes() + repr([m.name for m in example.media]).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


class ReferenceLogProbs:
    def __init__(self) -> None:
        self._values: dict[int, float] = {}
        self.is_skipped = False  # for an estimate, which needs the pace and not the values

    def of(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([0.0 if self.is_skipped else self._values[_key(example)] for example in examples])

    def fill(
        self, examples: Callable[[], Iterable[Example]], scorer: Callable[[], Scorer], folder: Path, model: Any
    ) -> None:
        """From the cache in `folder`, or else by `scorer()`. `model` is whatever decides the values. On all ranks."""
        missing = dict.fromkeys(
            key for key in map(_key, () if self.is_skipped else examples()) if key not in self._values
        )
        if not missing:
            return
        place = folder / "reference" / files.digest([FORMAT, model, sorted(missing)])
        if ranks.on_first(lambda: not files.is_cached(place)):
            found = _computed(_only(examples(), set(missing)), scorer())
            values = np.array([found[key] for key in sorted(missing)], np.float32)
            ranks.on_first(lambda: files.cached(place, lambda folder: np.save(folder / "values.npy", values)))
        self._values |= zip(
            sorted(missing), ranks.on_first(lambda: np.load(place / "values.npy").tolist()), strict=True
        )

    def state(self) -> dict[str, Tensor]:
        """Rounding depends on how they were batched, so a checkpoint has the very values that its run began with."""
        return {
            "keys": torch.tensor(list(self._values), dtype=torch.long),
            "values": torch.tensor(list(self._values.values())),
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        self._values |= zip(state["keys"].tolist(), state["values"].tolist(), strict=True)


def _only(examples: Iterable[Example], keys: set[int]) -> Iterator[Example]:
    for example in examples:
        key = _key(example)
        if key in keys:
            keys.remove(key)
            yield example


def _computed(examples: Iterator[Example], scorer: Scorer) -> dict[int, float]:
    """The ranks take batches in turns. One that has none left gets an empty one, as FSDP needs."""
    found: dict[int, float] = {}
    for turn in progress.shown(batched(in_batches(examples), ranks.count()), "The reference model", "batches"):
        own = turn[ranks.own()] if ranks.own() < len(turn) else []
        batch = Batch.from_examples(own)
        found |= zip(map(_key, own), by_example(scorer(batch), batch).tolist(), strict=True)
    return {key: value for share in ranks.gather(found) for key, value in share.items()}


def in_batches(examples: Iterator[Example]) -> Iterator[list[Example]]:
    """Sorted, so that those which begin alike share their nodes."""
    for many in batched(examples, _SORTED_TOGETHER):
        batch: list[Example] = []
        nodes = 0
        for example in sorted(many, key=lambda own: own.tokens.tobytes()):
            new = len(example.tokens) - (common_prefix(batch[-1].tokens, example.tokens) if batch else 0)
            if batch and nodes + new > _NODES_AT_ONCE:
                yield batch
                batch, nodes, new = [], 0, len(example.tokens)
            batch.append(example)
            nodes += new
        yield batch
