"""Which rows are held out for validation, where a stage has no file for that."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagelm import ranks
from stagelm.batch import Ids
from stagelm.datamodules.sampler import Pool, Split
from stagelm.errors import StagelmError, counted
from stagelm.plan import derive_seed, global_seed

log = logging.getLogger(__name__)

Digests = NDArray[np.uint64]


class Fold(NamedTuple):
    place: int  # from 0
    folds: int
    seen: Digests  # the keys of rows that the base was trained on, which can judge nothing


SHARE = 0.05
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 10, 1000
_MOST_TWINS = 10  # or more in a large file


@dataclass
class StageSplits:
    train: Split
    valid: list[Split]


def usual_share(pool: Pool) -> float:
    """A handful of rows says nothing of the model, and small data needs each of its rows to be learned."""
    return SHARE if math.ceil(SHARE * len(np.unique(pool.column("digest")))) >= _FEWEST_HELD_OUT else 0.0


def hold_out(
    stages: list[StageSplits],
    shares: list[float],
    classes: Callable[[Split], Ids | None],
    finished: int,
    twins: bool,
    fold: Fold | None = None,
) -> None:
    """What one stage holds out, no stage trains on. The first `finished` stages were trained before the others came.

    A fold is held out of the last stage, in place of the shares.
    """
    groups = _groups([splits.train.pool for splits in stages], twins)
    chosen = [
        _joined(()) if splits.valid else choose(splits.train.pool, group, share, global_seed(), classes(splits.train))
        for splits, group, share in zip(stages, groups, shares, strict=True)
    ]
    if fold:
        chosen = [_fold(stages[-1].train.pool, groups[-1], fold, classes(stages[-1].train))]
    elif finished and len(added := _joined(chosen[finished:])):  # what those have learned cannot judge the others
        unseen = np.setdiff1d(added, np.setdiff1d(_joined(groups[:finished]), _joined(chosen[:finished])))
        chosen = [*chosen[:finished], unseen if twins else added]
    for number, (splits, group) in enumerate(zip(stages, groups, strict=True), 1):
        is_held = np.isin(group, _joined(chosen))
        held, splits.train = replace(splits.train, weights=None).select(is_held), splits.train.select(~is_held)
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


def _groups(pools: list[Pool], twins: bool) -> list[Digests]:
    """For each example, a number that it shares with its twins. A prompt that a great many rows have makes none."""
    keys, digests = (_joined(pool.column(name) for pool in pools) for name in ("key", "digest"))
    distinct, counts = np.unique(keys[np.unique(digests, return_index=True)[1]], return_counts=True)
    common = distinct[counts > max(_MOST_TWINS, counts.sum() * SHARE / 2)] if twins else distinct
    return [np.where(np.isin(p.column("key"), common), p.column("digest"), p.column("key")) for p in pools]


def _draw(pool: Pool, groups: Digests, seed: int) -> tuple[Ids, Digests]:
    """The first example of each group, and its lot. An odd multiplier permutes the digests, so stages that share rows
    tend to hold out the same ones."""
    by_digest = np.argsort(pool.column("digest"), kind="stable")
    firsts = by_digest[np.sort(np.unique(groups[by_digest], return_index=True)[1])]
    return firsts, pool.column("digest")[firsts] * np.uint64(derive_seed(seed, "holdout") | 1)


def choose(pool: Pool, groups: Digests, share: float, seed: int, classes: Ids | None) -> Digests:
    """Groups are chosen by content, so that no twin of a row, in any stage, need stay in training.

    Of `classes`, each gives its share, and keeps at least one row.
    """
    firsts, lots = _draw(pool, groups, seed)
    count = min(math.ceil(share * len(firsts)), _MOST_HELD_OUT, len(firsts) - 1)
    if classes is None:
        return groups[firsts[np.argpartition(lots, count)[:count]]]
    order = np.lexsort((lots, classes[firsts]))
    _, starts, sizes = np.unique(classes[firsts][order], return_index=True, return_counts=True)
    places, totals = np.arange(len(order)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    turns = np.lexsort((lots[order], (places + 0.5) / totals))
    return groups[firsts][order][turns[(places < totals - 1)[turns]][:count]]


def _fold(pool: Pool, groups: Digests, fold: Fold, classes: Ids | None) -> Digests:
    """The groups of each class are dealt to the folds in turn."""
    firsts, lots = _draw(pool, groups, global_seed())
    dealt = firsts[np.lexsort((lots,) if classes is None else (lots, classes[firsts]))]
    dealt = dealt[~np.isin(pool.column("key")[dealt], fold.seen)]
    return groups[dealt[fold.place :: fold.folds][:_MOST_HELD_OUT]]
