"""What each of two ranks holds under DDP and under FSDP."""

from benchmarks.harness import Setup, fit, table

_MODEL = {"hidden_size": 1024, "num_layers": 9, "num_heads": 16, "intermediate_size": 2752}


def run(setup: Setup) -> str:
    flags = [f"--model.{name}={value}" for name, value in _MODEL.items()]
    flags += [f"--data.train={setup.data}/scan/train.jsonl", "--data.batch_size=4", "--trainer.devices=2"]
    flags += ["--trainer.max_steps=2", "--trainer.enable_checkpointing=false"]
    rows = []
    for strategy in ("ddp", "fsdp"):
        report = fit(setup, "tiny", *flags, f"--trainer.strategy={strategy}", probe="HeldBytes").report
        for rank, share in enumerate(report["shares"]):
            rows.append([f"{report['parameters'] / 1e6:.0f}M", strategy, rank, *(f"{n / 1e6:.0f}" for n in share)])
    return table(["Model", "Strategy", "Rank", "Parameters, MB", "Optimizer state, MB"], rows)
