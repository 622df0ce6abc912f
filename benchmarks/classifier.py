"""The `classifier` recipe on Banking77, beside a frozen encoder with logistic regression and beside SetFit."""

import csv
import json
import random
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.harness import Measured, Setup, call, fit, measure, metrics_of, report, spread, table

SMALL = "sentence-transformers/all-MiniLM-L6-v2"
LARGER = ["--model.base=sentence-transformers/all-mpnet-base-v2"]

Rows = list[dict[str, str]]


def _read(path: str | Path) -> Rows:
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _written(path: Path, rows: Rows) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *((row["text"], row["category"]) for row in rows)])
    return path


def _columns(path: str) -> tuple[list[str], list[str]]:
    rows = _read(path)
    return [row["text"] for row in rows], [row["category"] for row in rows]


def frozen(train: str, test: str) -> None:
    """With C chosen on every tenth training row."""
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, PredefinedSplit

    model, (texts, labels), (asked, expected) = SentenceTransformer(SMALL), _columns(train), _columns(test)
    tenth = PredefinedSplit([-bool(i % 10) for i in range(len(texts))])
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [10, 30, 100]}, cv=tenth)
    report(accuracy=search.fit(model.encode(texts), labels).score(model.encode(asked), expected))


def by_setfit(train: str, test: str, folder: str, iterations: int) -> None:
    """`iterations` pairs of each kind for a row. Its paper has 20; its default, all pairs, would take hours."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model, (texts, labels), (asked, expected) = SetFitModel.from_pretrained(SMALL), _columns(train), _columns(test)
    arguments = TrainingArguments(folder, num_iterations=iterations, save_strategy="no", report_to="none")
    Trainer(model, arguments, Dataset.from_dict({"text": texts, "label": labels})).train()
    report(accuracy=sum(a == b for a, b in zip(model.predict(asked), expected, strict=True)) / len(expected))


def encode(path: str) -> None:
    from sentence_transformers import SentenceTransformer

    _time(SentenceTransformer(SMALL).encode, path)


def predict(run: str, path: str) -> None:
    from stagelm.decisions import Predictor

    _time(Predictor(run).decide, path)


def _time(work: Any, path: str) -> None:
    texts, _ = _columns(path)
    work(texts[:64])
    began = time.perf_counter()
    work(texts)
    report(rate=len(texts) / (time.perf_counter() - began))


class _Work:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.run = setup, setup.scratch / "whole"
        self.train, self.test = (setup.data / f"banking77/{use}.csv" for use in ("train", "test"))
        self.by_class = defaultdict[str, Rows](list)
        for row in _read(self.train):
            self.by_class[row["category"]].append(row)

    def _ours(self, train: Path, *flags: str, run_dir: Path | None = None) -> Measured:
        return fit(
            self.setup, "classifier", f"--data.train={train}", f"--data.test={self.test}", *flags, run_dir=run_dir
        )

    def _compared(self, title: str, train: Path, iterations: int, run_dir: Path | None = None) -> str:
        files = {"train": train, "test": self.test}
        contenders = {
            "`classifier`": self._ours(train, run_dir=run_dir),
            "frozen, with logistic regression": call(self.setup, frozen, **files),
            "SetFit": call(self.setup, by_setfit, **files, folder=self.setup.scratch / "setfit", iterations=iterations),
        }
        return _scores(title, contenders)

    def whole(self) -> str:
        return self._compared("All rows", self.train, 1, self.run)

    def _few(self, count: int) -> str:
        draw = random.Random(0)
        rows = [row for members in self.by_class.values() for row in draw.sample(members, count)]
        return self._compared(f"{count} rows a class", _written(self.setup.scratch / "few.csv", rows), 5)

    def five(self) -> str:
        return self._few(5)

    def ten(self) -> str:
        return self._few(10)

    def larger(self) -> str:
        return _scores("All rows", {" ".join(LARGER): self._ours(self.train, *LARGER)})

    def added(self) -> str:
        draw, scratch = random.Random(0), self.setup.scratch
        new = draw.sample(sorted(self.by_class), 10)
        old = [row for label, rows in self.by_class.items() if label not in new for row in rows]
        mixed = [row for label in new for row in self.by_class[label]] + draw.sample(old, len(old) // 10)
        before, after, lines = scratch / "before", scratch / "after", []
        fit(self.setup, "classifier", f"--data.train={_written(scratch / 'old.csv', old)}", run_dir=before)
        self._ours(_written(scratch / "mixed.csv", mixed), f"--model.base={before}", run_dir=after)
        for run in (before, after):
            decided = measure(self.setup, "-m", "stagelm", "decide", run, "--input", self.test).output.splitlines()
            is_right = defaultdict(list)
            for row in (json.loads(line) for line in decided if line.startswith("{")):
                is_right[row["category"] in new].append(row["answers"]["label"]["choice"] == row["category"])
            lines.append(
                [run.name, *(f"{sum(is_right[is_new]) / len(is_right[is_new]):.2%}" for is_new in (False, True))]
            )
        return table(["Adding 10 classes", "The 67 old ones", "The new ones"], lines)

    def deciding(self) -> str:
        if not self.run.exists():
            fit(self.setup, "classifier", f"--data.train={self.train}", "--trainer.max_steps=1", run_dir=self.run)
        rounds, count = [], sum(map(len, self.by_class.values()))
        for _ in range(self.setup.rounds):
            theirs, ours = (
                call(self.setup, encode, path=self.train),
                call(self.setup, predict, run=self.run, path=self.train),
            )
            command = measure(self.setup, "-m", "stagelm", "decide", self.run, "--input", self.train)
            rounds.append([ours.report["rate"], theirs.report["rate"], count / command.seconds, count / theirs.seconds])
        rates = [spread(side, 0) for side in zip(*rounds, strict=True)]
        lines = [["once loaded (`Predictor`)", *rates[:2]], ["whole process (`stagelm decide`)", *rates[2:]]]
        return table(["Rows a second", "stagelm", "`encode`"], lines)


def _scores(title: str, contenders: dict[str, Measured]) -> str:
    lines = []
    for name, measured in contenders.items():
        metrics = metrics_of(measured) or {"accuracy": f"{measured.report['accuracy']:.2%}"}
        lines.append([name, metrics["accuracy"], metrics.get("calibration_error", ""), f"{measured.seconds:.0f}"])
    return table([title, "Accuracy", "Calibration error", "Seconds"], lines)


def run(setup: Setup) -> str:
    work = _Work(setup)
    cases = setup.cases or ("whole", "five", "ten", "added", "deciding", "larger")
    return "\n\n".join(getattr(work, case)() for case in cases)
