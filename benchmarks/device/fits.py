"""Each module with random weights on made-up rows, and a way to fit it on any device."""

import random
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.amp import GradScaler
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from stagelm.datamodules import DecisionData, PreferenceData, PromptData, SupervisedData
from stagelm.encoding.training import train_hybrid
from stagelm.lightning_modules import GRPO, Decider, Distiller, Eagle3Draft, LoraLM, PreferenceLM, TinyLM
from stagelm.rollouts import Sample

BATCH_SIZE = 8

_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "initializer_range": 0.1}
_TOKENS = {"vocab_size": 265, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


def even_tokens(sample: Sample) -> float:
    return sum(map(sample.tokens[-sample.response_length :].__contains__, range(0, 265, 2)))


def save_bases(folder: Path) -> None:
    decoder = {"num_hidden_layers": 2, "num_key_value_heads": 2}
    for seed, (name, family, more) in enumerate(
        [
            ("llama", "llama", decoder),
            ("teacher", "llama", decoder | {"num_hidden_layers": 3}),
            ("gemma2", "gemma2", decoder | {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 2.0}),
            ("bert", "bert", {"num_hidden_layers": 2}),
        ]
    ):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(family, **_SHAPE, **_TOKENS, **more)
        (AutoModel if family == "bert" else AutoModelForCausalLM).from_config(config).save_pretrained(folder / name)
        train_hybrid([], 265).save_pretrained(folder / name)


def _made_up(count: int, longest: int) -> list[tuple[str, str, str]]:
    draw = random.Random(0)

    def text() -> str:
        return "".join(draw.choices("abcdef ", k=draw.randint(longest // 4, longest))) + "."

    return [(f"Say: {text()}", text(), text()) for _ in range(count)]


def made_up_pairs(count: int, longest: int = 16) -> list[dict[str, str]]:
    return [{"prompt": prompt, "answer": answer} for prompt, answer, _ in _made_up(count, longest)]


def modules(folder: Path, steps: int, longest: int = 16) -> dict[str, Callable[[], tuple[Any, Any]]]:
    """What makes each module and its data. With SGD, since Adam would blow up the rounding of a small gradient."""
    count, base = (steps + 1) * BATCH_SIZE, str(folder / "llama")
    drawn, pairs = _made_up(count, longest), made_up_pairs(count, longest)
    sides = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in drawn]
    table = [{"text": prompt, "label": "xyz"[i % 3]} for i, (prompt, _, _) in enumerate(drawn)]
    data: dict[str, Any] = {
        "epochs": 1,
        "lr": 0.05,
        "batch_size": BATCH_SIZE,
        "max_length": 4 * longest + 100,
    }

    def split(kind: Any, rows: list[dict[str, str]]) -> Any:
        return kind(rows[BATCH_SIZE:], rows[:BATCH_SIZE], **data)

    sgd: dict[str, Any] = {"optimizer": torch.optim.SGD}
    lora, policy = sgd | {"lora_dropout": 0.0}, sgd | {"group_size": 2, "max_new_tokens": 6}
    tiny = {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "intermediate_size": 96}
    return {
        "TinyLM": lambda: (TinyLM(base, **tiny, **sgd), split(SupervisedData, pairs)),
        "LoraLM": lambda: (LoraLM(base, **lora), split(SupervisedData, pairs)),
        "LoraLM, Gemma 2": lambda: (LoraLM(str(folder / "gemma2"), **lora), split(SupervisedData, pairs)),
        **{
            f"LoraLM, {dtype}": lambda dtype=dtype: (LoraLM(base, dtype=dtype, **lora), split(SupervisedData, pairs))
            for dtype in (("int8", "nf4") if find_spec("bitsandbytes") else ("int8",))
        },
        "PreferenceLM": lambda: (PreferenceLM(base, **lora), split(PreferenceData, sides)),
        "PreferenceLM, KTO": lambda: (PreferenceLM(base, "kto", **lora), split(PreferenceData, sides)),
        "Decider": lambda: (Decider(base, **lora), split(DecisionData, table)),
        "Decider, encoder": lambda: (Decider(str(folder / "bert"), **lora), split(DecisionData, table)),
        "Eagle3Draft": lambda: (
            Eagle3Draft(str(folder / "teacher"), target_layers=[0, 1, 2], **sgd),
            split(SupervisedData, pairs),
        ),
        "GRPO": lambda: (
            GRPO(base, rewards=f"{__name__}:even_tokens", kl_weight=0.1, **policy),
            split(PromptData, pairs),
        ),
        "Distiller": lambda: (Distiller(base, str(folder / "teacher"), **policy), split(PromptData, pairs)),
    }


def fit(
    make: Callable[[], tuple[Any, Any]], device: torch.device, *callbacks: Callback, resumed: Any = None, **options: Any
) -> Trainer:
    seed_everything(0, verbose=False)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    place = {"accelerator": device.type, "devices": 1, "strategy": SingleDeviceStrategy(device)}
    if options.get("precision") == "16-mixed":  # the usual scale begins too high, and its first steps are skipped
        options |= {"precision": None, "plugins": MixedPrecision("16-mixed", device.type, GradScaler(device.type, 256))}
    limits = {"max_epochs": -1, "num_sanity_val_steps": 0}
    trainer = Trainer(**place, **quiet | limits | options, callbacks=list(callbacks))
    module, data = make()
    trainer.fit(module, datamodule=data, ckpt_path=resumed)
    return trainer
