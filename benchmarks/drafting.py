"""An EAGLE-3 draft for SmolLM2-135M-Instruct, trained on GSM8K, against plain decoding."""

import json
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, fit, report, speed_table, table

_ROWS, _PROMPTS, _TIMED, _NEW_TOKENS = 1200, 200, 8, 128
_FOR_TWO_CORES = [
    "--model.own_answers=true",
    "--model.steps=3",
    "--model.draft_vocab_size=4096",
    "--data.max_length=288",
]


def answer(path: str, count: int, draft: str | None, batch_size: int) -> None:
    from stagelm.generation import Generator

    questions = [json.loads(line)["question"] for line in Path(path).read_text().splitlines()[:count]]
    generator = Generator(SMOL, "cpu", draft=draft)
    generator._reuse.lookup = None  # so that plain decoding guesses nothing
    generator.generate(["Hello"], max_new_tokens=8)  # to warm up
    began = time.perf_counter()
    responses = generator.generate(questions, max_new_tokens=_NEW_TOKENS, batch_size=batch_size)
    seconds, counts = time.perf_counter() - began, Counter()
    for response in responses if draft else ():
        counts.update(asdict(response.spec_info))
    report(seconds=seconds, answers=[response.text for response in responses], counts=counts)


def run(setup: Setup) -> str:
    from stagelm.rollouts.sample import SpecInfo

    rows = (setup.data / "gsm8k/train.jsonl").read_text().splitlines(keepends=True)[:_ROWS]
    train = setup.scratch / "gsm8k.jsonl"
    train.write_text("".join(rows))
    draft, test = setup.scratch / "draft", setup.data / "gsm8k/test.jsonl"
    trained = fit(setup, "eagle3", "--model.base", SMOL, "--data.train", train, *_FOR_TWO_CORES, run_dir=draft)
    pairs = [
        tuple(call(setup, answer, path=test, count=_TIMED, draft=side, batch_size=1) for side in (draft, None))
        for _ in range(setup.rounds)
    ]
    drafted = call(setup, answer, path=test, count=_PROMPTS, draft=draft, batch_size=1).report
    plain = call(setup, answer, path=test, count=_PROMPTS, draft=None, batch_size=64).report
    counts = SpecInfo(**drafted["counts"])
    metrics = {
        "Training, min": f"{trained.seconds / 60:.0f}",
        "Accept length": f"{counts.spec_accept_length:.2f}",
        "Accept rate": f"{counts.spec_accept_rate:.1%}",
        f"Same answers, of {_PROMPTS}": sum(a == b for a, b in zip(drafted["answers"], plain["answers"], strict=True)),
        "Tokens a second": f"{counts.completion_token_num / drafted['seconds']:.1f}",
        "Plain, in batches of 64": f"{counts.completion_token_num / plain['seconds']:.1f}",
    }
    speeds = speed_table("Plain", {f"{_TIMED} questions, one at a time": pairs}, lambda side: side.report["seconds"])
    return f"{table(list(metrics), [list(metrics.values())])}\n\n{speeds}"
