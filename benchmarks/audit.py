"""What `audit` finds, beside cleanlab; what is caught as out of scope; and whether `max_error` holds."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest

import stagelm
from benchmarks.harness import Measured, Setup, call, fit, measure, metrics_of, report, table
from benchmarks.tasks import MINILM
from stagelm import files
from stagelm.auditing.embedding import Embedder
from stagelm.decisions import Predictor
from stagelm.decisions.abstention import HeldOut

Rows = list[dict[str, Any]]

PLANTED = 0.05
SPLITS = 20


def read(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def _written(setup: Setup, name: str, rows: Rows) -> Path:
    (setup.scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return setup.scratch / f"{name}.jsonl"


def _share(hits: int, rows: int) -> str:
    low, high = binomtest(hits, rows).proportion_ci(method="wilson")
    return f"{hits / rows:.1%} ({low:.1%} to {high:.1%})"


def _audited(setup: Setup, path: Path) -> tuple[Measured, Path]:
    folder = setup.scratch / f"audit-{path.stem}"
    files.remove(folder)
    return measure(setup, "-m", "stagelm", "audit", path, f"--output={folder}"), folder / "findings.jsonl"


def _found(lines: list[int], planted: list[int]) -> str:
    """Among as many top findings."""
    return _share(len({line - 1 for line in lines[: len(planted)]} & {*planted}), len(planted))


def classifier(setup: Setup, name: str, train: Path, test: Path | None = None) -> tuple[Path, dict[str, Any]]:
    """It is kept in the scratch folder, with its figures."""
    run, kept = setup.scratch / f"classifier-{name}", setup.scratch / f"classifier-{name}.json"
    if not kept.exists():
        measured = fit(
            setup, "classifier", f"--data.train={train}", *([f"--data.test={test}"] if test else []), run_dir=run
        )
        kept.write_text(json.dumps(metrics_of(measured) | {"seconds": measured.seconds}))
    return run, json.loads(kept.read_text())


def _with_wrong_labels(setup: Setup) -> tuple[Path, list[int]]:
    """Each is that of one of the three classes whose mean vectors are nearest to its own class's."""
    rows, draw = read(setup.data / "banking77/train.csv"), random.Random(77)
    classes = sorted({row["category"] for row in rows})
    labels = torch.tensor([classes.index(row["category"]) for row in rows])
    vectors = Embedder(MINILM, "cpu", False)([row["text"] for row in rows])
    means = torch.nn.functional.normalize(torch.zeros(len(classes), vectors.shape[1]).index_add_(0, labels, vectors))
    similar, planted = (
        (means @ means.T).topk(4).indices[:, 1:].tolist(),
        draw.sample(range(len(rows)), int(PLANTED * len(rows))),
    )
    for i in planted:
        rows[i]["category"] = classes[draw.choice(similar[labels[i]])]
    return _written(setup, "wrong-labels", rows), planted


