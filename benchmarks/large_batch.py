"""The memory of one LoRA step on a Llama of 1.5B random weights, with 32 rows of 512 tokens."""

import json
import random
import string

from benchmarks.harness import UNPACKED, Setup, call, fit, table

_ROWS, _LENGTH = 32, 512


def save_llama(folder: str) -> None:
    """The shape of Llama 3.2 1B, with twenty blocks in place of sixteen."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from stagelm.encoding.training import train_bpe

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 20, "vocab_size": 128_256}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    draws = 0.02 * torch.randn(2048 * 8192, dtype=torch.bfloat16)  # used again and again, to save minutes
    for weight in model.requires_grad_(False).parameters():
        for part in weight.view(-1).split(len(draws)):
            part.copy_(draws[: len(part)].roll(random.randrange(len(part))) + (weight.ndim == 1))
    model.save_pretrained(folder)
    train_bpe([], 265).save_pretrained(folder)


def run(setup: Setup) -> str:
    base, train, draw = setup.scratch / "base", setup.scratch / "train.jsonl", random.Random(0)
    call(setup, save_llama, folder=base)
    texts = ("".join(draw.choices(string.ascii_letters, k=_LENGTH - 2)) for _ in range(_ROWS))
    train.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    flags = ["--model.base", base, "--data.train", train, f"--data.batch_size={_ROWS}", f"--data.max_length={_LENGTH}"]
    rows = []
    for dtype in setup.cases or (UNPACKED, "int8"):
        run_dir = setup.scratch / dtype
        measured = fit(
            setup, "lora", *flags, "--data.epochs=1", "--data.holdout=0", "--model.dtype", dtype, run_dir=run_dir
        )
        [record] = json.loads((run_dir / "history.json").read_text())
        rows.append([dtype, f"{record['processed_tokens']:,}", f"{record['seconds']:.0f}", f"{measured.peak_gb:.1f}"])
    return table(["dtype", "Tokens", "Seconds", "Peak GB"], rows)
