"""From a file to the first step: how it scales, and how it compares with TRL."""

import json
import random
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, fit, report, spread, table

_CHATS = 100_000
_ONE_STEP = ["--trainer.max_steps=1", "--data.epochs=1", "--model.num_layers=1", "--data.batch_size=2"]


def _write(path: Path, rows: Iterable[object]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def _scale(setup: Setup) -> str:
    scan = [json.loads(line) for line in (setup.data / "scan/train.jsonl").read_text().splitlines()]
    rows = []
    for count in (100_000, 1_000_000):
        draw = random.Random(count)
        joined = ((draw.choice(scan), draw.choice(scan)) for _ in range(count))  # so that nearly all rows differ
        made = ({key: f"{a[key]} {b[key]}" for key in a} for a, b in joined)
        path = _write(setup.scratch / "rows.jsonl", made)
        first, second = (fit(setup, "scan", "--data.train", path, *_ONE_STEP, probe="Ready") for _ in range(2))
        seconds = [f"{measured.report['seconds']:.1f}" for measured in (first, second)]
        rows.append(
            [f"{count:,}", f"{path.stat().st_size / 1e6:.0f}", seconds[0], f"{first.peak_gb * 1e3:.0f}", seconds[1]]
        )
    return table(["Rows", "File, MB", "First start, s", "Peak memory, MB", "Second start, s"], rows)


def prepare_with_trl(path: str, cache: str) -> None:
    """Reading and tokenising only: the model is loaded before the clock starts."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    config = SFTConfig(cache, use_cpu=True, max_length=1024, report_to="none")
    began = time.perf_counter()
    dataset = load_dataset("json", data_files=path, split="train", cache_dir=cache)
    SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    report(seconds=time.perf_counter() - began)


def _against_trl(setup: Setup) -> str:
    chats = json.loads((setup.data / "chat/sharegpt_identity.json").read_text())
    roles = {"human": "user", "gpt": "assistant"}
    made = (  # the number makes every message differ, so that none is tokenised just once for many rows
        {
            "messages": [
                {"role": roles[m["from"]], "content": f"{m['value']} {i}"}
                for m in chats[i % len(chats)]["conversations"]
            ]
        }
        for i in range(_CHATS)
    )
    path = _write(setup.scratch / "chats.jsonl", made)
    flags = [
        f"--data.train={path}",
        f"--model.tokenizer={SMOL}",
        "--model.whitespace_only=false",
        "--data.max_length=1024",
    ]
    pairs = []
    for _ in range(setup.rounds):
        cold = replace(setup, scratch=Path(tempfile.mkdtemp(dir=setup.scratch)))
        ours = fit(cold, "scan", *flags, *_ONE_STEP, probe="Ready").report["seconds"]
        pairs.append((ours, call(cold, prepare_with_trl, path=path, cache=cold.scratch).report["seconds"]))
    row = [f"{_CHATS:,} chats", *(spread(side) for side in zip(*pairs, strict=True)), spread([b / a for a, b in pairs])]
    return table(["Work", "stagelm, s", "TRL, s", "Ratio"], [row])


def run(setup: Setup) -> str:
    return f"{_scale(setup)}\n\n{_against_trl(setup)}"
