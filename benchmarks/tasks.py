"""The tasks that the recipes are held against, and one run on one of them."""

import csv
import json
import random
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stagelm
from benchmarks.harness import SMOL, Setup, call, report
from stagelm.hardware import keep_freed_memory

GPT2, SMOL_360M = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M"
MINILM, MINILM_L12 = (f"sentence-transformers/all-MiniLM-L{layers}-v2" for layers in (6, 12))

Flags = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """Its validation rows come out of the training file, and no run sees them. `rows` of None is all the others."""

    folder: str
    recipe: str
    metric: str
    rows: int | None = None  # for a classifier, of each class
    base: str = SMOL

    @property
    def name(self) -> str:
        size = "all" if self.rows is None else f"{self.rows} a class" if self.recipe == "classifier" else self.rows
        return f"{self.folder}, {size}, {self.base.partition('/')[2]}"

    def files(self, setup: Setup) -> dict[str, Path]:
        [train], [test] = ((setup.data / self.folder).glob(f"{use}.*") for use in ("train", "test"))
        with train.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file) if train.suffix == ".csv" else map(json.loads, file))
        random.Random(0).shuffle(rows)
        held, seen = 1500 if self.recipe == "classifier" else 120, Counter[str]()
        kept = []
        for row in rows[held:]:
            seen[row.get("category")] += 1
            kept += [row] if self.rows is None or seen[row.get("category")] <= self.rows else []
        paths = {use: setup.scratch / f"{self.folder}-{self.rows}-{use}.jsonl" for use in ("train", "valid")}
        for path, part in zip(paths.values(), (kept, rows[:held]), strict=True):
            path.write_text("".join(json.dumps(row) + "\n" for row in part))
        return paths | {"test": test}


# The rules were made without GSM8K.
TASKS = [
    *(Task("snips", "lora", "field_f1", rows) for rows in (200, None)),
    *(Task("nl2bash", "lora", "loss", rows) for rows in (200, None)),
    *(Task("nl2bash", "lora", "loss", 200, base) for base in (GPT2, SMOL_360M)),
    *(Task(folder, "lora", "loss", rows) for folder in ("scitldr", "gsm8k") for rows in (100, None)),
    *(Task("preferences", "dpo", "reward_accuracy", rows) for rows in (300, None)),
    *(Task("banking77", "classifier", "accuracy", rows, MINILM) for rows in (5, 10, None)),
    Task("banking77", "classifier", "accuracy", 10, MINILM_L12),
]


def _scored(run: str, path: str, metric: str) -> dict[str, Any]:
    [score] = stagelm.evaluate(run, path, metrics=[metric], max_new_tokens=160).scores
    return score


def _train(command: str, recipe: str, settings: Flags, arguments: Flags, valid: str, metric: str) -> None:
    keep_freed_memory()
    job, began = getattr(stagelm, command), time.perf_counter()
    run = job([recipe, settings], **arguments)
    seconds, decided = time.perf_counter() - began, {name: run.config[f"data.{name}"] for name in ("lr", "epochs")}
    report(seconds=seconds, valid=_scored(str(run), valid, metric)["value"], **decided)


def _test(run: str, path: str, metric: str) -> None:
    report(**_scored(run, path, metric))


class Cell:
    """One run. Its figures are kept in the scratch folder, so that a suite can be stopped and taken up again."""

    def __init__(self, setup: Setup, task: Task, flags: Flags, command: str = "fit", **arguments: Any) -> None:
        self._setup, self._task, self._files = setup, task, task.files(setup)
        self.flags = flags
        name = " ".join([task.name, command, *(f"{key}={value}" for key, value in (flags | arguments).items())])
        self._folder = setup.scratch / "cells" / name
        settings = {"model.base": task.base, "data.train": self._files["train"], "run_dir": self._folder / "run"}
        if not (self._folder / "trained.json").exists():
            shutil.rmtree(self._folder, ignore_errors=True)
        asked = {"command": command, "recipe": task.recipe, "settings": settings | flags, "arguments": arguments}
        self.trained = self._kept("trained", _train, asked | {"valid": self._files["valid"]})

    def tested(self) -> dict[str, Any]:
        return self._kept("test", _test, {"run": self._folder / "run", "path": self._files["test"]})

    def _kept(self, name: str, function: Any, arguments: Flags) -> dict[str, Any]:
        path = self._folder / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(call(self._setup, function, metric=self._task.metric, **arguments).report))
        return json.loads(path.read_text())


def with_interval(score: dict[str, Any]) -> str:
    return f"{score['value']:.3f} ({score['low']:.3f} to {score['high']:.3f})"
