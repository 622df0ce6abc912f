"""LoRA on SmolLM2-135M-Instruct through `stagelm fit`, against TRL's SFTTrainer on the same tokens and batches."""

import csv
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import SMOL, Measured, Setup, call, fit, report, speed_table, step_seconds
from stagelm.hardware import has_native_bf16

_RATE, _DROPOUT = 3e-4, 0.0  # dropout slows TRL far more than us
_CONSTANT_RATE = [f"--warmup_cosine.{name}" for name in ("min_warmup_steps=0", "warmup_share=0", "final_share=1")]
# Four rows or more, and activation checkpointing, are slower still: they pad more, and fall out of the CPU's cache.
_TUNINGS = [{"attention": "eager", "rows": 1}, *({"attention": "sdpa", "rows": rows} for rows in (1, 2))]


def train_with_trl(folder: str, bf16: bool, steps: int, attention: str, rows: int) -> None:
    """`rows` is the size of the micro-batches in which each of our batches is accumulated."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    batches = json.loads(Path(folder, "batches.json").read_text())[:steps]
    examples = [{"input_ids": ids, "completion_mask": list(map(int, mask))} for batch in batches for ids, mask in batch]
    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    config = SFTConfig(
        folder,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=len(batches[0]) // rows,
        train_sampling_strategy="sequential",
        max_steps=steps,
        learning_rate=_RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        completion_only_loss=True,
        gradient_checkpointing=False,
        bf16=bf16,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype, attn_implementation=attention)
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=_DROPOUT, target_modules="all-linear")
    trainer = SFTTrainer(
        model, config, train_dataset=Dataset.from_list(examples), peft_config=lora, callbacks=[Clock()]
    )
    trainer.train()
    report(times=times, losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def _banking(setup: Setup) -> Path:
    with (setup.data / "banking77/train.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    system = "Name the customer's intent, out of: " + ", ".join(sorted({row["category"] for row in rows}))
    made = ({"system": system, "prompt": row["text"], "answer": row["category"]} for row in rows)
    path = setup.scratch / "banking.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in made))
    return path


def _pairs(setup: Setup, data: Path, size: int, steps: int, bf16: bool) -> dict[str, list[tuple[Measured, Measured]]]:
    """By our dtype. The first round tries each of TRL's tunings on two steps, and all keep the fastest."""
    flags = ["--model.base", SMOL, "--data.train", data, f"--data.batch_size={size}", f"--data.lr={_RATE}"]
    flags += [f"--model.lora_dropout={_DROPOUT}", f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}"]
    flags += [*_CONSTANT_RATE, f"--trainer.max_steps={steps}", "--data.holdout=0", "--sample_answers.count=0"]
    trl, fastest = partial(call, setup, train_with_trl, folder=setup.scratch, bf16=bf16), None
    pairs = {dtype: [] for dtype in (["auto", "int8"] if bf16 or not has_native_bf16("cpu") else ["auto"])}
    for _ in range(setup.rounds):
        ours = [
            fit(setup, "lora", *flags, "--model.dtype", dtype, probe="Steps", keep_in=setup.scratch) for dtype in pairs
        ]
        fastest = fastest or min(_TUNINGS, key=lambda tuning: step_seconds(trl(steps=2, **tuning)))
        theirs = trl(steps=steps, **fastest)
        theirs.report["tuning"] = fastest
        for rounds, ran in zip(pairs.values(), ours, strict=True):
            rounds.append((ran, theirs))
    return pairs


def run(setup: Setup) -> str:
    cases = {
        "GSM8K, batch 8": (setup.data / "gsm8k/train.jsonl", 8, 8),
        "Banking77, batch 16": (_banking(setup), 16, 2),
    }
    results = {
        f"{name}, base in int8" if dtype == "int8" else name: pairs
        for name, (data, size, steps), bf16 in setup.runs(cases)
        for dtype, pairs in _pairs(setup, data, size, steps, bf16).items()
    }
    lines = [speed_table("TRL", results, step_seconds), ""]
    for name, [pair, *_] in results.items():
        ours, theirs = (" ".join(f"{loss:.3f}" for loss in side.report["losses"]) for side in pair)
        lines.append(f"{name}: our losses {ours}; TRL's {theirs}, with {pair[1].report['tuning']}")
    return "\n".join(lines)
