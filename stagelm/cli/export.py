"""`stagelm export`."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict_loader import load
from transformers.utils.logging import disable_progress_bar

from stagelm import checkpoints, lightning_modules, result
from stagelm.errors import StagelmError
from stagelm.export import folders, gguf_model

# For each format; the first is its default.
_DTYPES: dict[str, list[Any]] = {"hf": [None], "merged": ["float32", "bfloat16", "float16"], "gguf": ["f16", "q8_0"]}


def run(arguments: Namespace) -> None:
    disable_progress_bar()
    output, allowed = Path(arguments.output).resolve(), _DTYPES[arguments.format]
    if (dtype := arguments.dtype or allowed[0]) not in allowed:
        raise StagelmError(f"--dtype {dtype} does not go with --format {arguments.format}.")
    if output.exists() and (arguments.format == "gguf" or not output.is_dir() or any(output.iterdir())):
        raise StagelmError(f"--output {arguments.output} exists already. Choose a new path, or remove it.")
    with _model_folder(Path(arguments.run), arguments.ckpt_path, arguments.trust_remote_code) as folder:
        if output.is_relative_to(folder.resolve()):
            raise StagelmError(f"--output must lie outside the model's own folder, {folder}.")
        if arguments.format == "hf":
            folders.copy(folder, output)
        elif arguments.format == "merged":
            folders.merge(folder, output, getattr(torch, dtype), arguments.trust_remote_code)
        elif "decider" in result.read_record(folder):
            raise StagelmError("llama.cpp cannot run a decision model's readout. Use --format hf or merged.")
        else:
            gguf_model.write(folder, output, dtype, arguments.trust_remote_code)
    print(arguments.output)


@contextmanager
def _model_folder(run: Path, chosen: str | None, trust_remote_code: bool) -> Iterator[Path]:
    """The run's result, or a checkpoint saved in the same form."""
    if chosen is None and run.suffix != ".ckpt":
        yield result.model_folder(run)
        return
    candidates = (
        [Path(chosen), *(run / "checkpoints" / name for name in (chosen, f"{chosen}.ckpt"))] if chosen else [run]
    )
    path = next((path for path in candidates if path.exists()), candidates[0])
    checkpoint = checkpoints.read(path, verify=True)
    state, settings = checkpoint.get(checkpoints.STATE, {}), checkpoint.get("hyper_parameters", {})
    if state.get("module") not in lightning_modules.__all__:
        raise StagelmError(f"{path} was not saved by a stagelm module.")
    if "trust_remote_code" in settings:  # for the user to say, not the file
        settings["trust_remote_code"] = trust_remote_code
    module = getattr(lightning_modules, state["module"])(**settings)
    module.on_load_checkpoint(checkpoint)
    if path.is_dir():
        load({"state_dict": module.state_dict()}, checkpoint_id=path, no_dist=True)
    else:
        module.load_state_dict(checkpoint["state_dict"])
    step, ledger = checkpoint["global_step"], module.ledger
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        module.save_model(folder, step, ledger.totals[-1].valid_loss if ledger.validated_step == step else None)
        yield folder
