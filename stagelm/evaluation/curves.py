"""A run's curves, from TensorBoard's files or else from its history."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Points = list[tuple[float, float]]
Curves = tuple[str, dict[str, Points]]  # what their x counts, and the points by tag

_MOST_POINTS = 400
_SAID_BY_THE_LOSS = ("valid/perplexity", "valid/nll")


def read(tensorboard: Path, history: Callable[[], list[dict[str, Any]]]) -> Curves:
    curves = _from_tensorboard(tensorboard) if tensorboard.is_dir() else {}
    if curves:
        return "step", {tag: _thinned(points) for tag, points in curves.items()}
    for use in ("train", "valid"):
        curves[f"{use}/loss"] = [(e["epoch"], e[f"{use}_loss"]) for e in history() if e[f"{use}_loss"] is not None]
    return "epoch", {tag: _thinned(points) for tag, points in curves.items() if points}


def _from_tensorboard(folder: Path) -> dict[str, Points]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.count("/") == 1 and tag not in _SAID_BY_THE_LOSS]
    wanted = [tag for tag in tags if tag.startswith("valid/") or tag in ("train/loss", "train/reward")]
    return {
        tag: list({event.step: (event.step, event.value) for event in events.Scalars(tag)}.values()) for tag in wanted
    }


def _thinned(points: Points) -> Points:
    """Each point is the mean of a stretch."""
    table = np.array(sorted(points), float)
    table = table[np.isfinite(table).all(1)]
    return [tuple(part.mean(0)) for part in np.array_split(table, min(len(table), _MOST_POINTS) or 1) if len(part)]
