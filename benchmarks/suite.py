"""Each recipe as it comes, beside the best of a grid around it. The validation rows choose, and the test rows judge."""

from benchmarks.harness import SMOL, Setup, fit, table
from benchmarks.tasks import TASKS, Cell, Task, with_interval


def grid(setup: Setup, task: Task) -> list[Cell]:
    """The recipe first; then half and twice its learning rate, and half and twice its epochs."""
    recipe = Cell(setup, task, {})
    lr, epochs = recipe.trained["lr"], recipe.trained["epochs"]
    changes = [{"data.lr": float(f"{lr * factor:.2g}")} for factor in (0.5, 2)]
    changes += [{"data.epochs": other} for other in (epochs // 2, 2 * epochs) if other]
    return [recipe, *(Cell(setup, task, flags) for flags in changes)]


def best_of(cells: list[Cell], task: Task) -> Cell:
    return (min if task.metric == "loss" else max)(cells, key=lambda cell: cell.trained["valid"])


def run(setup: Setup) -> str:
    warm_up = [f"--model.base={SMOL}", f"--data.train={setup.data / 'snips/test.jsonl'}", "--trainer.max_steps=2"]
    fit(setup, "lora", *warm_up, "--verdict.rows=2")  # the kernels are compiled
    rows = []
    for task in (task for task in TASKS if not setup.cases or task.name in setup.cases):
        cells = grid(setup, task)
        best = best_of(cells, task)
        changed = ", ".join(f"{name.removeprefix('data.')} {value}" for name, value in best.flags.items())
        sides = [[with_interval(cell.tested()), f"{cell.trained['seconds']:.0f}"] for cell in (cells[0], best)]
        rows.append([task.name, f"`{task.metric}`", *sides[0], changed or "the recipe", *sides[1]])
    return table(
        ["Task, rows, base", "Metric", "The recipe", "Seconds", "The grid's best", "Its score", "Seconds"], rows
    )
