"""Which rows are held out for validation, where a stage has no file for that."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stagelm import ranks
from stagelm.batch import Ids
from stagelm.datamodules.sampler import Pool, Split
from stagelm.errors import StagelmError, counted
from stagelm.plan import derive_seed, global_seed

log = logging.getLogger(__name__)

Digests = NDArray[np.uint64]

_MOST_HELD_OUT = 1000


@dataclass
class StageSplits:
    train: Split
    valid: list[Split]


def hold_out(stages: list[StageSplits], share: float, classes: Callable[[Split], Ids | None], finished: int) -> None:
    """What one stage holds out, no stage trains on. The first `finished` stages were trained before the others came."""
    chosen = [
        _joined(()) if splits.valid else choose(splits.train.pool, share, global_seed(), classes(splits.train))
        for splits in stages
    ]
    late = np.setdiff1d(_joined(chosen[finished:]), _joined(chosen[:finished]))
    seen = np.intersect1d(late, _joined(splits.train.pool.column("digest") for splits in stages[:finished]))
    if len(seen) and ranks.is_first():
        log.warning(
            f"The finished stages trained on {counted(len(seen), 'row')} that the added ones hold out, so validation "
            "will look better than it is. For a fair validation, give the added stages a valid file"
        )
    for number, splits in enumerate(stages, 1):
        held = replace(splits.train, weights=None).select(_joined(chosen))
        splits.train = splits.train.select(_joined(chosen), invert=True)
        if not len(splits.train):
            raise StagelmError(f"Stage {number} has no row left once rows are held out. Set valid, or holdout: 0.")
        if len(held) and not splits.valid:
            splits.valid = [held]
        if ranks.is_first() and len(held):
            log.info(f"Stage {number}: {counted(len(held), 'example')} held out for validation")
        if ranks.is_first() and splits.train.weights:
            sizes = zip(splits.train.quotas(), map(len, splits.train.groups), strict=True)
            passes = ", ".join(f"{quota / max(size, 1):.3g}" for quota, size in sizes)
            log.info(f"Stage {number}: by the weights, an epoch makes {passes} passes over the entries of train")


def _joined(parts: Iterable[Digests]) -> Digests:
    return np.concatenate([np.zeros(0, np.uint64), *parts])


def choose(pool: Pool, share: float, seed: int, classes: Ids | None) -> Digests:
    """Rows are chosen by content, so that no copy of one, in any stage, need stay in training.

    Of `classes`, each gives its share, and keeps at least one row.
    """
    digests = np.sort(pool.column("digest"))
    digests = digests[np.append(True, digests[1:] != digests[:-1])]  # a faster unique
    count = min(math.ceil(share * len(digests)), _MOST_HELD_OUT, len(digests) - 1)
    # An odd multiplier permutes the digests, so stages that share rows tend to hold out the same ones.
    lots = digests * np.uint64(derive_seed(seed, "holdout") | 1)
    if classes is None:
        return digests[np.argpartition(lots, count)[:count]]
    _, firsts = np.unique(pool.column("digest"), return_index=True)
    order = np.lexsort((lots, classes[firsts]))
    _, starts, sizes = np.unique(classes[firsts][order], return_index=True, return_counts=True)
    places, totals = np.arange(len(order)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    turns = np.lexsort((lots[order], (places + 0.5) / totals))
    return digests[order][turns[(places < totals - 1)[turns]][:count]]
