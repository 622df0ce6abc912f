"""How soon the recipes that train from scratch get there. Each time is that of the whole process."""

import json
from pathlib import Path

from benchmarks.harness import Setup, call, fit, metrics_of, report, table


def small_gpt(train: str, valid: str) -> None:
    """The settings of nanoGPT's CPU recipe, in a plain loop: 2,000 steps of 12 windows of 64 characters, in fp32."""
    import torch
    from torch import nn
    from torch.nn import functional

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norms = nn.ModuleList(nn.LayerNorm(128, bias=False) for _ in range(2))
            shapes = [(128, 384), (128, 128), (128, 512), (512, 128)]
            self.layers = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes)
            for layer, deviation in zip(self.layers, [0.02, 0.02 / 8**0.5] * 2, strict=True):
                nn.init.normal_(layer.weight, std=deviation)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            heads = self.layers[0](self.norms[0](x)).unflatten(2, (3, 4, 32)).permute(2, 0, 3, 1, 4)
            x = x + self.layers[1](
                functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            )
            return x + self.layers[3](functional.gelu(self.layers[2](self.norms[1](x))))

    texts = [Path(path).read_bytes() for path in (train, valid)]
    ids = {byte: i for i, byte in enumerate(sorted(set(b"".join(texts))))}
    windows, held_out = (torch.tensor([ids[byte] for byte in text]).unfold(0, 65, 1) for text in texts)
    torch.manual_seed(0)
    tokens, positions = (nn.Parameter(0.02 * torch.randn(count, 128)) for count in (len(ids), 64))
    body = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(128, bias=False))

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        logits = body(functional.embedding(rows[:, :-1], tokens) + positions) @ tokens.T
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    weights = [tokens, positions, *body.parameters()]
    groups = [{"params": [w for w in weights if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, schedules = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99)), torch.optim.lr_scheduler
    parts = [schedules.LinearLR(optimizer, 0.01, total_iters=100), schedules.CosineAnnealingLR(optimizer, 1900, 1e-4)]
    schedule = schedules.SequentialLR(optimizer, parts, [100])
    for _ in range(2000):
        optimizer.zero_grad()
        loss_of(windows[torch.randint(len(windows), (12,))]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        report(loss=sum(float(loss_of(rows)) * len(rows) for rows in held_out[::64].split(64)) / len(held_out[::64]))


def _shakespeare(setup: Setup) -> list[list[str]]:
    text = (setup.data / "shakespeare/input.txt").read_text(encoding="utf-8")
    train, valid, cut = setup.scratch / "train.txt", setup.scratch / "valid.txt", len(text) * 9 // 10
    train.write_text(text[:cut], encoding="utf-8")
    valid.write_text(text[cut:], encoding="utf-8")
    plain = call(setup, small_gpt, train=train, valid=valid)
    rows = [["nanoGPT's settings", f"{plain.report['loss']:.3f} nats a character", f"{plain.seconds:.0f}"]]
    run_dir = setup.scratch / "shakespeare"
    measured = fit(setup, "shakespeare", "--data.train", train, "--data.valid", valid, run_dir=run_dir)
    last = json.loads((run_dir / "history.json").read_text())[-1]
    return [*rows, ["shakespeare", f"{last['valid_loss']:.3f} nats a character", f"{measured.seconds:.0f}"]]


def _scan(setup: Setup) -> list[list[str]]:
    files = ["--data.train", setup.data / "scan/train.jsonl", "--data.test", setup.data / "scan/test.jsonl"]
    runs = {recipe: fit(setup, recipe, *files) for recipe in ("scan", "tiny")}
    return [[name, f"{metrics_of(ran)['exact_match']} exact match", f"{ran.seconds:.0f}"] for name, ran in runs.items()]


def run(setup: Setup) -> str:
    cases = {"scan": _scan, "shakespeare": _shakespeare}
    return table(["Recipe", "Result", "Seconds"], [row for name in setup.cases or cases for row in cases[name](setup)])
