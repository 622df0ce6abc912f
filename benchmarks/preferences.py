"""DPO on SmolLM2-135M-Instruct against TRL's DPOTrainer, with the reference's pass on both sides."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import SMOL, Measured, Setup, call, fit, report, spread, table

_PAIRS, _BATCH = 64, 8
_ROWS = (2, 1)  # in a micro-batch of TRL. More are slower; SDPA and precompute_ref_log_probs make it no faster.


def _as_messages(row: dict[str, str]) -> dict[str, Any]:
    prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    answers = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": prompt}]} | answers


def train_with_trl(path: str, bf16: bool, rows: int) -> None:
    """The clock runs from when the model is loaded. `rows` is the size of the micro-batches of each step."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(
        str(Path(path).parent / "trl"),
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=_BATCH // rows,
        num_train_epochs=1,
        learning_rate=2e-4,
        gradient_checkpointing=False,
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    dtype, tokenizer = torch.bfloat16 if bf16 else torch.float32, AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype, attn_implementation="eager")
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    dataset = Dataset.from_list([_as_messages(json.loads(line)) for line in Path(path).read_text().splitlines()])
    began = time.perf_counter()
    DPOTrainer(model, args=config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora).train()
    report(seconds=time.perf_counter() - began)


def run(setup: Setup) -> str:
    rows = [json.loads(line) for line in (setup.data / "preferences/train.jsonl").read_text().splitlines()]
    path, lines = setup.scratch / "pairs.jsonl", []
    path.write_text(
        "".join(json.dumps(row) + "\n" for row in [r for r in rows if r["chosen"] != r["rejected"]][:_PAIRS])
    )
    for name, _, bf16 in setup.runs({f"an epoch of {_PAIRS} pairs": None}):
        flags = [f"--model.base={SMOL}", f"--data.train={path}", "--data.holdout=0", "--data.epochs=1"]
        flags += ["--model.sft_weight=0", "--data.lr=5e-4"]
        flags += [f"--data.batch_size={_BATCH}", f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}"]
        ours, theirs, sizes = [], {rows: list[Measured]() for rows in _ROWS}, list(_ROWS)
        for number in range(setup.rounds):  # the first tries each size, and the rest keep the fastest
            ours.append(
                fit(setup, "dpo", *flags, f"--data.cache_dir={setup.scratch / f'{name}{number}'}", probe="Training")
            )
            for size in sizes:
                theirs[size].append(call(setup, train_with_trl, path=path, bf16=bf16, rows=size))
            sizes = [min(sizes, key=lambda size: theirs[size][0].report["seconds"])]
        for size, measured in theirs.items():
            seconds = [[ran.report["seconds"] for ran in side] for side in (ours, measured)]
            ratios = [b / a for a, b in zip(*seconds, strict=False)]
            peaks = " / ".join(f"{max(ran.peak_gb for ran in side):.1f}" for side in (ours, measured))
            share = statistics.median(sum(ran.report["matmul_seconds"]) / ran.report["seconds"] for ran in ours)
            lines.append([name, size, *map(spread, seconds), spread(ratios), peaks, f"{share:.0%}"])
    return table(
        [
            "Work",
            "Pairs in TRL's micro-batch",
            "stagelm, s",
            "TRL, s",
            "Ratio",
            "Peak GB, ours / theirs",
            "Of matmul peak",
        ],
        lines,
    )
