"""Check each module and strategy on the device that is found, and measure speed and memory."""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks.device import checks, commands, fits, memory, speed, stand_in
from benchmarks.harness import Setup, table
from stagelm.jobs.trainer import usual_precision

# A loss scaler waits once in each step, to learn whether a gradient has overflowed.
_ALLOWED_WAITS = {"16-mixed": 1}
_TOLERANCES = {"32-true": 1e-3, "bf16-mixed": 0.15, "16-mixed": 0.15}  # relative; a tiny model rounds coarsely
_SHAPE_STEPS, _MOST_SHAPES = 100, 8


def _found_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")


def _check_modules(folder: Path, device: torch.device, precision: str, faults: list[str]) -> str:
    rows, modules = [], fits.modules(folder, checks.STEPS)
    for name, make in modules.items():
        is_mixed = precision != "32-true" and name not in checks.SAMPLING  # which would sample other tokens
        precisions = ["32-true", precision] if is_mixed else ["32-true"]
        for used, compared in zip(precisions, checks.against_the_plain_path(make, device, precisions), strict=True):
            gaps = compared.loss, compared.gradients, compared.validation
            rows.append([name, used, *(f"{gap:.0e}" for gap in gaps), len(compared.waits)])
            if not all(gap < _TOLERANCES[used] for gap in gaps):
                faults.append(f"{name} in {used} differs from the plain path")
            if len(compared.waits) > _ALLOWED_WAITS.get(used, 0) and name not in checks.SAMPLING:
                faults.append(f"{name} in {used} waits for the device: {compared.waits[0]}")
    gap = checks.resuming_gap(modules["LoraLM"], device, folder, precision)
    faults += [] if gap < 1e-4 else ["A resumed run differs from an unbroken one"]
    header = ["Module", "Precision", "Gap of the loss", "Of the gradients", "Of the validation", "Waits in a step"]
    return f"{table(header, rows)}\n\nA resumed LoRA run differs from an unbroken one by {gap:.0e}."


def _count_shapes(folder: Path, steps: int, faults: list[str]) -> str:
    modules, rows = fits.modules(folder, steps, longest=60), []
    for name in ("LoraLM", "Eagle3Draft"):
        rows.append([name, *checks.kernel_shapes(modules[name])])
        if max(rows[-1][1:]) > _MOST_SHAPES:
            faults.append(f"{name} has too many shapes")
    return table([f"Distinct shapes in {steps} steps", "Attention", "Any one linear layer"], rows)


def _measure_attention(device: torch.device, faults: list[str]) -> str:
    sizes = {length: memory.attention_bytes(length, device) for length in (1024, 8192, 32768)}
    if sizes[32768] > 33 * sizes[1024]:
        faults.append("The memory of attention grows faster than the row")
    source = "measured" if device.type == "cuda" else "on the CUDA path, from fake tensors"
    return table(
        ["Tokens in a row", f"Peak MB of one layer's attention, {source}"],
        [[f"{n:,}", f"{size / 1e6:,.0f}"] for n, size in sizes.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models and few steps, only to see that it runs")
    is_small, device, faults = parser.parse_args().small, _found_device(), list[str]()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("stagelm.attention.methods").addFilter(lambda record: faults.append(record.getMessage()))
    for chatty in ("datamodules", "decisions", "lightning_modules", "models.dtypes"):
        logging.getLogger(f"stagelm.{chatty}").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    precision = usual_precision(device.type, is_sharded=False)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}", end="\n\n")
    with tempfile.TemporaryDirectory() as temporary:
        folder, checked = Path(temporary), stand_in.DEVICE if device.type == "cpu" else device
        os.environ["STAGELM_CACHE"] = str(folder / "cache")
        fits.save_bases(folder)
        if device.type == "cpu":
            print(
                "There is no GPU, so the CPU takes a GPU's path in the checks, and its own for the speed.", end="\n\n"
            )
        print(_check_modules(folder, checked, precision, faults), end="\n\n", flush=True)
        if device.type == "cpu":  # they are chosen on the host, so a GPU would add nothing
            print(_count_shapes(folder, 5 if is_small else _SHAPE_STEPS, faults), end="\n\n", flush=True)
        print(_measure_attention(device, faults), end="\n\n", flush=True)
        torch.cuda.empty_cache()
        setup = Setup(folder, folder, 1)
        print(commands.decoding(folder, device, faults), end="\n\n", flush=True)
        if device.type != "mps":  # it has no collective operations, and is taken only when it is asked for
            print(commands.strategies(setup, device, precision, faults), end="\n\n", flush=True)
        print(speed.compare(setup, device, precision, is_small, faults), end="\n\n")
    print("\n".join(f"FAILED: {fault}" for fault in faults) or "All checks passed.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
