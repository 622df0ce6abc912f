"""Transformers and PEFT folders."""

import shutil
from pathlib import Path

import torch

from stagelm import files
from stagelm.backbones import loading
from stagelm.decisions.readout import READOUT_FILE
from stagelm.models import folders
from stagelm.models.source import ModelSource


def copy(folder: Path, output: Path) -> None:
    with files.atomic(output) as partial:
        shutil.copytree(folder, partial)


def merge(folder: Path, output: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
    """The adapter is folded in at fp32, whatever type the sum is then stored in."""
    source = ModelSource(folder, trust_remote_code=trust_remote_code)
    model = source.load_for_inference("cpu")
    loading.cast(model, model.parameters(), dtype)
    with folders.writing(output, source.record) as partial:
        source.adapter.save_processor(partial)
        folders.save_pretrained(partial, model, source.tokenizer)
        if "decider" in source.record:
            shutil.copy(folder / READOUT_FILE, partial)
