"""TinyLM through `stagelm fit`, against a plain loop on the same model, tokens and batches."""

import json
import time
from pathlib import Path

from benchmarks.harness import Measured, Setup, call, fit, report, speed_table, step_seconds

_SIZES = {"vocab_size": 868, "hidden_size": 288, "num_layers": 6, "num_heads": 9, "intermediate_size": 608}
_MODEL = [f"--model.{name}={size}" for name, size in _SIZES.items()]
_MODEL += ["--model.tokenizer=hybrid", "--data.batch_size=64", "--data.lr=8e-4"]
_LONGER = 10


def plain_loop(folder: str, bf16: bool) -> None:
    """Padded rows, SDPA, autocast and foreach AdamW."""
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), attn_implementation="sdpa").train()
    optimizer = torch.optim.AdamW(model.parameters(), 8e-4, (0.9, 0.95), weight_decay=0.04, foreach=True)
    times = []
    for rows in json.loads(Path(folder, "batches.json").read_text()):
        tokens = pad_sequence([torch.tensor(ids) for ids, _ in rows], batch_first=True)
        mask = pad_sequence([torch.tensor(mask) for _, mask in rows], batch_first=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):  # padding is on the right, so it needs no mask
            loss = model(tokens, labels=tokens.masked_fill(~mask, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    report(times=times)


def _pair(setup: Setup, flags: list[str], steps: int, bf16: bool) -> tuple[Measured, Measured]:
    """Our step is timed from outside: by how much longer the whole command takes for many more steps."""
    flags = [*_MODEL, *flags, f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}", "--verdict.rows=0"]
    flags += ["--trainer.accelerator=cpu", "--data.epochs=10"]
    probed = fit(setup, "tiny", *flags, f"--trainer.max_steps={steps}", probe="Steps", keep_in=setup.scratch)
    short, long = (fit(setup, "tiny", *flags, f"--trainer.max_steps={n}") for n in (steps, steps * _LONGER))
    theirs = call(setup, plain_loop, folder=setup.scratch, bf16=bf16)
    probed.report["step"] = (long.seconds - short.seconds) / (steps * _LONGER - steps)
    theirs.report["step"] = step_seconds(theirs)
    return probed, theirs


def run(setup: Setup) -> str:
    scan = [f"--data.train={setup.data}/scan/train.jsonl", "--model.tokenizer=bpe", "--model.whitespace_only=true"]

    def text(context: int, rows: int) -> list[str]:
        """Full windows with no prefix in common, where a tree saves nothing."""
        return [
            f"--data.train={setup.data}/shakespeare/input.txt",
            f"--data.max_length={context}",
            f"--data.batch_size={rows}",
        ]

    cases = {  # with the steps to time in fp32
        "SCAN, batch 64": (scan, 12),
        "context 512, batch 4": (text(512, 4), 12),
        "context 2,048, batch 1": (text(2048, 1), 8),
        "context 2,048, batch 2": (text(2048, 2), 6),
        "context 2,048, batch 4": (text(2048, 4), 4),
    }
    results = {
        name: [_pair(setup, flags, steps * (2 if bf16 else 1), bf16) for _ in range(setup.rounds)]
        for name, (flags, steps), bf16 in setup.runs(cases)
    }
    return speed_table("Plain loop", results, lambda side: side.report["step"])
