"""Transformers and PEFT folders."""

import shutil
from pathlib import Path

import torch

from stagelm import files, result
from stagelm.backbones import loading


def copy(folder: Path, output: Path) -> None:
    with files.atomic(output) as partial:
        shutil.copytree(folder, partial)


def merge(folder: Path, output: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
    """The adapter is folded in at fp32, whatever type the sum is then stored in."""
    model = result.load_model(folder, "cpu", trust_remote_code)
    loading.cast(model, model.parameters(), dtype)
    result.save(output, model, result.load_tokenizer(folder, trust_remote_code), result.read_record(folder))
