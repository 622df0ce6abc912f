"""`export`: a model in a form that other programs open."""

import logging
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.checkpoint.state_dict_loader import load

from stagelm import files, user_code
from stagelm.buckets.mirror import local
from stagelm.errors import StagelmError, at_least, one_of
from stagelm.exporting import folders, gguf_types, ollama
from stagelm.exporting.gguf_families import NotCoveredError
from stagelm.exporting.gguf_model import GgufModel
from stagelm.exporting.onnx_model import OnnxModel
from stagelm.jobs.boundary import job
from stagelm.jobs.export.verdict import Judge
from stagelm.jobs.stored_classes import built_in_module
from stagelm.lightning_modules import BaseModule
from stagelm.models import bases
from stagelm.models.source import Model, ModelSource
from stagelm.runs.classes import arguments_for
from stagelm.runs.run import Run, checkpoint_at
from stagelm.training import checkpoints

log = logging.getLogger(__name__)

_DTYPES: dict[str, Sequence[str]] = {
    "hf": [],
    "merged": ["float32", "bfloat16", "float16"],
    "onnx": ["float32", "int8"],
}
_DTYPES |= dict.fromkeys(("gguf", "ollama"), gguf_types.ALL)
_FROM_THE_SMALLEST = ("q8_0", "f16", "f32")


def export(
    run: Model,
    *,
    output: str | os.PathLike[str],
    format: Literal["hf", "merged", "gguf", "ollama", "onnx"] = "hf",
    dtype: str | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    base: str | None = None,
    trust_remote_code: bool = False,
    inexact: bool = False,
    verdict_rows: int | None = None,
) -> Path:
    """Write a model for use elsewhere, and return `output`. Nothing is ever overwritten.

    Args:
        run: A `Run` or its folder, a model folder, a checkpoint, or a module as it stands now.
        output: A new folder, or for gguf a new file.
        format: A Transformers or PEFT folder; one with the adapter merged; a file for llama.cpp; a folder with
            that file and a Modelfile for Ollama; or a classifier for onnxruntime.
        dtype: For merged: float32, the default, bfloat16 or float16. For onnx: float32, the default, or int8. For gguf
            and ollama: q8_0, f16 or f32, of which the default is the first that keeps the score; bf16; or with
            llama-quantize on the PATH one such as q4_k_m.
        ckpt_path: A checkpoint to export in place of the result: a path, or a name such as last.
        base: For an adapter: where its base is now, if the two have been moved apart.
        trust_remote_code: Run the code that comes with the model or the run.
        inexact: For gguf and ollama: write it although llama.cpp would give some texts other tokens.
        verdict_rows: On how many held-out rows an export that rounds is scored. The default is 200, or 1,000 for a
            classifier.
    """
    at_least(0, verdict_rows=verdict_rows)
    one_of(_DTYPES, format=format)
    if ckpt_path and isinstance(run, torch.nn.Module):
        raise StagelmError("A module is exported as it stands. To export a checkpoint, name its run in its place.")
    output = files.output_path(output)
    dtype, place = dtype and str(dtype).lower().replace("fp32", "float32"), output.resolve()
    if dtype and dtype not in _DTYPES[format]:
        raise StagelmError(f"--dtype {dtype} does not go with --format {format}.")
    with job():
        files.refuse_existing(output, may_be_an_empty_folder=format != "gguf")
        checkpoint = None if isinstance(run, torch.nn.Module) else _checkpoint(run, ckpt_path)
        if checkpoint:
            model: Model = _module_of(checkpoint, base and str(local(base)), trust_remote_code)
        else:
            model = run if isinstance(run, torch.nn.Module) else Path(local(run)).expanduser()  # never a hub name
        source = ModelSource.named(model, trust_remote_code, None if checkpoint else base)
        if source.folder and place.is_relative_to(source.folder.resolve()):
            raise StagelmError(f"--output must lie outside the model's folder, {source.folder}.")
        judge = partial(Judge, source, Run.around(checkpoint or source.folder), verdict_rows)
        if format == "hf":
            folders.copy(source, place)
        elif format in ("merged", "onnx"):
            dtype = dtype or "float32"
            if format == "onnx":
                OnnxModel(source).write(place, dtype)
            else:
                folders.merge(source, place, getattr(torch, dtype))
            if dtype != "float32":
                judge().keeps_score(format, dtype, place)
        else:
            try:
                exported = GgufModel(source, dtype, inexact)
            except NotCoveredError as error:
                given = {"--ckpt_path": ckpt_path, "--base": base}
                flags = [str(part) for flag, value in given.items() if value for part in (flag, value)]
                flags += ["--trust_remote_code"] if trust_remote_code else []
                commands = _converter_commands(
                    ["RUN" if isinstance(run, torch.nn.Module) else str(run), *flags], str(output), dtype or "f16"
                )
                raise StagelmError(f"{error} llama.cpp's converter may:{commands}") from error
            _write_gguf(exported, format, place, dtype, None if dtype == "f32" else judge())
    return output


