"""A run's curves, from TensorBoard's files or else from its history."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from stagelm import files
from stagelm.errors import StagelmError

Points = list[tuple[float, float]]

_MOST_POINTS = 400
_SAID_BY_THE_LOSS = ("valid/perplexity", "valid/nll")


def read(run: Path) -> tuple[str, dict[str, Points]]:
    """What their x counts, and the points by tag."""
    curves = _from_tensorboard(run / "tensorboard") if (run / "tensorboard").is_dir() else {}
    if curves:
        return "step", {tag: _thinned(points) for tag, points in curves.items()}
    with suppress(StagelmError, OSError, LookupError, TypeError):
        history = files.read_json(run / "history.json")
        for use in ("train", "valid"):
            curves[f"{use}/loss"] = [
                (own["epoch"], own[f"{use}_loss"]) for own in history if own[f"{use}_loss"] is not None
            ]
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
