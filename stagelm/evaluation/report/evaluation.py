"""What the report of `evaluate` shows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from stagelm.decisions.calibration import confidence_bins
from stagelm.evaluation.comparison import Comparison, Entry, Result
from stagelm.evaluation.coverage import at_coverages
from stagelm.evaluation.curves import Curves
from stagelm.evaluation.report import shortened
from stagelm.evaluation.results import formatted, is_higher_better, is_share
from stagelm.generation.answers import Answer

_COVERAGES = np.arange(1, 1001) / 10  # in percent


def contents(comparisons: Sequence[Comparison], curves: Mapping[str, Curves]) -> dict[str, Any]:
    models = [entry.model for entry in comparisons[0].entries]
    return {
        "models": models,
        "baseline": comparisons[0].baseline,
        "curves": [_curves(curves[model]) if model in curves else None for model in models],
        "files": [_file(comparison, models) for comparison in comparisons],
    }


def _curves(curves: Curves) -> dict[str, Any]:
    return asdict(curves) | {"shares": [tag.split("/")[1] for tag in curves.lines if is_share(tag)]}


def _file(comparison: Comparison, models: list[str]) -> dict[str, Any]:
    by_class = any(metric.name == "macro_f1" for metric in comparison.metrics)
    has_classes = [entry.is_a_decider or by_class for entry in comparison.entries]
    return {
        "name": comparison.file,
        "outcome": comparison.outcome(),
        "results": [_result(result) | {"model": models.index(result.model)} for result in comparison.results],
        "models": [
            (_classes(entry) if has else {}) | _confidence(entry)
            for entry, has in zip(comparison.entries, has_classes, strict=True)
        ],
        "rows": list(_rows(comparison, has_classes)),
    }


def _result(result: Result) -> dict[str, Any]:
    metric = result.metric
    return asdict(result.score) | {
        "metric": metric,
        "shown": formatted(metric, result.score.value),
        "interval": result.interval,
        "verdict": result.verdict,
        "trained": result.in_training_data,
        "is_share": is_share(metric),
        "is_higher_better": is_higher_better(metric),
    }


def _rows(comparison: Comparison, has_classes: list[bool]) -> Iterator[dict[str, Any]]:
    for row, key in enumerate(comparison.keys):
        answers = [
            _answer(comparison, place, row, has_classes[place]) if key in entry.answers else None
            for place, entry in enumerate(comparison.entries)
        ]
        first = next(entry.answers[key] for entry in comparison.entries if key in entry.answers)
        expected = first.expected or ("(out of scope)" if first.is_out_of_scope else "")
        texts = {"prompt": shortened(first.prompt), "expected": shortened(expected)}
        others = [*first.sides.items(), *(("or", text) for text in first.references)]
        labelled = [[label, shortened(text)] for label, text in others if label != "chosen" or not first.expected]
        yield {"place": f"{key[0]} {key[2]}".strip(), "answers": answers, "others": labelled} | texts


def _answer(comparison: Comparison, place: int, row: int, has_classes: bool) -> dict[str, Any]:
    entry, key, scores = comparison.entries[place], comparison.keys[row], comparison.row_scores(place, row)
    answer = entry.answers[key]
    notes = [f"{name} {value:.3g}" for name, value in scores.items() if not is_share(name) or 0 < value < 1]
    notes += [] if answer.confidence is None else [f"confidence {answer.confidence:.3f}"]
    notes += ["flagged as out of scope"] if answer.is_flagged else []
    notes += [entry.errors[key]] if key in entry.errors else [] if answer.has_ended else ["cut off"]
    return {
        "text": shortened(answer.generated),
        "preferred": answer.preferred,
        "right": comparison.is_right(scores),
        "trained": key in entry.trained_on,
        "confidence": answer.confidence,
        "flagged": answer.is_flagged,
        "classes": _pair(answer) if has_classes and answer.expected is not None else None,
        "notes": ", ".join(notes),
    }


def _pair(answer: Answer) -> tuple[str, ...]:
    """The class that was expected, and the one that was given."""
    start = f"{answer.question}: " if answer.question else ""
    return tuple(start + text.strip()[:200] for text in (answer.matched or "", answer.generated))


def _classes(entry: Entry) -> dict[str, Any]:
    pairs = Counter(_pair(answer) for answer in entry.answers.values() if answer.expected is not None)
    expected, given = Counter[str](), Counter[str]()
    for (label, choice), count in pairs.items():
        expected[label] += count
        given[choice] += count
    table: list[list[Any]] = []
    for label, count in expected.items():
        right = pairs[label, label]
        table.append([label, count, right / max(given[label], 1), right / count, 2 * right / (count + given[label])])
    confusions = [[*pair, count] for pair, count in pairs.most_common() if pair[0] != pair[1]]
    return {"classes": sorted(table, key=lambda row: row[-1]), "confusions": confusions}


def _confidence(entry: Entry) -> dict[str, Any]:
    sure = [answer for answer in entry.answers.values() if answer.confidence is not None]
    if not sure:
        return {}
    bins = confidence_bins(np.array([a.confidence for a in sure], float), np.array([a.exact for a in sure], bool))
    points = at_coverages(entry, _COVERAGES.tolist())
    thresholds = [(share, right, math.floor(threshold * 1e6) / 1e6) for share, right, threshold in points]
    return {"bins": np.stack(bins, 1).tolist(), "thresholds": thresholds}
