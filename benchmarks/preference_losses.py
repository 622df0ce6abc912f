"""The five preference losses and their gradients against TRL's trainers, in fp32 and on the same tokens."""

import copy
import json
from typing import Any

import torch
from datasets import Dataset
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from benchmarks.harness import Setup, fit, table
from stagelm.datamodules import PreferenceData
from stagelm.lightning_modules import PreferenceLM

# For each: our settings, and TRL's classes and settings.
_CASES: dict[str, tuple[dict[str, Any], Any, Any, dict[str, Any]]] = {
    "dpo": ({}, DPOTrainer, DPOConfig, {}),
    "dpo with sft_weight": (
        {"sft_weight": 0.5},
        DPOTrainer,
        DPOConfig,
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
    ),
    "ipo": ({}, DPOTrainer, DPOConfig, {"loss_type": "ipo"}),
    "simpo": (
        {"label_smoothing": 0.1},
        CPOTrainer,
        CPOConfig,
        {"loss_type": "simpo", "cpo_alpha": 0, "label_smoothing": 0.1},
    ),
    "orpo": ({}, ORPOTrainer, ORPOConfig, {}),
    "kto": ({"sft_weight": 0, "undesirable_weight": 0.2}, KTOTrainer, KTOConfig, {"undesirable_weight": 0.2}),
}


class _LastStep(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, _: int) -> None:
        self.sides, self.metrics = batch.examples, dict(trainer.callback_metrics)

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        self.weights = copy.deepcopy(module.network.state_dict())
        self.gradients = {name: weight.grad.clone() for name, weight in module.network.named_parameters()}


def _padded(examples: Any, prefix: str = "") -> dict[str, Tensor]:
    ids, mask = ([torch.from_numpy(getattr(e, name)).long() for e in examples] for name in ("tokens", "loss_mask"))
    rows = {"input_ids": ids, "completion_mask": mask, "attention_mask": list(map(torch.ones_like, ids))}
    return {prefix + name: pad_sequence(tensors, batch_first=True) for name, tensors in rows.items()}


def _inputs(kind: Any, sides: Any) -> dict[str, Tensor]:
    if kind is DPOTrainer:
        return _padded([*sides[::2], *sides[1::2]])
    if kind is KTOTrainer:
        labels = {"label": torch.tensor([side.is_chosen for side in sides])}
        return _padded(sides) | _padded([side.mismatched for side in sides], "KL_") | labels
    inputs = _padded(sides[::2], "chosen_") | _padded(sides[1::2], "rejected_")
    for side in ("chosen", "rejected"):
        inputs[f"{side}_labels"] = inputs[f"{side}_input_ids"].masked_fill(
            inputs.pop(f"{side}_completion_mask") == 0, -100
        )
    return inputs


def run(setup: Setup) -> str:
    """The base is a small model, trained here. Each loss is taken at the third step, away from the reference."""
    path, base = setup.data / "preferences/train.jsonl", setup.scratch / "base"
    shape = ["--model.hidden_size=64", "--model.num_heads=4", "--model.num_layers=2", "--model.vocab_size=868"]
    fit(setup, "tiny", f"--data.train={path}", *shape, "--data.max_length=256", "--trainer.max_steps=20", run_dir=base)
    rows = [json.loads(line) for line in path.read_text().splitlines()[:8]]
    unused = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}] * 2)  # its loss is called directly
    lines = []
    for name, (ours, kind, config, theirs) in _CASES.items():
        seen, quiet = _LastStep(), dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
        module = PreferenceLM(str(base), name.split()[0], lr=1e-3, **{"sft_weight": 0} | ours)  # type: ignore[arg-type]
        Trainer(callbacks=[seen], **quiet).fit(
            module, datamodule=PreferenceData(rows, epochs=3, holdout=0, max_length=256)
        )
        model, start = (AutoModelForCausalLM.from_pretrained(base / "model") for _ in range(2))
        settings = config(
            str(setup.scratch), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **theirs
        )
        parts = {"ref_model": start} if kind in (DPOTrainer, KTOTrainer) else {}
        tokenizer = AutoTokenizer.from_pretrained(base / "model")
        trainer = kind(model=model, args=settings, train_dataset=unused, processing_class=tokenizer, **parts)
        model.load_state_dict(seen.weights)
        loss = trainer.compute_loss(trainer.model, _inputs(kind, seen.sides))
        loss.backward()
        gaps = [(weight.grad - seen.gradients[key]).abs().max() for key, weight in model.named_parameters()]
        largest = max(gradient.abs().max() for gradient in seen.gradients.values())
        lines.append(
            [name, f"{loss:.6f}", f"{abs(loss - seen.metrics['train/loss']):.1e}", f"{largest:.2g}", f"{max(gaps):.1e}"]
        )
    return table(
        ["Loss", "TRL's value", "Our difference", "Largest gradient", "Largest difference of a gradient"], lines
    )
