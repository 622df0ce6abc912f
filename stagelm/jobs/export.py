"""`export`: a model in a form that other programs open."""

import logging
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.checkpoint.state_dict_loader import load

from stagelm import files, user_code
from stagelm.errors import StagelmError, one_of, printable
from stagelm.exporting import folders, gguf_types, ollama, rounding
from stagelm.exporting.gguf_families import NotCoveredError
from stagelm.exporting.gguf_model import GgufModel
from stagelm.jobs import stored_data
from stagelm.jobs.boundary import job
from stagelm.jobs.stored_classes import built_in_module
from stagelm.lightning_modules import BaseModule
from stagelm.models import bases
from stagelm.models.source import Model, ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.runs.classes import arguments_for
from stagelm.runs.run import Run
from stagelm.training import checkpoints

log = logging.getLogger(__name__)

# For each format; the first is its default.
_DTYPES: dict[str, list[Any]] = {"hf": [None], "merged": ["float32", "bfloat16", "float16"]}
_DTYPES |= {name: list(gguf_types.ALL) for name in ("gguf", "ollama")}
_COMPARED_PROMPTS = 8
_ANY_PROMPTS = ("What is the capital of Australia?", "Explain in two sentences why ice floats.", "What is 17 times 23?")


def export(
    run: Model,
    *,
    output: str | os.PathLike[str],
    format: Literal["hf", "merged", "gguf", "ollama"] = "hf",
    dtype: str | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    base: str | None = None,
    trust_remote_code: bool = False,
    inexact: bool = False,
) -> Path:
    """Write a model for use elsewhere, and return `output`. Nothing is ever overwritten.

    Args:
        run: A `Run` or its folder, a model folder, a checkpoint, or a module as it stands now.
        output: A new folder, or for gguf a new file.
        format: A Transformers or PEFT folder; one with the adapter merged; a file for llama.cpp; or a folder with
            that file and a Modelfile for Ollama.
        dtype: For merged: float32, bfloat16 or float16. For gguf and ollama: f16, bf16, f32, q8_0, or with
            llama-quantize on the PATH one such as q4_k_m. The first of each list is the default.
        ckpt_path: A checkpoint to export in place of the result: a path, or a name such as last.
        base: For an adapter: where its base is now, if the two have been moved apart.
        trust_remote_code: Run the code that comes with the model or the run.
        inexact: For gguf and ollama: write it although llama.cpp would give some texts other tokens.
    """
    one_of(_DTYPES, format=format)
    if ckpt_path and isinstance(run, torch.nn.Module):
        raise StagelmError("A module is exported as it stands. To export a checkpoint, name its run in its place.")
    output = Path(output).expanduser()
    dtype, place = str(dtype).lower() if dtype else _DTYPES[format][0], output.resolve()
    if dtype not in _DTYPES[format]:
        raise StagelmError(f"--dtype {dtype} does not go with --format {format}.")
    with job():
        files.refuse_existing(output, may_be_an_empty_folder=format != "gguf")
        checkpoint = None if isinstance(run, torch.nn.Module) else _checkpoint(Path(run), ckpt_path)
        model = run if isinstance(run, torch.nn.Module) else Path(run).expanduser()  # never a hub name
        if checkpoint:
            model = _module_of(checkpoint, base, trust_remote_code)
        source = ModelSource.named(model, trust_remote_code, None if checkpoint else base)
        if source.folder and place.is_relative_to(source.folder.resolve()):
            raise StagelmError(f"--output must lie outside the model's folder, {source.folder}.")
        if format == "hf":
            folders.copy(source, place)
        elif format == "merged":
            folders.merge(source, place, getattr(torch, dtype))
        else:
            try:
                exported = GgufModel(source, dtype, inexact)
            except NotCoveredError as error:
                given = {"--ckpt_path": ckpt_path, "--base": base}
                flags = [str(part) for flag, value in given.items() if value for part in (flag, value)]
                flags += ["--trust_remote_code"] if trust_remote_code else []
                commands = _converter_commands(
                    ["RUN" if isinstance(run, torch.nn.Module) else str(run), *flags], str(output), dtype
                )
                raise StagelmError(f"{error} llama.cpp's converter may:{commands}") from error
            path = _write_gguf(exported, place, format == "ollama")
            if dtype not in gguf_types.FLOATS:
                _log_rounding(exported, path, dtype, Run.around(checkpoint or source.folder))
    return output


def _write_gguf(exported: GgufModel, output: Path, with_modelfile: bool) -> Path:
    """Returns the path of the weights."""
    if not with_modelfile:
        exported.write(output, output.stem)
        return output
    modelfile = ollama.modelfile(exported.chat, exported.is_for_chats, exported.short_context, exported.system)
    with files.atomic(output) as partial:
        files.write_text(partial / "Modelfile", modelfile)
        exported.write(partial / ollama.WEIGHTS, output.name)
    return output / ollama.WEIGHTS


def _log_rounding(exported: GgufModel, path: Path, dtype: str, run: Run | None) -> None:
    chat, prompts = exported.chat, []
    try:
        if run and run.config_file.is_file():
            prompts = stored_data.validation_prompts(run, chat.tokenizer, _COMPARED_PROMPTS)
    except stored_data.UNREADABLE as error:
        log.warning(printable(f"The validation rows of {run} could not be read: {error}", 400))
    general = [chat.prompt_ids(Conversation([{"role": "user", "content": text}])) for text in _ANY_PROMPTS]
    change = rounding.describe_change(exported, path, prompts or general)
    log.info(f"In {dtype}, on {'validation rows' if prompts else 'general questions'}: {change}")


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


def _checkpoint(run: Path, chosen: str | os.PathLike[str] | None) -> Path | None:
    if chosen is None:
        return run if run.suffix == ".ckpt" else None
    named = Run(run, must_exist=False).checkpoint(str(chosen))
    return named if named.exists() and not Path(chosen).exists() else Path(chosen)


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
