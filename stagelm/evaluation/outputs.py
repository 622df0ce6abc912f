"""What `evaluate` prints and writes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.errors import printable
from stagelm.evaluation import report
from stagelm.evaluation.comparison import Comparison
from stagelm.evaluation.coverage import at_coverages
from stagelm.evaluation.curves import Curves
from stagelm.evaluation.report.evaluation import contents
from stagelm.evaluation.results import as_decimal

NAMES = ("scores.json", "rows.jsonl", report.NAME)

_COVERAGES = (100, 95, 90, 80, 50)  # in percent


def table(comparisons: Sequence[Comparison]) -> str:
    first = comparisons[0]
    lines = [
        [
            "file",
            "metric",
            "model",
            "score",
            "95% interval",
            "rows",
            "trained on",
            f"against {first.entries[first.baseline].model}",
        ]
    ]
    for comparison in comparisons:
        for result in comparison.results:
            score = result.score
            interval = (
                ""
                if score.low is None or score.high is None
                else f"{as_decimal(score.low)} to {as_decimal(score.high)}"
            )
            cells = [comparison.file, result.metric, result.model, as_decimal(score.value), interval, f"{score.rows:,}"]
            seen = "unknown" if result.in_training_data is None else f"{result.in_training_data:,}"
            lines.append([*cells, seen, result.verdict])
    if len(first.entries) == 1:
        lines = [line[:-1] for line in lines]
    return _aligned(lines, comparisons)


def coverage_table(comparisons: Sequence[Comparison]) -> str:
    """Empty without a decision model. A threshold is rounded down, so that it answers no fewer."""
    lines = [
        [compared.file, entry.model, f"{coverage:.1%}", f"{accuracy:.4f}", f"{math.floor(threshold * 1e4) / 1e4:.4f}"]
        for compared in comparisons
        for entry in compared.entries
        for coverage, accuracy, threshold in at_coverages(entry, _COVERAGES)
    ]
    header = ["file", "model", "coverage", "accuracy", "min_confidence"]
    return _aligned([header, *lines], comparisons) if lines else ""


def _aligned(cells: list[list[str]], comparisons: Sequence[Comparison]) -> str:
    """The first column names the file, and is shown only if there are several."""
    return aligned([line if len(comparisons) > 1 else line[1:] for line in cells])


def aligned(cells: list[list[str]]) -> str:
    lines = [list(map(printable, line)) for line in cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def scores(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [
        {"model": result.model, "file": comparison.file, "metric": result.metric}
        | asdict(result.score)
        | {"in_training_data": result.in_training_data}
        for comparison in comparisons
        for result in comparison.results
    ]


def write(folder: Path, comparisons: Sequence[Comparison], curves: Mapping[str, Curves]) -> None:
    """`curves` are those of each model that was trained here."""
    files.write_json(folder / "scores.json", scores(comparisons))
    with files.atomic(folder / "rows.jsonl") as partial, partial.open("w", encoding="utf-8") as lines:
        for comparison in comparisons:
            lines.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in comparison.rows())
    title = f"Evaluation of {', '.join(entry.model for entry in comparisons[0].entries)}"
    report.write(folder, "evaluation", title, contents(comparisons, curves))
