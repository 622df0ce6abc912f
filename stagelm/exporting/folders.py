"""Transformers and PEFT folders."""

import logging
import shutil
from pathlib import Path

import torch

from stagelm import files
from stagelm.decisions.readout import READOUT_FILE
from stagelm.exporting.base_files import BaseFiles
from stagelm.models import checksums, dtypes, folders, weights
from stagelm.models.bases import MissingBaseError
from stagelm.models.folders import LORA_BASE, LORA_CONFIG
from stagelm.models.source import ModelSource

log = logging.getLogger(__name__)


def copy(source: ModelSource, output: Path) -> None:
    """An adapter's copy names its base where that is now, since PEFT would not look for it."""
    assert source.folder
    checksums.verify(source.folder, weights=True)
    config, place = {}, {}
    if source.lora_folder:
        config = files.read_json(source.lora_folder / LORA_CONFIG, "object")
        try:
            place = {LORA_BASE: source.base.name, "revision": source.base.revision}
        except MissingBaseError as error:
            log.warning(f"The copy cannot be used as it is. {error}")
    with files.atomic(output) as partial:
        shutil.copytree(source.folder, partial)
        if config | place != config:
            files.write_json(partial / LORA_CONFIG, config | place)
            if "checksums" in source.record:
                source.record["checksums"][LORA_CONFIG] = files.sha256(partial / LORA_CONFIG)
                folders.write_record(partial, source.record)


def merge(source: ModelSource, output: Path, dtype: torch.dtype) -> None:
    """The adapter is folded in at fp32, whatever type the sum is then stored in."""
    assert source.folder
    model = weights.for_inference(source, "cpu")
    dtypes.cast(model, model.parameters(), dtype)
    with folders.writing(output, source.record) as partial:
        source.adapter.save_processor(partial)
        if "decider" in source.record:  # which no other program runs
            folders.save_pretrained(partial, model, source.tokenizer)
            shutil.copy(source.folder / READOUT_FILE, partial)
            return
        base = BaseFiles(source, model)
        unused = {name: weight.to(dtype) for name, weight in base.unused_weights().items()}
        folders.save_pretrained(partial, model, source.tokenizer, state_dict=model.state_dict() | unused)
        base.put_into(partial)