def _write_gguf(exported: GgufModel, format: str, output: Path, dtype: str | None, judge: Judge | None) -> None:
    """A type is scored before it gets the name of `output`."""
    dtypes = [dtype] if dtype else _FROM_THE_SMALLEST if judge and judge.can_choose else _FROM_THE_SMALLEST[1:]
    with files.atomic(output) as place:
        if format == "ollama":
            modelfile = ollama.modelfile(exported.chat, exported.is_for_chats, exported.short_context, exported.system)
            files.write_text(place / "Modelfile", modelfile)
        for dtype in dtypes:
            exported.write(
                *((place / ollama.WEIGHTS, output.name) if format == "ollama" else (place, output.stem)), dtype
            )
            is_kept = judge.keeps_score(format, dtype, place, exported) if judge and dtype != "f32" else None
            if is_kept or (is_kept is None and dtype != "q8_0"):
                break
    if dtypes[1:]:
        log.info(f"The export is in {dtype}")


def _converter_commands(arguments: list[str], output: str, dtype: str) -> str:
    stem = output.rstrip("/").removesuffix(".gguf")
    merged, file, is_direct = f"{stem}-merged", f"{stem}.gguf", dtype in gguf_types.WRITTEN_HERE
    converted, written = (file, dtype) if is_direct else (f"{stem}-f16.gguf", "f16")
    commands = [
        ["stagelm", "export", *arguments, "--format", "merged", "--output", merged],
        ["git", "clone", "--depth", "1", "https://github.com/ggml-org/llama.cpp"],
        ["python", "llama.cpp/convert_hf_to_gguf.py", merged, "--outfile", converted, "--outtype", written],
    ]
    if not is_direct:
        commands.append(["llama-quantize", converted, file, dtype.upper()])
    return "".join(f"\n  {shlex.join(command)}" for command in commands)


def _checkpoint(run: str | os.PathLike[str], chosen: str | os.PathLike[str] | None) -> Path | None:
    if chosen is None:
        return checkpoint_at(run) if Path(run).suffix == ".ckpt" else None
    named = Run(run, must_exist=False).checkpoint(str(chosen))
    return named if named.exists() and not Path(chosen).exists() else checkpoint_at(chosen)


def _module_of(path: Path, base: str | None, trust_remote_code: bool) -> BaseModule:
    """With the checkpoint's weights, as one of our classes."""
    checkpoint = checkpoints.read(path, verify=True)
    state, settings = checkpoint.get(checkpoints.STATE, {}), checkpoint.get("hyper_parameters", {})
    kind = built_in_module(state.get("module"))
    if kind is None:
        raise StagelmError(f"{path} was saved by none of stagelm's modules, nor by a subclass of one.")
    if "trust_remote_code" in settings:  # for the user to say, not the file
        settings["trust_remote_code"] = trust_remote_code
    with user_code.opening(path.parent, trust_remote_code):
        if "base" in settings:
            settings["base"] = base or _base_of(path, settings["base"], state)
        module = kind(**arguments_for(kind, settings))
        module.on_load_checkpoint(checkpoint)
    if path.is_dir():
        load({"state_dict": module.state_dict()}, checkpoint_id=path, no_dist=True)
    else:
        weights = checkpoint["state_dict"]  # a subclass may have had layers of its own
        module.load_state_dict({name: weights[name] for name in module.state_dict() if name in weights})
    return module


def _base_of(checkpoint: Path, name: str, state: dict[str, Any]) -> str:
    """The run or folder that was named as the base, where it is now. That may itself hold an adapter."""
    if "base" not in state or not Path(name).is_absolute():  # a draft is saved without its target
        return name
    expected = state["base_fingerprint"]
    for place in [Path(name), *files.places_near(Path(name), checkpoint.parent.parent / "model")]:
        with suppress(StagelmError):
            is_same = ModelSource(place).base.fingerprint() == expected if expected else place == Path(name)
            if is_same and place.exists():
                return str(place)
    return bases.find(bases.Base(state["base"]), expected, checkpoint.parent, None).name
