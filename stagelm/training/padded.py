"""From the batches of a plain loader to examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig

from stagelm.batch import NO_LABEL, Example, Ids
from stagelm.errors import StagelmError

_EXPECTED = "A batch must be a dict of input_ids, labels and optionally attention_mask, each [rows, tokens]"
_NOT_TAKEN = ("position_ids", "cu_seq_lens", "pixel_values", "inputs_embeds", "shift_labels")  # how their names begin


def examples_of(batch: Any, config: PreTrainedConfig, needs_labels: bool) -> list[Example]:
    """As Transformers takes them: labels stand at their own tokens, not shifted, and -100 is none.

    Padding, on either side, is left out together with any labels that it has.
    """
    if not isinstance(batch, Mapping):
        raise StagelmError(f"{_EXPECTED}, but is a {type(batch).__name__}.")
    for name in ("input_ids", "labels") if needs_labels else ("input_ids",):
        if batch.get(name) is None:
            raise StagelmError(f"{_EXPECTED}, but has no {name} among its keys ({', '.join(map(str, batch))}).")
    for name in batch:
        if str(name).startswith(_NOT_TAKEN):
            raise StagelmError(f"{_EXPECTED}. Its {name} would go unused: give one sequence of text in each row.")
    inputs = _rows(batch, "input_ids")
    labels = _like(inputs, batch, "labels", NO_LABEL)
    masks = _like(inputs, batch, "attention_mask", 1)
    examples, vocab_size = [], config.get_text_config().vocab_size
    for number, (tokens, targets, mask) in enumerate(zip(inputs, labels, masks, strict=True), 1):
        if mask.max(initial=0) > 1:
            raise StagelmError("attention_mask must hold 0 and 1 alone: give one sequence in each row.")
        tokens, targets = tokens[mask != 0], targets[mask != 0]
        loss_mask = (targets != NO_LABEL) & (np.arange(len(tokens)) > 0)
        for name, ids in (("input_ids", tokens), ("labels", targets[loss_mask])):
            wrong = ids[(ids < 0) | (ids >= vocab_size)]
            if len(wrong):
                raise StagelmError(f"{name} holds {wrong[0]}, but the model's ids are from 0 to {vocab_size - 1}.")
        starts = np.flatnonzero(loss_mask[2:] & ~loss_mask[1:-1]) + 2  # of the answers that follow a prompt
        examples.append(Example(tokens, loss_mask, int(starts.max(initial=0)), "the batch", number, labels=targets))
    return examples


def _like(inputs: list[Ids], batch: Mapping[str, Any], name: str, default: int) -> list[Ids]:
    if batch.get(name) is None:
        return [np.full_like(row, default) for row in inputs]
    rows = _rows(batch, name)
    if list(map(len, rows)) != list(map(len, inputs)):
        raise StagelmError(f"{_EXPECTED}, but its {name} has another shape than its input_ids.")
    return rows


def _rows(batch: Mapping[str, Any], name: str) -> list[Ids]:
    value = batch[name]
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        raise StagelmError(
            f"{_EXPECTED}, but its {name} is a list of tensors. PyTorch's default collate makes that of lists, with "
            'rows and tokens swapped. Give the loader a collate_fn that pads, or use dataset.with_format("torch").'
        )
    rows = [np.asarray(row) for row in (value.cpu().numpy() if isinstance(value, Tensor) else value)]
    kinds = "biuf" if name == "attention_mask" else "iu"
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in kinds) for row in rows):
        raise StagelmError(f"{_EXPECTED}, but its {name} is not a table of integers.")
    return [row.astype(np.int64) for row in rows]
