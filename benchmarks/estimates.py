"""What `stagelm estimate` predicts, beside what the fit then takes."""

import json

from benchmarks.harness import SMOL, Setup, fit, measure, table


def run(setup: Setup) -> str:
    scan, banking = setup.scratch / "scan.jsonl", setup.scratch / "banking.csv"
    scan.write_text("".join((setup.data / "scan/train.jsonl").read_text().splitlines(True)[:2000]))
    header, *lines = (setup.data / "banking77/train.csv").read_text().splitlines(True)
    banking.write_text("".join([header, *(line for line in lines[::10] if line.count('"') in (0, 2) and "," in line)]))
    cases = {
        "tiny": [f"--data.train={scan}", "--data.max_length=512", "--data.epochs=2"],
        "lora": [
            f"--data.train={setup.data / 'snips/train.jsonl'}",
            f"--model.base={SMOL}",
            "--best_checkpoint.monitor=valid/field_f1",
        ],
        "decider": [f"--data.train={banking}", "--data.epochs=1"],
    }
    rows = []
    for recipe, flags in cases.items():
        if setup.cases and recipe not in setup.cases:
            continue
        estimating = measure(setup, "-m", "stagelm", "estimate", "--config", recipe, *flags, "--json")
        guess = json.loads(next(line for line in estimating.output.splitlines() if line.startswith('{"seconds"')))
        real = fit(setup, recipe, *flags)
        pairs = (guess["seconds"], real.seconds, 0), (guess["peak_bytes"] / 1e9, real.peak_gb, 2)
        rows.append(
            [recipe, f"{estimating.seconds:.0f}", *(f"{a:.{n}f} / {b:.{n}f} ({a / b - 1:+.0%})" for a, b, n in pairs)]
        )
    return table(["Recipe", "The estimate takes, s", "Time, s: estimated / real", "Peak GB: estimated / real"], rows)