def _cleanlab(path: str) -> None:
    """On the same frozen vectors, by the best of its three scores and three strengths of the regression."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rows = read(Path(path))
    vectors = Embedder(MINILM, "cpu", False)([row["text"] for row in rows]).numpy()
    labels, rankings = np.unique([row["category"] for row in rows], return_inverse=True)[1], []
    for strength in (1, 10, 100):
        chances = cross_val_predict(
            LogisticRegression(C=strength, max_iter=300), vectors, labels, method="predict_proba"
        )
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
            rankings.append((get_label_quality_scores(labels, chances, method=method).argsort() + 1).tolist())
    report(rankings=rankings)


def _labels(setup: Setup) -> list[list[str]]:
    path, planted = _with_wrong_labels(setup)
    (ours, findings), theirs = _audited(setup, path), call(setup, _cleanlab, path=path).report["rankings"]
    best = max(theirs, key=lambda lines: len({line - 1 for line in lines[: len(planted)]} & {*planted}))
    lines = [finding["line"] for finding in read(findings)]
    untouched = read(_audited(setup, _written(setup, "banking77", read(setup.data / "banking77/train.csv")))[1])
    doubted = {finding["line"] for finding in untouched if finding["kind"] == "label"}
    return [
        ["wrong labels, by `audit`", f"{_found(lines, planted)}, in {ours.seconds:.0f} s"],
        ["the same, by cleanlab", _found(best, planted)],
        ["findings in the file as published", f"{len(untouched)}, of which {len(doubted)} are labels"],
        [
            "wrong labels, by `audit`, without those rows",
            _found([n for n in lines if n - 1 in planted or n not in doubted], planted),
        ],
    ]


def _corrected(setup: Setup) -> list[list[str]]:
    (path, _), copies = _with_wrong_labels(setup), setup.scratch / "corrected"
    files.remove(copies)
    [copy] = stagelm.audit(path, apply=_audited(setup, path)[1], output=copies).copies
    trained = {"published": setup.data / "banking77/train.csv", "wrong": path, "corrected": copy}
    scores = {
        name: classifier(setup, name, file, setup.data / "banking77/test.csv")[1] for name, file in trained.items()
    }
    return [
        [f"accuracy, on {name} labels", f"{own['accuracy']}, in {own['seconds']:.0f} s"] for name, own in scores.items()
    ]


def _swapped(setup: Setup) -> list[list[str]]:
    rows = read(setup.data / "snips/train.jsonl")
    planted = random.Random(77).sample(range(len(rows)), int(PLANTED * len(rows)))
    for one, other in zip(planted[::2], planted[1::2], strict=True):
        rows[one]["answer"], rows[other]["answer"] = rows[other]["answer"], rows[one]["answer"]
    findings = read(_audited(setup, _written(setup, "swapped", rows))[1])
    return [["swapped answers of SNIPS", _found([finding["line"] for finding in findings], planted)]]


def _scope(setup: Setup) -> list[list[str]]:
    train, test = (read(setup.data / f"banking77/{use}.csv") for use in ("train", "test"))
    classes = sorted({row["category"] for row in train})
    left_out = random.Random(77).sample(classes, len(classes) // 4)
    path = _written(setup, "fewer-classes", [row for row in train if row["category"] not in left_out])
    predictor = Predictor(classifier(setup, "fewer-classes", path)[0])
    texts = {
        "ordinary texts": [row["text"] for row in test if row["category"] not in left_out],
        "classes that were left out": [row["text"] for row in test if row["category"] in left_out],
        "SNIPS prompts": [row["prompt"] for row in read(setup.data / "snips/test.jsonl")],
    }
    flags = {
        name: [answers["label"]["out_of_scope"] for answers in predictor.decide(own)] for name, own in texts.items()
    }
    embed = Embedder(MINILM, "cpu", False)
    known = embed([row["text"] for row in read(path)])
    ordinary, unseen = ((embed(own) @ known.T).amax(1) for own in list(texts.values())[:2])
    caught = unseen < ordinary.sort().values[sum(flags["ordinary texts"])]
    frozen = [
        "those classes, by the nearest frozen vector, at as many false alarms",
        _share(int(caught.sum()), len(caught)),
    ]
    return [*([f"flagged, of {name}", _share(sum(own), len(own))] for name, own in flags.items()), frozen]


def _promise(setup: Setup) -> list[list[str]]:
    """Made from the run's own held-out rows; and from random parts of the test rows, to be judged on the rest."""
    train, test = (setup.data / f"banking77/{use}.csv" for use in ("train", "test"))
    predictor, rows = Predictor(classifier(setup, "published", train, test)[0]), []
    own = predictor.decider.abstention
    predictor.calibrate(test)
    outcomes = predictor.decider.abstention.held_out.table()

    def judged(held_out: HeldOut, rest: HeldOut, max_error: float) -> tuple[float, float]:
        abstention = replace(own, held_out=held_out)
        try:
            is_answered = abstention.is_free(rest) & (rest.confidence >= abstention.promise(max_error).min_confidence)
        except stagelm.StagelmError:
            return 0, 0
        return float(is_answered.double().mean()), float((~rest.is_right[is_answered]).double().mean())

    for max_error in (0.02, 0.05):
        answered, error = judged(own.held_out, HeldOut.of_table(outcomes), max_error)
        rows.append([f"`max_error` {max_error}, as trained", f"answers {answered:.1%}, with {error:.2%} wrong"])
        for size in (500, 1500):
            orders = (torch.randperm(len(outcomes), generator=torch.Generator().manual_seed(i)) for i in range(SPLITS))
            splits = [[HeldOut.of_table(outcomes[part]) for part in order.tensor_split([size])] for order in orders]
            shares, errors = np.array([judged(*split, max_error) for split in splits]).T
            kept = f"kept in {sum(errors <= max_error)} of {SPLITS}, of which {sum(shares == 0)} promise nothing"
            rows.append([f"the same, from {size:,} rows", f"{kept}; the others answer {shares[shares > 0].mean():.1%}"])
    return rows


def _scale(setup: Setup) -> list[list[str]]:
    """Each further text is the first half of one row's and the second half of another's, of the same class."""
    rows, draw, by_class = read(setup.data / "banking77/train.csv"), random.Random(0), dict[str, list[list[str]]]()
    for row in rows:
        by_class.setdefault(row["category"], []).append(row["text"].split())
    halves = ((row, row["text"].split(), draw.choice(by_class[row["category"]])) for row in rows * 9)
    more = [row | {"text": " ".join(one[: len(one) // 2] + other[len(other) // 2 :])} for row, one, other in halves]
    measured = {len(own): _audited(setup, _written(setup, f"rows-{len(own)}", own))[0] for own in (rows, rows + more)}
    return [[f"{count:,} rows", f"{own.seconds:.0f} s, {own.peak_gb:.2f} GB"] for count, own in measured.items()]


def run(setup: Setup) -> str:
    cases = {case.__name__[1:]: case for case in (_labels, _corrected, _swapped, _scope, _promise, _scale)}
    return table(["Work", "Result"], [row for name in setup.cases or cases for row in cases[name](setup)])
