"""Tokens a second beside a plain Transformers loop, on the same rows, each side in a process of its own."""

import json
import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.device.fits import fit
from benchmarks.harness import Setup, call, report, table
from stagelm import hardware
from stagelm.datamodules import SupervisedData
from stagelm.encoding.training import train_hybrid
from stagelm.kernels.matmul import matmul
from stagelm.lightning_modules import LoraLM, TinyLM

_FIRST_LETTER = 0x20000  # a range of ideographs, each of which becomes one token


@dataclass(frozen=True)
class Case:
    title: str
    is_lora: bool
    hidden: int
    layers: int
    intermediate: int
    vocabulary: int = 32_000


@dataclass(frozen=True)
class Work:
    batch_size: int
    longest: int  # a row has from half as many tokens to that many
    rounds: int
    steps: int  # in each round; the host waits for the device only between rounds


CASES = (Case("from scratch", False, 768, 10, 2048), Case("LoRA", True, 2048, 16, 7168))
SMALL_CASES = (Case("from scratch", False, 128, 2, 256, 1000), Case("LoRA", True, 128, 2, 256, 1000))


class _Clock(Callback):
    def __init__(self, device: torch.device, steps: int) -> None:
        self._device, self._steps, self._step, self._times = device, steps, 0, list[float]()

    def on_train_batch_end(self, *_: Any) -> None:
        self._step += 1
        if self._step % self._steps == 0:
            torch.get_device_module(self._device).synchronize()
            self._times.append(time.perf_counter())

    def report(self) -> None:
        """The median round, since the first ones compile kernels."""
        seconds = statistics.median(later - earlier for earlier, later in pairwise(self._times)) / self._steps
        on_cuda = self._device.type == "cuda"
        report(
            seconds=seconds, bytes=torch.cuda.max_memory_allocated() if on_cuda else hardware.peak_bytes(self._device)
        )


def ours(folder: str, is_lora: bool, device: str, precision: str, work: dict[str, int]) -> None:
    hardware.keep_freed_memory()
    config, clock = LlamaConfig.from_pretrained(folder), _Clock(torch.device(device), work["steps"])
    shape = {"hidden_size": config.hidden_size, "num_layers": config.num_hidden_layers}
    shape |= {"num_heads": config.num_attention_heads, "intermediate_size": config.intermediate_size}
    data = SupervisedData(
        f"{folder}/rows.jsonl", epochs=1, lr=1e-4, holdout=0, batch_size=work["batch_size"], max_length=2048
    )
    module = LoraLM(folder, lora_dropout=0.0) if is_lora else TinyLM(folder, **shape)
    fit(lambda: (module, data), torch.device(device), clock, precision=precision)
    clock.report()


def plain(folder: str, is_lora: bool, device: str, precision: str, work: dict[str, int]) -> None:
    place, tokenizer = torch.device(device), AutoTokenizer.from_pretrained(folder)
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=(is_lora and dtype) or torch.float32).train()
    model = (
        get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")) if is_lora else model
    ).to(place)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=place.type != "mps")
    scaler, clock = torch.amp.GradScaler(place.type, enabled=dtype == torch.float16), _Clock(place, work["steps"])
    rows = [json.loads(line) for line in Path(folder, "rows.jsonl").read_text(encoding="utf-8").splitlines()]
    texts = [f"<|user|>{row['prompt']}<|assistant|>{row['answer']}</s>" for row in rows]
    for start in range(0, len(texts), work["batch_size"]):
        batch = tokenizer(texts[start : start + work["batch_size"]], padding=True, return_tensors="pt")
        is_answer = (batch.input_ids == tokenizer.convert_tokens_to_ids("<|assistant|>")).cumsum(1).cumsum(1) > 1
        batch["labels"] = batch.input_ids.masked_fill(~(is_answer & batch.attention_mask.bool()), -100)
        with torch.autocast(place.type, dtype, enabled=dtype is not None):
            loss = model(**batch.to(place), use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        clock.on_train_batch_end()
    clock.report()


def _prepare(folder: Path, case: Case, work: Work) -> tuple[int, float, float]:
    """Returns the parameters; and a step's mean tokens, and the operations of its linear layers."""
    letters = [chr(_FIRST_LETTER + i) for i in range(case.vocabulary - 265)]
    train_hybrid(["".join(letters)], case.vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": case.hidden, "num_hidden_layers": case.layers, "intermediate_size": case.intermediate}
    heads = {"num_attention_heads": case.hidden // 64, "num_key_value_heads": case.hidden // 64}
    config = LlamaConfig(vocab_size=case.vocabulary, **sizes, **heads, tie_word_embeddings=True, eos_token_id=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    draw, steps = random.Random(0), work.rounds * work.steps
    halves = [
        [draw.randint(work.longest // 4, work.longest // 2) for _ in range(2)] for _ in range(steps * work.batch_size)
    ]
    rows = [
        {key: "".join(draw.choices(letters, k=n)) for key, n in zip(("prompt", "answer"), lengths, strict=True)}
        for lengths in halves
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    tokens, labels = (
        sum(sum(lengths) + 4 for lengths in halves) / steps,
        sum(answer + 1 for _, answer in halves) / steps,
    )
    head = case.vocabulary * case.hidden
    operations = (4 if case.is_lora else 6) * (tokens * (model.num_parameters() - head) + labels * head)
    return model.num_parameters(), tokens, operations


def _matmul_peak(device: torch.device, precision: str) -> float:
    """Operations a second."""
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision, torch.float32)
    size, multiply = (1024, matmul) if device.type == "cpu" else (8192, torch.matmul)
    (a, b), times = torch.randn(2, size, size, device=device).to(dtype), []
    for _ in range(12):
        began = time.perf_counter()
        multiply(a, b)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def compare(setup: Setup, device: torch.device, precision: str, is_small: bool, faults: list[str]) -> str:
    """A small card gets smaller batches, since the plain loop has no other way to fit."""
    gigabytes = hardware.free_bytes(device) / 1e9
    work = Work(8 if gigabytes > 35 else 2, 1024, 10, 5) if device.type == "cuda" else Work(4, 128, 4, 1)
    peak, rows = _matmul_peak(device, precision), []
    for case in SMALL_CASES if is_small else CASES:
        folder = setup.scratch / case.title
        parameters, tokens, operations = _prepare(folder, case, work)
        for side, function in (("stagelm", ours), ("plain loop", plain)):
            options = {"is_lora": case.is_lora, "device": str(device), "precision": precision, "work": vars(work)}
            done = call(setup, function, folder=folder, **options)
            measured = done.report
            faults += [line for line in done.output.splitlines() if "FlexAttention is not used" in line]
            speed = f"{tokens / measured['seconds']:,.0f}", f"{operations / measured['seconds'] / peak:.0%}"
            rows.append([f"{parameters / 1e6:,.1f}M, {case.title}", side, *speed, f"{measured['bytes'] / 1e9:.1f}"])
    title = f"{work.batch_size} rows of up to {work.longest:,} tokens, {precision}"
    return table([title, "", "Tokens a second", "Of matmul peak", "Peak GB"], rows)
