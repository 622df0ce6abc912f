"""The peak memory of full training in bf16-mixed: of one process, and of each of four ranks under FSDP."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, measure, table

_RANKS = 4
_TINY = {"hidden_size": 1024, "num_layers": 24, "num_heads": 16, "intermediate_size": 2752}
_SHAPES = {
    "llama": {"hidden_size": 960, "num_hidden_layers": 32, "num_attention_heads": 15, "num_key_value_heads": 5}
    | {"intermediate_size": 2560, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 1024, "n_layer": 24, "n_head": 16},
}
_CASES = {"TinyLM": None, "SmolLM2-360M's shape": "llama", "GPT-2 medium's shape": "gpt2"}


def save_base(family: str, folder: str) -> None:
    """With random weights, and a vocabulary of 49,152."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(family, **_SHAPES[family], **tokens)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _peaks(setup: Setup, run: Path, ranks: int, flags: list[str]) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    fit = ["-m", "stagelm", "fit", *flags, f"--run_dir={run}", f"--trainer.devices={ranks}"]
    fit += ["--trainer.strategy=fsdp"] if ranks > 1 else []
    with ThreadPoolExecutor(ranks) as pool:
        started = [pool.submit(measure, setup, *fit, env=meeting | {"LOCAL_RANK": str(n)}) for n in range(ranks)]
        return [rank.result().peak_gb for rank in started]


def run(setup: Setup) -> str:
    imports, rows = measure(setup, "-c", "import stagelm.cli.training").peak_gb, []
    lines = (setup.data / "scan/train.jsonl").read_text().splitlines(keepends=True)
    for name, part in (("train", lines[:12]), ("valid", lines[12:16])):
        (setup.scratch / f"{name}.jsonl").write_text("".join(part))
    for name, family in ((name, family) for name, family in _CASES.items() if name in (setup.cases or _CASES)):
        flags = ["--config=tiny", *(f"--model.{setting}={value}" for setting, value in _TINY.items())]
        if family:
            call(setup, save_base, family=family, folder=setup.scratch / family)
            flags = ["--config=lora", f"--model.base={setup.scratch / family}", "--model.lora_rank=0"]
        flags += [f"--data.{part}={setup.scratch / part}.jsonl" for part in ("train", "valid")]
        flags += ["--data.batch_size=4", "--data.epochs=1", "--trainer.precision=bf16-mixed"]
        flags += ["--verdict.rows=0", "--sample_answers.count=0"]
        folder = setup.scratch / "run"
        [alone] = _peaks(setup, folder, 1, flags)
        size = json.loads((folder / "model/stagelm.json").read_text())["parameters"]
        shutil.rmtree(folder)
        fresh, resumed = (_peaks(setup, folder, _RANKS, [*flags, f"--trainer.max_steps={n}"]) for n in (2, -1))
        shutil.rmtree(folder)
        shares = [
            ", ".join(f"{(peak - imports) / (alone - imports):.0%}" for peak in peaks) for peaks in (fresh, resumed)
        ]
        rows.append([name, f"{size / 1e6:.0f}M", f"{alone - imports:.2f}", *shares])
    return table(["Model", "Parameters", "One process, GB", "Each rank, fresh", "Resumed, to the end"], rows)
