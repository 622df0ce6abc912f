"""What LoRA on GSM8K learns with its base in each dtype, from the same batches."""

import json

from benchmarks.harness import SMOL, UNPACKED, Setup, fit, measure, table

_TRAIN, _VALID = 320, 64


def run(setup: Setup) -> str:
    """The adapter's loss is also taken on the original weights in fp32, as `generate` and `export` use it."""
    lines = (setup.data / "gsm8k/train.jsonl").read_text().splitlines(True)
    train, valid, rows = setup.scratch / "train.jsonl", setup.scratch / "valid.jsonl", []
    train.write_text("".join(lines[:_TRAIN]))
    valid.write_text("".join(lines[-_VALID:]))
    flags = ["--model.base", SMOL, "--data.train", train, "--data.valid", valid, "--data.epochs=1"]
    flags += ["--data.batch_size=8", "--data.lr=3e-4", "--verdict.rows=0"]
    for dtype in setup.cases or (UNPACKED, "int8", "nf4"):
        run_dir, scores = setup.scratch / dtype, setup.scratch / f"{dtype}-scores"
        trained = fit(setup, "lora", *flags, "--model.dtype", dtype, "--sample_answers.count=0", run_dir=run_dir)
        measure(setup, "-m", "stagelm", "evaluate", run_dir, "--input", valid, "--metrics=loss", "--output", scores)
        [record], [merged] = (json.loads(p.read_text()) for p in (run_dir / "history.json", scores / "scores.json"))
        losses = f"{record['valid_loss']:.4f}", f"{merged['value']:.4f}"
        rows.append([dtype, *losses, f"{record['seconds']:.0f}", f"{trained.peak_gb:.1f}"])
    return table(["dtype", "Validation loss", "The same, merged", "Seconds", "Peak GB"], rows)
