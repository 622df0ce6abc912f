"""The log-prob that the reference model gives to each answer. It is computed once, and looked up by the tokens."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm import files, ranks
from stagelm.batch import Example

FORMAT = 1  # part of the cache's key; raise it whenever the same input would give other values

Score = Callable[[Iterator[Example]], Iterator[tuple[Example, float]]]  # gives this rank's share


def _key(example: Example) -> int:
    content = example.tokens.tobytes() + example.loss_mask.tobytes() + repr([m.name for m in example.media]).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


class ReferenceLogProbs:
    def __init__(self) -> None:
        self._values: dict[int, float] = {}
        self.is_skipped = False  # for an estimate, which needs the pace and not the values

    def of(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([0.0 if self.is_skipped else self._values[_key(example)] for example in examples])

    def fill(self, examples: Callable[[], Iterable[Example]], score: Score, folder: Path, model: Any) -> None:
        """From the cache in `folder`, or else by `score`. `model` is whatever decides the values. On all ranks."""
        if self.is_skipped:
            return
        missing = sorted(set(map(_key, examples())) - self._values.keys())
        if not missing:
            return
        place = folder / "reference" / files.digest([FORMAT, model, missing])
        if ranks.on_first(lambda: not files.is_cached(place)):
            scored = {_key(example): value for example, value in score(_only(examples(), set(missing)))}
            found = {key: value for share in ranks.gather(scored) for key, value in share.items()}
            values = np.array([found[key] for key in missing], np.float32)
            ranks.on_first(lambda: files.cached(place, lambda folder: np.save(folder / "values.npy", values)))
        stored = ranks.on_first(lambda: np.load(place / "values.npy").tolist())
        self._values |= zip(missing, stored, strict=True)

    def state(self) -> dict[str, Tensor]:
        """Rounding depends on how they were batched, so a checkpoint has the very values that its run began with."""
        return {
            "keys": torch.tensor(list(self._values), dtype=torch.long),
            "values": torch.tensor(list(self._values.values())),
        }

    def restore(self, state: dict[str, Tensor] | None) -> None:
        """A checkpoint of a loss without a reference has none."""
        if state:
            self._values |= zip(state["keys"].tolist(), state["values"].tolist(), strict=True)


def _only(examples: Iterable[Example], keys: set[int]) -> Iterator[Example]:
    for example in examples:
        key = _key(example)
        if key in keys:
            keys.remove(key)
            yield example
