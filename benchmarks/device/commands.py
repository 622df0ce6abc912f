"""The real command on the device: with no flag, under DDP and FSDP, resumed, and answering."""

import json
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.device.fits import BATCH_SIZE, made_up_pairs
from benchmarks.harness import Setup, fit, table
from stagelm.generation import Generator

_STEPS, _NEW_TOKENS = 4, 100
_TOLERANCES = {"32-true": 1e-3, "bf16-mixed": 0.15}  # of the change that training makes


def _change(run: Path, base: Path) -> torch.Tensor:
    after, before = load_file(run / "model/model.safetensors"), load_file(base / "model.safetensors")
    return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])


def strategies(setup: Setup, device: torch.device, precision: str, faults: list[str]) -> str:
    """On two ranks, or on one if there is one GPU. Each run is stopped halfway, and resumed."""
    folder, base = setup.scratch, setup.scratch / "gemma2"
    rows = made_up_pairs(_STEPS * BATCH_SIZE)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [f"--model.base={base}", "--model.lora_rank=0", "--optimizer=SGD", f"--data.train={folder}/pairs.jsonl"]
    flags += [f"--data.batch_size={BATCH_SIZE}", "--data.epochs=1", "--data.lr=0.05", "--verdict.rows=2"]
    alone = fit(setup, "lora", *flags, "--trainer.precision=32-true", run_dir=folder / "alone")
    if f"on 1 x {device.type}" not in alone.output:
        faults.append(f"A fit with no flag does not take one {device.type}")
    expected, ranks = _change(folder / "alone", base), min(torch.cuda.device_count() or 2, 2)
    cases = [("ddp", "32-true"), ("fsdp", "32-true"), *([("fsdp", precision)] if precision == "bf16-mixed" else [])]
    results = []
    for strategy, used in cases:
        run = folder / f"{strategy}-{used}"
        more = [f"--trainer.strategy={strategy}", f"--trainer.devices={ranks}", f"--trainer.precision={used}"]
        try:
            for steps in (_STEPS // 2, -1):
                fit(setup, "lora", *flags, *more, f"--trainer.max_steps={steps}", run_dir=run)
        except RuntimeError as error:
            faults.append(str(error))
            continue
        gap = float((_change(run, base) - expected).norm() / expected.norm())
        results.append([strategy, ranks, used, f"{gap:.0e}"])
        if not gap < _TOLERANCES[used]:
            faults.append(f"{strategy} in {used} differs from one process")
    return table(["Strategy", "Ranks", "Precision", "Gap of the weights' change"], results)


def decoding(folder: Path, device: torch.device, faults: list[str]) -> str:
    """A kernel that plans anew for each length shows as a first answer that is far slower than the second."""
    prompts, results = [row["prompt"] for row in made_up_pairs(4)], []
    expected = Generator(folder / "llama", device="cpu").generate(prompts, max_new_tokens=8)
    for dtype in ("float32", "auto", "bfloat16", "int8"):
        generator, seconds = Generator(folder / "llama", device=str(device), dtype=dtype), []
        if generator.generate(prompts, max_new_tokens=8) != expected and dtype == "float32":
            faults.append("Greedy answers in fp32 differ from the CPU's")
        for _ in range(2):
            began = time.perf_counter()
            generator.generate([prompt * 2 for prompt in prompts], max_new_tokens=_NEW_TOKENS)
            seconds.append(time.perf_counter() - began)
        results.append([dtype, *(f"{value:.2f}" for value in seconds)])
        if device.type == "cuda" and seconds[0] > 5 * seconds[1]:
            faults.append(f"Decoding in {dtype} is slow at lengths that are new")
    return table(["Decoding", "Seconds at new lengths", "At known ones"], results)
