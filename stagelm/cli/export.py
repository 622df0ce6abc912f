"""`stagelm export`."""

import logging
import shlex
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict_loader import load
from transformers.utils.logging import disable_progress_bar

from stagelm import files, user_code
from stagelm.cli.modules import arguments_for, built_in_module
from stagelm.cli.validation_prompts import validation_prompts
from stagelm.errors import StagelmError
from stagelm.export import folders, gguf_types, ollama, rounding
from stagelm.export.gguf_families import NotCoveredError
from stagelm.export.gguf_model import GgufModel
from stagelm.models import bases
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.training import checkpoints

log = logging.getLogger(__name__)

# For each format; the first is its default.
_DTYPES: dict[str, list[Any]] = {"hf": [None], "merged": ["float32", "bfloat16", "float16"]}
_DTYPES |= {name: list(gguf_types.ALL) for name in ("gguf", "ollama")}
_COMPARED_PROMPTS = 8
_ANY_PROMPTS = ("What is the capital of Australia?", "Explain in two sentences why ice floats.", "What is 17 times 23?")


def run(arguments: Namespace) -> None:
    disable_progress_bar()
    output, allowed = Path(arguments.output).resolve(), _DTYPES[arguments.format]
    dtype = arguments.dtype or allowed[0]
    if dtype not in allowed:
        raise StagelmError(f"--dtype {dtype} does not go with --format {arguments.format}.")
    if output.exists() and (arguments.format == "gguf" or not output.is_dir() or any(output.iterdir())):
        raise StagelmError(f"--output {arguments.output} exists already. Choose a new path, or remove it.")
    with _opened(Path(arguments.run), arguments.ckpt_path, arguments.trust_remote_code, arguments.base) as source:
        if source.folder and output.is_relative_to(source.folder.resolve()):
            raise StagelmError(f"--output must lie outside the model's own folder, {source.folder}.")
        if arguments.format == "hf":
            folders.copy(source, output)
        elif arguments.format == "merged":
            folders.merge(source, output, getattr(torch, dtype))
        else:
            _write_gguf(source, output, dtype, arguments)
    if arguments.format == "ollama":
        modelfile = Path(arguments.output, "Modelfile")
        print(shlex.join(["ollama", "create", ollama.model_name(output.name), "-f", str(modelfile)]))
    else:
        print(arguments.output)


def _write_gguf(source: ModelSource, output: Path, dtype: str, arguments: Namespace) -> None:
    try:
        exported = GgufModel(source, dtype)
    except NotCoveredError as error:
        raise StagelmError(f"{error} llama.cpp's own converter may:{_converter_commands(arguments, dtype)}") from error
    if arguments.format == "gguf":
        exported.write(output, output.stem)
    else:
        modelfile = ollama.modelfile(exported.chat, source.record.get("answers", True), exported.short_context)
        with files.atomic(output) as partial:
            files.write_text(partial / "Modelfile", modelfile)
            exported.write(partial / ollama.WEIGHTS, output.name)
    if dtype not in gguf_types.FLOATS:
        run, chat = Path(arguments.run), exported.chat
        run = source.run or (run.parent.parent if run.suffix == ".ckpt" else run)
        prompts = validation_prompts(run, chat.tokenizer, _COMPARED_PROMPTS) if (run / "config.yaml").is_file() else []
        general = [chat.prompt_ids(Conversation([{"role": "user", "content": text}])) for text in _ANY_PROMPTS]
        path = output if arguments.format == "gguf" else output / ollama.WEIGHTS
        change = rounding.describe_change(exported, path, prompts or general)
        log.info(f"In {dtype}, on {'validation rows' if prompts else 'general questions'}: {change}")


def _converter_commands(arguments: Namespace, dtype: str) -> str:
    stem = arguments.output.rstrip("/").removesuffix(".gguf")
    merged, file, is_direct = f"{stem}-merged", f"{stem}.gguf", dtype in gguf_types.WRITTEN_HERE
    given = {"--ckpt_path": arguments.ckpt_path, "--base": arguments.base}
    flags = [part for flag, value in given.items() if value for part in (flag, value)]
    flags += ["--trust_remote_code"] * arguments.trust_remote_code
    converted, written = (file, dtype) if is_direct else (f"{stem}-f16.gguf", "f16")
    commands = [
        ["stagelm", "export", arguments.run, *flags, "--format", "merged", "--output", merged],
        ["git", "clone", "--depth", "1", "https://github.com/ggml-org/llama.cpp"],
        ["python", "llama.cpp/convert_hf_to_gguf.py", merged, "--outfile", converted, "--outtype", written],
        *([] if is_direct else [["llama-quantize", converted, file, dtype.upper()]]),
    ]
    return "".join(f"\n  {shlex.join(command)}" for command in commands)


@contextmanager
def _opened(run: Path, chosen: str | None, trust_remote_code: bool, base: str | None) -> Iterator[ModelSource]:
    """The run's result, or a checkpoint saved in the same form."""
    if chosen is None and run.suffix != ".ckpt":
        yield ModelSource(run, trust_remote_code=trust_remote_code, base=base)
        return
    candidates = (
        [Path(chosen), *(run / "checkpoints" / name for name in (chosen, f"{chosen}.ckpt"))] if chosen else [run]
    )
    path = next((path for path in candidates if path.exists()), candidates[0])
    checkpoint = checkpoints.read(path, verify=True)
    state, settings = checkpoint.get(checkpoints.STATE, {}), checkpoint.get("hyper_parameters", {})
    kind = built_in_module(state.get("module"))
    if kind is None:
        raise StagelmError(f"{path} was saved by none of stagelm's own modules, nor by a subclass of one.")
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
    step = checkpoint["global_step"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        module.save_model(folder, step, module.history.valid_loss_at(step))
        yield ModelSource(folder, trust_remote_code=trust_remote_code)


def _base_of(checkpoint: Path, name: str, state: dict[str, Any]) -> str:
    """The run or folder that was named as the base, where it is now. That may itself hold an adapter."""
    if "base" not in state or not Path(name).is_absolute():  # a draft is saved without its target
        return name
    expected = state.get("base_fingerprint")
    for place in [Path(name), *files.places_near(Path(name), checkpoint.parent.parent / "model")]:
        with suppress(StagelmError):
            is_same = ModelSource(place).base.fingerprint() == expected if expected else place == Path(name)
            if is_same and place.exists():
                return str(place)
    return bases.find(bases.Base(state["base"]), expected, checkpoint.parent, None).name
