"""A run's curves, from TensorBoard's files or else from its history."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_SAID_BY_THE_LOSS = ("valid/perplexity", "valid/nll")
_STAGE = "train/stage"


@dataclass(frozen=True)
class Curves:
    unit: str  # what their x counts
    lines: dict[str, Points]  # by tag
    stages: Points  # where each but the first begins, and its number
    saved: float | None = None  # where the weights of the result are from


def read(tensorboard: Path, history: Callable[[], list[dict[str, Any]]], saved_step: int | None = None) -> Curves:
    lines = _from_tensorboard(tensorboard) if tensorboard.is_dir() else {}
    unit, saved = ("step", saved_step) if lines else ("epoch", None)
    if not lines:
        for tag, name in (("train/loss", "train_loss"), ("valid/loss", "valid_loss"), (_STAGE, "stage")):
            lines[tag] = [(i, epoch[name]) for i, epoch in enumerate(history(), 1) if epoch[name] is not None]
    stages = [(x, number) for (x, before), (_, number) in pairwise(sorted(lines.pop(_STAGE, []))) if number != before]
    return Curves(
        unit, {tag: thinned for tag in lines if lines[tag] and (thinned := _thinned(lines[tag]))}, stages, saved
    )


def _from_tensorboard(folder: Path) -> dict[str, Points]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.count("/") == 1 and tag not in _SAID_BY_THE_LOSS]
    wanted = [tag for tag in tags if tag.startswith("valid/") or tag in ("train/loss", "train/reward", _STAGE)]
    return {
        tag: list({event.step: (event.step, event.value) for event in events.Scalars(tag)}.values()) for tag in wanted
    }


def _thinned(points: Points) -> Points:
    """Each point is the mean of a stretch."""
    table = np.array(sorted(points), float)
    table = table[np.isfinite(table).all(1)]
    return [tuple(part.mean(0)) for part in np.array_split(table, min(len(table), _MOST_POINTS) or 1) if len(part)]
