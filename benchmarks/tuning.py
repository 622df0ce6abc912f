"""What `tune` reaches: from a learning rate that is ten times off, and on Banking77 in half an hour."""

import json

from benchmarks.harness import Setup, measure, table
from benchmarks.suite import best_of, grid
from benchmarks.tasks import TASKS, Cell, Task, with_interval


def _from_a_wrong_rate(setup: Setup, task: Task, factor: float) -> list[str]:
    cells = grid(setup, task)
    seconds, lr = sum(cell.trained["seconds"] for cell in cells), float(f"{cells[0].trained['lr'] * factor:.2g}")
    tuned = Cell(setup, task, {"data.lr": lr}, "tune", budget=round(seconds / 4))
    scores = [with_interval(cell.tested()) for cell in (tuned, best_of(cells, task))]
    return [f"{task.name}, from {lr:g}", scores[0], f"{tuned.trained['seconds']:.0f}", scores[1], f"{seconds:.0f}"]


def _banking(setup: Setup) -> list[str]:
    run, scores = setup.scratch / "banking-tuned", setup.scratch / "banking-scores"
    train, test = (setup.data / f"banking77/{use}.csv" for use in ("train", "test"))
    flags = ["--config=classifier", f"--data.train={train}", f"--run_dir={run}", "--budget=30m"]
    tuned = measure(setup, "-m", "stagelm", "tune", *flags)
    measure(setup, "-m", "stagelm", "evaluate", run, f"--input={test}", "--metrics=accuracy", f"--output={scores}")
    [best] = (trial["settings"] for trial in json.loads((run / "trials.json").read_text()) if trial["is_best"])
    [score] = json.loads((scores / "scores.json").read_text())
    return [f"banking77, all: {best}", with_interval(score), f"{tuned.seconds:.0f}", "", ""]


def run(setup: Setup) -> str:
    small = {("snips", 200): "snips", ("banking77", 5): "five"}
    tasks = {small[task.folder, task.rows]: task for task in TASKS if (task.folder, task.rows) in small}
    cases = setup.cases or [*tasks, "whole"]
    wrong = [tasks[name] for name in cases if name != "whole"]
    rows = [_from_a_wrong_rate(setup, task, factor) for task in wrong for factor in (10, 0.1)]
    rows += [_banking(setup)] if "whole" in cases else []
    return table(["Task", "`tune`", "Seconds", "The grid's best", "The grid's seconds"], rows)
