"""Answering 1,000 SCAN prompts, against Transformers' `generate` in padded batches of 64."""

import json
import time
from pathlib import Path

from benchmarks.harness import SCAN_MODEL, Setup, call, fit, metrics_of, report, speed_table

_PROMPTS, _BATCH, _NEW_TOKENS = 1000, 64, 64


def _prompts(path: str) -> list[str]:
    return [json.loads(line)["prompt"] for line in Path(path).read_text().splitlines()[:_PROMPTS]]


def ours(run_dir: str, path: str) -> None:
    from stagelm.generation import Generator

    generator = Generator(run_dir, "cpu")
    began = time.perf_counter()
    answers = [response.text for response in generator.generate(_prompts(path), max_new_tokens=_NEW_TOKENS)]
    report(seconds=time.perf_counter() - began, answers=answers)


def transformers(run_dir: str, path: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(f"{run_dir}/model", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(f"{run_dir}/model")
    chats, answers = [[{"role": "user", "content": prompt}] for prompt in _prompts(path)], []
    began = time.perf_counter()
    for start in range(0, len(chats), _BATCH):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats[start : start + _BATCH], **options)
        outputs = model.generate(**inputs, max_new_tokens=_NEW_TOKENS)[:, inputs["input_ids"].shape[1] :]
        answers += tokenizer.batch_decode(outputs, skip_special_tokens=True)
    report(seconds=time.perf_counter() - began, answers=answers)


def run(setup: Setup) -> str:
    """It first trains the `scan` recipe, whose exact match it reports too."""
    run_dir, test = setup.scratch / "scan", setup.data / "scan/test.jsonl"
    trained = fit(
        setup, SCAN_MODEL, "--data.train", setup.data / "scan/train.jsonl", "--data.test", test, run_dir=run_dir
    )
    sides = (ours, transformers)
    pairs = [tuple(call(setup, side, run_dir=run_dir, path=test) for side in sides) for _ in range(setup.rounds)]
    same = sum(a == b for a, b in zip(*(side.report["answers"] for side in pairs[0]), strict=True))
    results = {f"generate, {_PROMPTS:,} SCAN prompts": pairs}
    exact = metrics_of(trained)["exact_match"]
    return (
        f"{speed_table('Transformers', results, lambda side: side.report['seconds'])}\n\n"
        f"{same:,} answers are the same. The recipe took {trained.seconds:.0f} s, and reached {exact} exact match"
    )
