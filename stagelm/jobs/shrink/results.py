"""The candidates of a search, as a file, a table and a page."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from stagelm import files
from stagelm.evaluation import report
from stagelm.evaluation.outputs import aligned
from stagelm.evaluation.results import formatted

NAME = "candidates.json"
ENOUGH_ROWS = 200  # to choose on

_TOO_FEW = " So few can hide a loss of several points: score both on a test file, or choose on more rows with --valid."


@dataclass(frozen=True)
class Candidate:
    """One model of a search. The first is the run itself.

    Attributes:
        milliseconds: For one text of a classifier, or for one new token; alone, in PyTorch.
        score: By the task's `metric` on the held-out `rows`, with its 95% interval from `low` to `high`.
        drop: How much worse that is than the run's.
        holds: Whether that is within `max_drop`.
        seconds: To make it and to score it.
    """

    name: str
    layers: int
    mlp_width: int | None
    vocabulary: int
    parameters: int
    milliseconds: float
    metric: str
    score: float
    low: float | None
    high: float | None
    rows: int
    drop: float
    holds: bool
    seconds: float


def best_of(candidates: Sequence[Candidate]) -> Candidate | None:
    smaller = [one for one in candidates[1:] if one.holds and one.parameters < candidates[0].parameters]
    return min(smaller, key=lambda one: one.parameters, default=None)


def outcome(candidates: Sequence[Candidate]) -> str:
    run, best = candidates[0], best_of(candidates)
    if not candidates[1:]:
        return "There was no time to train a smaller model."
    if not best:
        return f"No smaller model that was tried holds the run's {run.metric} of {formatted(run.metric, run.score)}."
    return (
        f"With {best.parameters / run.parameters:.0%} of the parameters, {best.name} scores "
        f"{formatted(run.metric, best.score)} by {run.metric}, and {run.name} {formatted(run.metric, run.score)}, on "
        f"{run.rows:,} held-out rows.{_TOO_FEW if run.rows < ENOUGH_ROWS else ''}"
    )


def cells(candidates: Sequence[Candidate]) -> list[list[str]]:
    """With a header, and from the largest."""
    metric, best = candidates[0].metric, best_of(candidates)
    rows = [["model", "layers", "MLP width", "vocabulary", "parameters", "ms", metric, "95% interval", "holds"]]
    for one in sorted(candidates, key=lambda one: -one.parameters):
        sizes = [f"{size:,}" if size else "" for size in (one.layers, one.mlp_width, one.vocabulary, one.parameters)]
        interval = " to ".join(formatted(metric, end) for end in (one.low, one.high) if end is not None)
        holds = "" if one is candidates[0] else "yes, the smallest" if one is best else "yes" if one.holds else "no"
        rows.append([one.name, *sizes, f"{one.milliseconds:.1f}", formatted(metric, one.score), interval, holds])
    return rows


def summary(candidates: Sequence[Candidate]) -> str:
    return f"{aligned(cells(candidates))}\n\n{outcome(candidates)}"


def write(folder: Path, candidates: Sequence[Candidate], title: str) -> None:
    stored = [asdict(one) for one in candidates]
    files.write_json(folder / NAME, stored)
    report.write(
        folder, "shrink", title, {"outcome": outcome(candidates), "cells": cells(candidates), "candidates": stored}
    )


def read(folder: Path) -> list[Candidate]:
    return [Candidate(**one) for one in files.read_json(folder / NAME)] if (folder / NAME).exists() else []
