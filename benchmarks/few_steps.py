"""Shakespeare at character level: the loss on the last tenth, after a fixed amount of training text."""

import json

from benchmarks.harness import Setup, fit, table


def run(setup: Setup) -> str:
    text = (setup.data / "shakespeare/input.txt").read_text(encoding="utf-8")
    cut = len(text) * 9 // 10
    train = setup.scratch / "train.txt"
    train.write_text(text[:cut], encoding="utf-8")
    valid = setup.scratch / "valid.txt"
    valid.write_text(text[cut:], encoding="utf-8")
    rows = []
    for seed in range(setup.rounds):
        run_dir = setup.scratch / f"seed{seed}"
        fit(
            setup,
            "shakespeare",
            "--data.train",
            train,
            "--data.valid",
            valid,
            "--seed_everything",
            seed,
            run_dir=run_dir,
        )
        [record] = json.loads((run_dir / "history.json").read_text())
        rows.append(
            [seed, f"{record['processed_tokens']:,}", f"{record['valid_loss']:.3f}", f"{record['seconds']:.0f}"]
        )
    return table(["Seed", "Characters trained on", "Nats a character", "Seconds"], rows)
