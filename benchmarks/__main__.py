"""Run the benchmarks and print the tables of docs/performance.md."""

import argparse
import os
import platform
import tempfile
from contextlib import nullcontext
from importlib import import_module, metadata
from pathlib import Path

from benchmarks.harness import Setup

NAMES = ("tiny_speed", "lora_speed", "frozen_types", "large_batch", "decoding", "generation_speed", "few_steps")
NAMES += ("sharding", "preparation", "banking", "shapes", "policies", "drafting", "templates", "preferences")
NAMES += ("preference_losses", "schemas", "estimates", "growth", "soak", "classifier", "serving")
NAMES += ("captions", "routing", "distillation", "integrity", "suite", "tuning", "audit", "shrinking")


def machine() -> str:
    import torch

    features = torch.cpu.get_capabilities()
    bf16 = [name for name in ("amx_bf16", "avx512_bf16", "bf16") if features.get(name)] or ["no native bf16"]
    packages = ("torch", "lightning", "transformers", "peft", "trl")
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in packages if any(metadata.distributions(name=name))
    )
    return f"{features['cpu_name']}, {os.cpu_count()} cores, {bf16[0]}; Python {platform.python_version()}, {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/performance.md describes")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3, help="how often the contenders take turns")
    parser.add_argument("--cases", nargs="+", default=(), help="rows of the speed tables, by their full names")
    parser.add_argument("--keep", type=Path, help="a folder to work in. The suite goes on from what it finds there")
    arguments = parser.parse_args()
    for name in arguments.only:
        with nullcontext(arguments.keep.resolve()) if arguments.keep else tempfile.TemporaryDirectory() as scratch:
            Path(scratch).mkdir(parents=True, exist_ok=True)
            setup = Setup(arguments.data.resolve(), Path(scratch), arguments.rounds, arguments.cases)
            print(import_module(f"benchmarks.{name}").run(setup), end="\n\n", flush=True)
    print(machine())


if __name__ == "__main__":
    main()
