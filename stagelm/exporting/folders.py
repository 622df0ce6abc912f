"""Transformers and PEFT folders."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from stagelm import files, migrations
from stagelm.decisions.abstention import ABSTENTION_FILE
from stagelm.decisions.readout import READOUT_FILE
from stagelm.exporting import private_paths
from stagelm.exporting.base_files import BaseFiles
from stagelm.models import checksums, dtypes, folders, weights
from stagelm.models.bases import MissingBaseError, is_local
from stagelm.models.folders import CARD, LORA_BASE, LORA_CONFIG
from stagelm.models.lineage import with_lineage
from stagelm.models.source import ModelSource


@contextmanager
def _publishing(output: Path, record: folders.Record) -> Iterator[Path]:
    with folders.writing(output, private_paths.public_record(record)) as partial:
        yield partial
        private_paths.clear(partial)


def copy(source: ModelSource, output: Path) -> None:
    assert source.folder
    for are_weights in (False, True):
        checksums.verify(source.folder, are_weights, spare=True)
    record, base = source.record, None
    with suppress(MissingBaseError):
        base = source.base if source.lora_folder else None
    if base and record and not record.get("base_fingerprint") and (fingerprint := base.fingerprint()):
        record = record | {"base_fingerprint": fingerprint.text}
    with _publishing(output, with_lineage(record, base)) as partial:
        _copy_files(source.folder, partial, record)
        config = files.read_json(partial / LORA_CONFIG, "object") if source.lora_folder else {}
        if base and is_local(config.get(LORA_BASE) or "."):  # it may have another name by now
            files.write_json(partial / LORA_CONFIG, config | {LORA_BASE: base.name, "revision": base.revision})
        if (partial / CARD).exists():
            card = (partial / CARD).read_text(encoding="utf-8", errors="replace")
            (partial / CARD).unlink()
            if not (record and migrations.is_outdated_card(card)):
                public = private_paths.public_text(card, record or {"base": config.get(LORA_BASE)})
                files.write_text(partial / CARD, public)


def _copy_files(folder: Path, output: Path, record: folders.Record) -> None:
    """Without hidden ones, such as a clone's history. A link that training did not write may lead to any file."""
    for file in filter(Path.is_file, folder.rglob("*")):
        name = file.relative_to(folder)
        is_stray = "checksums" in record and file.is_symlink() and str(name) not in record["checksums"]
        if not (is_stray or str(name) == files.RECORD or any(part.startswith(".") for part in name.parts)):
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, output / name)


def merge(source: ModelSource, output: Path, dtype: torch.dtype) -> None:
    """The adapter is folded in at fp32, whatever type the sum is then stored in."""
    assert source.folder
    model = weights.for_inference(source, "cpu")
    dtypes.cast(model, model.parameters(), dtype)
    with _publishing(output, with_lineage(source.record, source.base if source.lora_folder else None)) as partial:
        source.adapter.save_processor(partial)
        if "decider" in source.record:  # which no other program runs
            folders.save_pretrained(partial, model, source.tokenizer)
            shutil.copy(source.folder / READOUT_FILE, partial)
            if (source.folder / ABSTENTION_FILE).exists():
                shutil.copy(source.folder / ABSTENTION_FILE, partial)
            return
        base = BaseFiles(source, model)
        unused = {name: weight.to(dtype) for name, weight in base.unused_weights().items()}
        folders.save_pretrained(partial, model, source.tokenizer, state_dict=model.state_dict() | unused)
        base.put_into(partial)
