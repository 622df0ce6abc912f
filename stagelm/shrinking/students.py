"""The shapes that are tried, and the model of one of them as it is before any training."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stagelm.decisions.readout import READOUT_FILE
from stagelm.models import folders
from stagelm.models.cards import public_name
from stagelm.models.lineage import with_lineage
from stagelm.models.source import ModelSource
from stagelm.models.stopping import as_ids
from stagelm.models.weights import merged
from stagelm.shrinking import pruning, vocabulary

# Shares of the layers and of the MLPs' width, from the largest.
_OF_AN_ENCODER = ((1, 1), (1, 1 / 2), (2 / 3, 1 / 2), (1 / 2, 1 / 2), (1 / 3, 1 / 2), (1 / 6, 1 / 2), (1 / 12, 1 / 6))
# A decoder can spare most of its MLPs, but few layers: it copies from the prompt by attention across several of them.
_OF_A_DECODER = ((1, 1), (1, 2 / 3), (1, 0.45), (1, 3 / 8), (1, 1 / 4), (0.9, 1 / 6), (1 / 2, 1 / 8))
_STEP = 64  # of a width, which suits the blocks of quantised types
_GENERAL_TOKENS = 1000


@dataclass(frozen=True)
class Shape:
    layers: int
    mlp_width: int | None


def shapes_for(model: Any) -> list[Shape]:
    """From the largest, which is the model's own. Each has a trimmed vocabulary."""
    layers, width = len(pruning.blocks_of(model)[1]), pruning.mlp_width(model)

    def shape(of_layers: float, of_width: float) -> Shape:
        narrowed = width and min(max(math.ceil(of_width * width / _STEP), 1) * _STEP, width)
        return Shape(max(round(of_layers * layers), 1), narrowed)

    return list(dict.fromkeys(shape(*shares) for shares in (_OF_A_DECODER if model.can_generate() else _OF_AN_ENCODER)))


def save_trimmed(teacher: ModelSource, rows_with: Mapping[int, int], folder: Path) -> None:
    """`rows_with` counts the rows with each token.

    A decoder loses those of a single row too. It will have to copy new words piece by piece, and learns that on these.
    """
    model, tokenizer = merged(teacher), teacher.tokenizer
    stops = model.generation_config.eos_token_id if model.can_generate() else None
    used = {token for token, rows in rows_with.items() if rows > 1 or not model.can_generate()}
    kept = vocabulary.kept_ids(tokenizer, used | as_ids(stops), _GENERAL_TOKENS)
    with folders.writing(folder, _record_of(teacher)) as partial:
        _save(pruning.with_tokens(model, kept), teacher, partial)
        vocabulary.save_trimmed(tokenizer, kept, partial)


def save_pruned(parent: ModelSource, shape: Shape, texts: Sequence[Sequence[int]], folder: Path) -> None:
    """`texts` are some of the task's, in the parent's tokens."""
    model, samples = merged(parent), [torch.tensor(text) for text in texts]
    if shape.layers < len(pruning.blocks_of(model)[1]):
        if model.can_generate():
            model = pruning.with_layers(
                model, sorted(pruning.influences(model, samples).topk(shape.layers).indices.tolist())
            )
        else:
            model = pruning.with_layers(model, range(shape.layers))
    if shape.mlp_width and shape.mlp_width != pruning.mlp_width(model):
        model = pruning.with_mlp_width(model, shape.mlp_width, samples)
    with folders.writing(folder, _record_of(parent)) as partial:
        _save(model, parent, partial)
        parent.tokenizer.save_pretrained(partial)


def _record_of(parent: ModelSource) -> folders.Record:
    """It stands by itself, so that nothing looks for the base that its weights no longer fit."""
    record = with_lineage(parent.record, parent.base if parent.lora_folder else None)
    teacher = record.get("distilled_from") or public_name(str(parent.folder))
    left_out = ("format", "stagelm", "checksums", "base", "base_fingerprint", "revision", "reference")
    return {key: value for key, value in record.items() if key not in left_out} | {
        "origin": "pruned",
        "distilled_from": teacher,
    }


def _save(model: Any, parent: ModelSource, folder: Path) -> None:
    assert parent.folder
    folders.save_pretrained(folder, model, None)
    if "decider" in parent.record:
        shutil.copyfile(parent.folder / READOUT_FILE, folder / READOUT_FILE)
