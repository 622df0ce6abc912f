"""Answers to SNIPS under its JSON schema, one at a time, with guesses and without."""

import json
import time
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, fit, report, spread, table

_PROMPTS = 30
SNIPS = {
    "type": "object",
    "properties": {
        "intent": {"enum": ["BookRestaurant", "GetWeather", "RateBook", "AddToPlaylist"]},
        "slots": {"type": "object", "additionalProperties": {"type": "string"}},
    },
    "required": ["intent", "slots"],
    "additionalProperties": False,
}


def answer(run: str, path: str, dtype: str, guesses: bool) -> None:
    """It starts with no answer to remember."""
    from stagelm.generation import Generator

    lines = Path(path).read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines[:: len(lines) // _PROMPTS][:_PROMPTS]]
    generator = Generator(run, "cpu", json_schema=SNIPS, dtype=dtype)
    lookup, generator._reuse.lookup = generator._reuse.lookup, None
    generator.generate(["Hello"], max_new_tokens=4)  # to warm up
    generator._reuse.lookup, began = lookup if guesses else None, time.perf_counter()
    answers = [generator.generate([prompt], max_new_tokens=160)[0].text for prompt in prompts]
    report(seconds=(time.perf_counter() - began) / len(prompts), answers=answers)


def snips(setup: Setup) -> Path:
    """The recipe's run."""
    train, run = setup.data / "snips/train.jsonl", setup.scratch / "snips"
    fit(setup, "lora", f"--model.base={SMOL}", f"--data.train={train}", "--verdict.rows=0", run_dir=run)
    return run


def run(setup: Setup) -> str:
    given, rows = {"run": snips(setup), "path": setup.data / "snips/test.jsonl"}, []
    for dtype in ("float32", "int8"):
        pairs = [
            [call(setup, answer, dtype=dtype, guesses=guesses, **given).report for guesses in (True, False)]
            for _ in range(setup.rounds)
        ]
        times = [spread([1000 * report["seconds"] for report in side], 0) for side in zip(*pairs, strict=True)]
        same = sum(a == b for a, b in zip(*(side["answers"] for side in pairs[0]), strict=True))
        rows.append([dtype, *times, spread([plain["seconds"] / own["seconds"] for own, plain in pairs]), same])
    return table(["Weights", "An answer, ms", "Without guesses", "Ratio", f"Same answers, of {_PROMPTS}"], rows)
