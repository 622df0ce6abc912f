"""What `evaluate` prints and writes."""

import base64
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from stagelm import __version__, files
from stagelm.decisions.calibration import confidence_bins
from stagelm.errors import printable
from stagelm.evaluation.comparison import Comparison, Entry
from stagelm.evaluation.coverage import at_coverages
from stagelm.evaluation.curves import Curves
from stagelm.generation.answers import Answer

NAMES = ("scores.json", "rows.jsonl", "report.html")

_SHOWN_CHARACTERS = 4000  # of a text, in the report
_CONFUSIONS = 15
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
            interval = "" if score.low is None else f"{score.low:.4f} to {score.high:.4f}"
            cells = [comparison.file, result.metric, result.model, f"{score.value:.4f}", interval, f"{score.rows:,}"]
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
    lines = [list(map(printable, line if len(comparisons) > 1 else line[1:])) for line in cells]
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
    files.write_text(folder / "report.html", _report(comparisons, curves))


def _report(comparisons: Sequence[Comparison], curves: Mapping[str, Curves]) -> str:
    """All that comes from users is one JSON value, which the page's script puts into text nodes alone."""
    data = {
        "models": [entry.model for entry in comparisons[0].entries],
        "baseline": comparisons[0].baseline,
        "curves": curves,
        "files": list(map(_of_a_file, comparisons)),
    }
    page, style, script = (
        resources.files(__package__).joinpath(f"report.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = jinja2.Environment(autoescape=True).from_string(page)
    return template.render(data=data, style=style, script=script, checksum=checksum, version=__version__)


def _of_a_file(comparison: Comparison) -> dict[str, Any]:
    results = [
        {"model": r.model, "metric": r.metric, "verdict": r.verdict, "trained": r.in_training_data} | asdict(r.score)
        for r in comparison.results
    ]
    by_class = any(metric.name == "macro_f1" for metric in comparison.metrics)
    classes = {entry.model: _classes(entry) for entry in comparison.entries if entry.is_a_decider or by_class}
    return {"name": comparison.file, "results": results, "classes": classes, "rows": list(_rows(comparison))}


def _rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for row, key in enumerate(comparison.keys):
        answers: list[dict[str, Any] | None] = []
        for place, entry in enumerate(comparison.entries):
            answer, scores = entry.answers.get(key), comparison.row_scores(place, row)
            notes = [f"{name} {value:.3g}" for name, value in scores.items()]
            if answer:
                notes += [] if answer.confidence is None else [f"confidence {answer.confidence:.3f}"]
                notes += [entry.errors[key]] if key in entry.errors else [] if answer.has_ended else ["cut off"]
            shown = {
                "right": comparison.is_right(scores),
                "trained": key in entry.trained_on,
                "notes": ", ".join(notes),
            }
            answers.append(
                {"text": _shortened(answer.generated), "preferred": answer.preferred} | shown if answer else None
            )
        first = next(entry.answers[key] for entry in comparison.entries if key in entry.answers)
        texts = {"prompt": _shortened(first.prompt), "expected": _shortened(first.expected or "")}
        others = [*first.sides.items(), *(("or", text) for text in first.references)]
        labelled = [[label, _shortened(text)] for label, text in others if label != "chosen" or not first.expected]
        yield {"place": f"{key[0]} {key[2]}".strip(), "answers": answers, "others": labelled} | texts


def _shortened(text: str) -> str:
    half, hidden = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return f"{text[:half]} (... {hidden:,} more characters in rows.jsonl ...) {text[-half:]}" if hidden > 100 else text


def _label(answer: Answer, text: str) -> str:
    return f"{answer.question}: {text.strip()[:200]}" if answer.question else text.strip()[:200]


def _classes(entry: Entry) -> dict[str, Any]:
    answers = [answer for answer in entry.answers.values() if answer.expected is not None]
    pairs = Counter((_label(answer, answer.matched or ""), _label(answer, answer.generated)) for answer in answers)
    expected, given = Counter[str](), Counter[str]()
    for (label, choice), count in pairs.items():
        expected[label] += count
        given[choice] += count
    table: list[list[Any]] = []
    for label, count in expected.items():
        right = pairs[label, label]
        table.append([label, count, right / max(given[label], 1), right / count, 2 * right / (count + given[label])])
    confusions = [[*pair, count] for pair, count in pairs.most_common() if pair[0] != pair[1]]
    sure = [answer for answer in answers if answer.confidence is not None]
    bins = confidence_bins(
        np.array([answer.confidence for answer in sure], float), np.array([answer.exact for answer in sure], bool)
    )
    return {
        "scores": sorted(table, key=lambda row: row[-1]),
        "confusions": confusions[:_CONFUSIONS],
        "reliability": np.stack(bins, 1).tolist() if sure else None,
        "coverage": [point[:2] for point in at_coverages(entry, range(1, 101))],
    }
