"""Decoding with SmolLM2-135M-Instruct in each dtype, against llama.cpp's q8_0."""

import math
import os
import re
import subprocess
import time
from pathlib import Path

from benchmarks.harness import ROOT, SMOL, UNPACKED, Setup, call, measure, report, spread, table

_BUILD = "avx2" if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else "native"
_PROGRAM = ROOT / f".venv/programs/{_BUILD}/bin/llama-batched-bench"
_WINDOW, _WINDOWS = 512, 8
# Rows, and for each the tokens of its prompt and the new ones.
_WORK = {"one answer": (1, 8, 128), "a prompt of 512 tokens": (1, 512, 0), "32 answers at once": (32, 8, 128)}


def decode(dtype: str, text: str | None) -> None:
    """The prompts are random and share nothing. Nothing is guessed, and no answer ends early."""
    import torch

    from stagelm.generation import Generator, loop
    from stagelm.generation.rows import Request

    generator, seconds, losses = Generator(SMOL, "cpu", dtype=dtype), {}, []
    for work, (rows, prompt, new) in _WORK.items():
        for count in (min(new, 2), new):  # the first warms up
            requests = [Request(ids, count + 1) for ids in torch.randint(100, 40_000, (rows, prompt)).tolist()]
            began = time.perf_counter()
            loop.complete(generator.model, requests, ())
            seconds[work] = time.perf_counter() - began
    if text:
        windows = torch.tensor(generator.chat.text_ids(Path(text).read_text()[:40_000])).split(_WINDOW)[:_WINDOWS]
        losses = [_loss(generator.model, window.tolist()) for window in windows]
    report(seconds=seconds, losses=losses, threads=torch.get_num_threads())


def _loss(model: object, tokens: list[int]) -> float:
    import torch

    from stagelm.generation import prefix_cache

    cache = prefix_cache.PrefixCache(model)
    with torch.no_grad():
        logits = cache.logits(*cache.advance([(prefix_cache.ROOT, tokens[:-1])]))
    return float(torch.nn.functional.cross_entropy(logits.float(), torch.tensor(tokens[1:])))


def _llama_cpp(path: Path, threads: int, rows: int, prompt: int, new: int) -> float:
    """Seconds, with flash attention or without, whichever is faster."""
    flags = f"-t {threads} -c 8192 -npl {rows} -npp {prompt} -ntg {new} --output-format jsonl".split()
    printed = b"".join(
        subprocess.run([_PROGRAM, "-m", path, *flags, "-fa", flash], capture_output=True, check=True).stdout
        for flash in ("on", "off")
    )
    return min(map(float, re.findall(rb'"t": ([\d.]+)', printed)))  # its JSON has nan where no token is new


def run(setup: Setup) -> str:
    """It needs `make bench-programs`."""
    from transformers.utils import cached_file

    path, text = setup.scratch / "q8_0.gguf", setup.data / "shakespeare/input.txt"
    folder, flags = Path(cached_file(SMOL, "config.json")).parent, ["--format=gguf", "--dtype=q8_0", "--verdict_rows=0"]
    if not path.exists():
        measure(setup, "-m", "stagelm", "export", folder, *flags, "--output", path)
    ours, theirs = {dtype: [] for dtype in ("int8", UNPACKED, "float32")}, []
    for number in range(setup.rounds):
        for dtype, reports in ours.items():
            reports.append(call(setup, decode, dtype=dtype, text=None if number else text).report)
        theirs.append({work: _llama_cpp(path, reports[0]["threads"], *sizes) for work, sizes in _WORK.items()})
    rows = []
    for work, (count, prompt, new) in _WORK.items():
        sides = [[result["seconds"][work] for result in reports] for reports in ours.values()]
        sides.append([seconds[work] for seconds in theirs])
        speeds = [spread([count * (new or prompt) / seconds for seconds in side], 0) for side in sides]
        rows.append([work, *speeds, spread([other / own for own, other in zip(sides[0], sides[-1], strict=True)], 2)])
    perplexities = [f"{math.exp(sum(reports[0]['losses']) / _WINDOWS):.2f}" for reports in ours.values()]
    rows.append(["perplexity", *perplexities, "", ""])
    return table(["Tokens a second", *ours, "llama.cpp, q8_0", "int8 over llama.cpp"], rows)
