"""TinyLM through `stagelm fit`, against a plain loop on the same model, tokens and batches."""

import json
import time
from pathlib import Path

from benchmarks.harness import Measured, Setup, call, fit, report, spread, table

_WARM_UP = 5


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


def step_seconds(measured: Measured) -> float:
    times = measured.report["times"][_WARM_UP - 1 :]
    return (times[-1] - times[0]) / (len(times) - 1)


def run(setup: Setup) -> str:
    flags = ["--data.train", setup.data / "scan/train.jsonl", "--model.tokenizer=bpe", "--model.whitespace_only=true"]
    flags += ["--trainer.precision=bf16-mixed", "--trainer.accelerator=cpu", "--trainer.max_steps=45"]
    pairs = []
    for _ in range(setup.rounds):
        ours = fit(setup, "tiny", *flags, probe="Steps", keep_in=setup.scratch)
        pairs.append((ours, call(setup, plain_loop, folder=setup.scratch, bf16=True)))
    row = [
        f"TinyLM, {pairs[0][0].report['parameters'] / 1e6:.1f}M, SCAN, batch 64",
        spread([1 / step_seconds(ours) for ours, _ in pairs], 2),
        spread([1 / step_seconds(plain) for _, plain in pairs], 2),
        spread([step_seconds(plain) / step_seconds(ours) for ours, plain in pairs]),
    ]
    return table(["Work", "stagelm, steps/s", "Plain loop, steps/s", "Ratio"], [row])
