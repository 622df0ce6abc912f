"""Transformers and PEFT folders."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from stagelm import files, result
from stagelm.backbones import loading
from stagelm.decisions.readout import READOUT_FILE


def copy(folder: Path, output: Path) -> None:
    with files.atomic(output) as partial:
        shutil.copytree(folder, partial)


def merge(folder: Path, output: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
    """The adapter is folded in at fp32, whatever type the sum is then stored in."""
    model = result.load_model(folder, "cpu", trust_remote_code)
    loading.cast(model, model.parameters(), dtype)
    tokenizer, record = result.load_tokenizer(folder, trust_remote_code), result.read_record(folder)
    extras: list[Callable[[Path], object]] = [result.adapter_of(folder, trust_remote_code).save_processor]
    if "decider" in record:
        extras.append(lambda partial: shutil.copy(folder / READOUT_FILE, partial))
    result.save(output, model, tokenizer, record, *extras)
