"""An EAGLE-3 draft for SmolLM2-135M-Instruct, trained on GSM8K, against plain decoding."""

import json
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, fit, report, spread, table

_ROWS, _PROMPTS, _NEW_TOKENS = 1200, 8, 128
_FOR_TWO_CORES = [
    "--model.own_answers=true",
    "--model.steps=3",
    "--model.draft_vocab_size=4096",
    "--data.max_length=288",
]


def answer(path: str, draft: str | None, dtype: str) -> None:
    from stagelm.generation import Generator

    questions = [json.loads(line)["question"] for line in Path(path).read_text().splitlines()[:_PROMPTS]]
    generator = Generator(SMOL, "cpu", draft=draft, dtype=dtype)
    generator._reuse.lookup = None  # so that plain decoding guesses nothing
    generator.generate(["Hello"], max_new_tokens=8)  # to warm up
    began = time.perf_counter()
    responses = generator.generate(questions, max_new_tokens=_NEW_TOKENS, batch_size=1)
    seconds, counts = time.perf_counter() - began, Counter()
    for response in responses if draft else ():
        counts.update(asdict(response.spec_info))
    report(seconds=seconds, answers=[response.text for response in responses], counts=counts)


def run(setup: Setup) -> str:
    from stagelm.rollouts.sample import SpecInfo

    lines = (setup.data / "gsm8k/train.jsonl").read_text().splitlines(keepends=True)[:_ROWS]
    train, draft = setup.scratch / "gsm8k.jsonl", setup.scratch / "draft"
    test, rows = setup.data / "gsm8k/test.jsonl", []
    train.write_text("".join(lines))
    fit(setup, "eagle3", "--model.base", SMOL, "--data.train", train, *_FOR_TWO_CORES, run_dir=draft)
    for dtype in setup.cases or ("float32", "int8"):
        pairs = [
            [call(setup, answer, path=test, draft=side, dtype=dtype).report for side in (draft, None)]
            for _ in range(setup.rounds)
        ]
        counts = SpecInfo(**pairs[0][0]["counts"])
        speeds = [
            spread([counts.completion_token_num / ran["seconds"] for ran in side], 0)
            for side in zip(*pairs, strict=True)
        ]
        ratio = spread([plain["seconds"] / drafted["seconds"] for drafted, plain in pairs], 2)
        same = sum(a == b for a, b in zip(*(side["answers"] for side in pairs[0]), strict=True))
        rows.append([dtype, *speeds, ratio, f"{counts.spec_accept_length:.2f}", same])
    return table(
        ["Weights", "Tokens a second", "Plain", "Ratio", "Accept length", f"Same answers, of {_PROMPTS}"], rows
    )
