"""The checkpoints of a finished run. Each stage begins with a fresh optimizer, so they need their weights alone."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.errors import StagelmError
from stagelm.plan import Plan
from stagelm.training import checkpoints, spilling

_IS_COMPACT = "is_compact"


def compact(last: Path, others: Sequence[Path]) -> None:
    """One of the same step as `last` becomes a second name of that file. Sharded ones stay as they are."""
    step = None
    for path in filter(Path.is_file, (last, *others)):
        with suppress(StagelmError):  # it stays as it is, as on a full disk
            checkpoint = checkpoints.read(path, verify=True)
            if checkpoint["global_step"] == step:
                with suppress(StagelmError), files.atomic(path) as partial:
                    os.link(last, partial)
                if path.samefile(last):
                    continue
            if not is_compact(checkpoint):
                checkpoint[checkpoints.STATE][_IS_COMPACT] = True
                for optimizer in checkpoint["optimizer_states"]:
                    optimizer["state"] = {}
                for weight in checkpoint["state_dict"].values() if checkpoints.CAN_MAP else ():
                    spilling.sweep(weight)
                checkpoints.AtomicCheckpointIO().save_checkpoint(checkpoint, path)
            step = checkpoint["global_step"] if path == last else step


def is_compact(checkpoint: dict[str, Any]) -> bool:
    return checkpoint.get(checkpoints.STATE, {}).get(_IS_COMPACT, False)


def check_resumable(checkpoint: dict[str, Any], plan: Plan | None) -> None:
    ledger = checkpoint[checkpoints.STATE]["ledger"]
    ends = [end for s in plan.stages for end in ((s.end_epoch, 0), (s.end_epoch - 1, s.batches))] if plan else []
    if is_compact(checkpoint) and (ledger["epoch"], ledger["batch"]) not in ends:
        raise StagelmError(
            "The checkpoint lost its optimizer state when its run finished, so training cannot go on from it within "
            "a stage. Add a stage to that run, or take an export of the checkpoint as the base of a new one. A run "
            "keeps that state with --last_checkpoint.keep_all true."
        )
