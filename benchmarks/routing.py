"""GRPO on a tiny mixture of experts whose sampler has a perturbed router, with and without replay."""

import random
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import Setup, table
from stagelm.datamodules import PromptData
from stagelm.encoding.training import train_hybrid
from stagelm.lightning_modules import GRPO

_SHAPE = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}
_TOKENS = {"vocab_size": 265, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_DEVIATION = 0.1  # of the weights


class _Perturbed(GRPO):
    noise: float

    def sample_groups(self, *arguments: Any) -> Any:
        gates = [weight for name, weight in self.named_parameters() if name.endswith(".gate.weight")]
        exact, draw = [gate.data for gate in gates], torch.Generator().manual_seed(0)
        for gate in gates:
            gate.data = gate + self.noise * _DEVIATION * torch.randn(gate.shape, generator=draw)
        groups = super().sample_groups(*arguments)
        for gate, weight in zip(gates, exact, strict=True):
            gate.data = weight
        return groups


def gaps(folder: Path, noise: float) -> tuple[float, ...]:
    """`train/rollout_gap`, without and with replay. `noise` is relative to the routers' weights."""
    seed_everything(0, verbose=False)
    config = AutoConfig.for_model("qwen3_moe", **_SHAPE, **_EXPERTS, **_TOKENS, initializer_range=_DEVIATION)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    train_hybrid([], 265).save_pretrained(folder)
    rows = [{"prompt": "".join(random.choices("abcdef ", k=20))} for _ in range(8)]

    def gap(replay_routing: bool) -> float:
        module = _Perturbed(str(folder), rewards="regex:a", max_new_tokens=32, replay_routing=replay_routing)
        module.noise = noise
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        trainer = Trainer(max_steps=1, accelerator="cpu", **quiet)
        trainer.fit(module, datamodule=PromptData(rows, holdout=0))
        return float(trainer.callback_metrics["train/rollout_gap"])

    return gap(False), gap(True)


def run(setup: Setup) -> str:
    rows = [[f"{noise:.0%}", *(f"{gap:.1e}" for gap in gaps(setup.scratch, noise))] for noise in (0, 0.01, 0.05)]
    return table(["Noise in the sampler's router", "Gap of log-probs without replay", "With replay"], rows)
