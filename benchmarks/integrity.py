"""What the checks on weights and on the token cache add to loading SmolLM2-360M."""

import shutil
import time
from pathlib import Path

from benchmarks.harness import Setup, call, fit, measure, report, spread, table

_BASE = "HuggingFaceTB/SmolLM2-360M"


def load(model: str, checks: bool) -> None:
    """From the end of the imports to a model that is ready to answer."""
    from stagelm import files
    from stagelm.generation import Generator
    from stagelm.models import bases, checksums

    if not checks:
        files.is_cached, checksums.verify = (lambda *_, **__: True,) * 2
        bases.Base.fingerprint = lambda _: None
    began = time.perf_counter()
    assert all(map(files.is_cached, files.default_cache_dir().glob("tokens/[!.]*")))
    Generator(Path(model), device="cpu")
    report(seconds=time.perf_counter() - began)


def run(setup: Setup) -> str:
    """A first load knows nothing of the files, as on another machine."""
    adapter, rows = setup.scratch / "adapter", []
    flags = ["--model.base", _BASE, "--data.train", setup.data / "gsm8k/train.jsonl", "--data.batch_size=1"]
    fit(setup, "lora", *flags, "--trainer.max_steps=1", "--trainer.limit_val_batches=0", run_dir=adapter)
    models = {"an adapter on it": adapter}
    for dtype in ("bfloat16", "float32"):
        merged = models[f"merged, {dtype}"] = setup.scratch / dtype
        measure(setup, "-m", "stagelm", "export", adapter, "--format=merged", "--dtype", dtype, "--output", merged)
    for name, model in models.items():
        turns = []
        call(setup, load, model=model, checks=True)  # brings the files into memory
        for _ in range(setup.rounds):
            shutil.rmtree(setup.scratch / "cache/remembered", ignore_errors=True)
            turns.append([call(setup, load, model=model, checks=on).report["seconds"] for on in (True, True, False)])
        added = [spread([100 * (turn[i] / turn[2] - 1) for turn in turns], 0) for i in (0, 1)]
        rows.append([name, spread([turn[2] for turn in turns], 2), *added])
    return table(["Model", "Without checks, s", "First load, % more", "Later loads, % more"], rows)
