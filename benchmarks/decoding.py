"""Decoding one prompt with SmolLM2-135M-Instruct in each dtype, against llama.cpp's q8_0."""

import json
import math
import subprocess
import time
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, measure, report, spread, table

_TOKENS, _WINDOW, _WINDOWS = 128, 512, 8
_DTYPES = ("float32", "bfloat16", "int8")


def decode(dtype: str, text: str | None) -> None:
    import torch

    from stagelm.generation import Generator

    generator = Generator(SMOL, "cpu", dtype=dtype)
    generator.generate(["Hello"], max_new_tokens=4)  # to warm up
    times = [time.perf_counter() for _ in generator.stream("Write a long story.", max_new_tokens=_TOKENS + 1)]
    losses = []
    if text:
        windows = torch.tensor(generator.chat.text_ids(Path(text).read_text()[:40_000])).split(_WINDOW)[:_WINDOWS]
        with torch.no_grad():
            losses = [float(generator.model(window[None], labels=window[None]).loss) for window in windows]
    report(speed=(len(times) - 1) / (times[-1] - times[0]), losses=losses, threads=torch.get_num_threads())


def _llama_cpp(path: Path, threads: int) -> float:
    flags = ["-m", path, "-t", threads, "-p", 0, "-n", _TOKENS, "-r", 1, "-o", "json"]
    printed = subprocess.run(["llama-bench", *map(str, flags)], capture_output=True, check=True).stdout
    return json.loads(printed)[0]["avg_ts"]


def run(setup: Setup) -> str:
    """It needs `llama-bench` on the PATH, built with `GGML_NATIVE`: conda-forge's build is half as fast."""
    from transformers.utils import cached_file

    path, text = setup.scratch / "q8_0.gguf", setup.data / "shakespeare/input.txt"
    folder = Path(cached_file(SMOL, "config.json")).parent
    measure(
        setup, "-m", "stagelm", "export", folder, "--format=gguf", "--dtype=q8_0", "--verdict_rows=0", "--output", path
    )
    ours, theirs = {dtype: [] for dtype in _DTYPES}, []
    for number in range(setup.rounds):
        for dtype, reports in ours.items():
            reports.append(call(setup, decode, dtype=dtype, text=None if number else text).report)
        theirs.append(_llama_cpp(path, reports[0]["threads"]))
    rows = [["llama.cpp, q8_0", spread(theirs, 0), "", ""]]
    for dtype, reports in ours.items():
        speeds, perplexity = [result["speed"] for result in reports], math.exp(sum(reports[0]["losses"]) / _WINDOWS)
        ratios = [speed / other for speed, other in zip(speeds, theirs, strict=True)]
        rows.append([dtype, spread(speeds, 0), spread(ratios), f"{perplexity:.2f}"])
    return table(["Weights", "Tokens a second", "Of llama.cpp's", "Perplexity"], rows)
