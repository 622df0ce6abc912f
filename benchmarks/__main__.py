"""Run the benchmarks and print the tables of docs/performance.md."""

import argparse
import os
import platform
import sys
import tempfile
from contextlib import nullcontext
from importlib import import_module, metadata
from pathlib import Path

from benchmarks.harness import Setup
from stagelm.hardware import has_native_bf16

NAMES = ("tiny_speed", "lora_speed", "frozen_types", "large_batch", "decoding", "generation_speed", "few_steps")
NAMES += ("sharding", "preparation", "banking", "shapes", "policies", "drafting", "templates", "preferences")
NAMES += ("preference_losses", "schemas", "estimates", "growth", "soak", "classifier", "serving")
NAMES += ("captions", "routing", "distillation", "integrity", "suite", "tuning", "audit", "shrinking", "buckets")

# What holds PyTorch, its two libraries of matmuls and our kernels to AVX2. Each is read at import.
_AVX2_ALONE = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
}


def machine() -> str:
    import torch

    features, level = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
    kind = f"{level}, {'native' if has_native_bf16('cpu') else 'no'} bf16"
    packages = ("torch", "lightning", "transformers", "peft", "trl")
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in packages if any(metadata.distributions(name=name))
    )
    return f"{features['cpu_name']}, {os.cpu_count()} cores, {kind}; Python {platform.python_version()}, {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/performance.md describes")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3, help="how often the contenders take turns")
    parser.add_argument("--cases", nargs="+", default=(), help="rows of the speed tables, by their full names")
    parser.add_argument("--keep", type=Path, help="a folder to work in. The suite goes on from what it finds there")
    parser.add_argument("--avx2", action="store_true", help="hold every side to AVX2, as on most laptops")
    arguments = parser.parse_args()
    if arguments.avx2 and not _AVX2_ALONE.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2_ALONE)
    for name in arguments.only:
        with nullcontext(arguments.keep.resolve()) if arguments.keep else tempfile.TemporaryDirectory() as scratch:
            Path(scratch).mkdir(parents=True, exist_ok=True)
            setup = Setup(arguments.data.resolve(), Path(scratch), arguments.rounds, arguments.cases)
            print(import_module(f"benchmarks.{name}").run(setup), end="\n\n", flush=True)
    print(machine())


if __name__ == "__main__":
    main()
