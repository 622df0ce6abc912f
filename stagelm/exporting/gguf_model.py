"""A model as one GGUF file, for llama.cpp and Ollama."""

import json
import shutil
import subprocess
from contextlib import closing
from itertools import chain
from pathlib import Path

import gguf
import torch
from torch import Tensor

from stagelm import files
from stagelm.encoding.chat import ChatFormat
from stagelm.errors import StagelmError, printable
from stagelm.exporting import gguf_types
from stagelm.exporting.gguf_families import family_of
from stagelm.exporting.gguf_tokenizer import add_tokenizer, differences
from stagelm.models import folders
from stagelm.models.cards import on_the_hub
from stagelm.models.lineage import lineage_of, with_lineage
from stagelm.models.source import ModelSource
from stagelm.models.stopping import declared_stop_ids
from stagelm.models.weights import for_inference

_QUANTIZE = "llama-quantize"


class GgufModel:
    """With `inexact`, it is written although llama.cpp would give some texts other tokens."""

    def __init__(self, source: ModelSource, dtype: str | None, inexact: bool = False) -> None:
        if "decider" in source.record:
            raise StagelmError("llama.cpp cannot run a decision model's readout. Use --format hf or merged.")
        self._family = family_of(source.config())
        if dtype and dtype not in gguf_types.WRITTEN_HERE and not shutil.which(_QUANTIZE):
            raise StagelmError(
                f"--dtype {dtype} needs llama.cpp's {_QUANTIZE} on the PATH: conda install -c conda-forge llama.cpp, "
                f"or brew install llama.cpp. Without it, --dtype can be {', '.join(gguf_types.WRITTEN_HERE)}."
            )
        self.is_for_chats = source.record.get("answers", True)
        self.chat, self.model = ChatFormat(source.tokenizer), for_inference(source, "cpu")
        self.chat.stop_ids |= declared_stop_ids(self.model)
        self._decoder = source.adapter.decoder(self.model)
        self.system: str | None = source.record.get("system") if self.is_for_chats else None
        record = with_lineage(source.record, source.base if source.lora_folder else None)
        self._lineage = record.get("lineage", {}) if record else lineage_of(source.base)
        found = "" if inexact else ", and ".join(list(differences(self.chat, self.is_for_chats))[:3])
        if found:
            raise StagelmError(
                printable(f"llama.cpp would answer otherwise than this model, since {found}. ")
                + "Use --format merged, or add --inexact to write the GGUF all the same."
            )

    @property
    def short_context(self) -> int | None:
        """The file's, if that is less than the model's."""
        family = self._family
        return family.context if family.context < family.config.max_position_embeddings else None

    def write(self, output: Path, name: str, dtype: str) -> None:
        with files.atomic(output) as partial:
            if dtype in gguf_types.WRITTEN_HERE:
                self._write(partial, name, dtype)
                return
            whole = partial.with_name(f"{partial.name}.f16")
            try:
                self._write(whole, name, "f16")
                _quantize(whole, partial, dtype)
            finally:
                whole.unlink(missing_ok=True)

    def _write(self, path: Path, name: str, dtype: str) -> None:
        family = self._family
        writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[family.architecture])
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        family.add_shape(writer, self._decoder)
        add_tokenizer(writer, name, self.chat, family.config.vocab_size, self.is_for_chats)
        writer.add_chat_template(_with_system(self.chat.tokenizer.get_chat_template(), self.system))
        _add_lineage(writer, self._lineage)
        weights = ((key, family.stored(key, weight)) for key, weight in family.weights(self.model, self._decoder))
        for key, stored in chain(weights, family.rope_factors(self._decoder).items()):
            kind = _storage(stored, dtype)
            writer.add_tensor(key, gguf.quantize(stored.contiguous().numpy(), kind), raw_dtype=kind)
        with closing(writer):
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    @torch.no_grad()
    def save_as_rounded(self, path: Path, folder: Path) -> None:
        """For Transformers, with the matrices of a file that was written from it."""
        exact = {name: weight.clone() for name, weight in self.model.state_dict().items()}
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for name, weight in self._family.weights(self.model, self._decoder):
            if weight.ndim == 2:
                values = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
                weight.copy_(self._family.restored(name, values))
        folders.save_pretrained(folder, self.model, self.chat.tokenizer)
        self.model.load_state_dict(exact)


def _with_system(template: str, system: str | None) -> str:
    """The run's system prompt is the default, as in `generate`."""
    if not system:
        return template
    first = f"{{'role': 'system', 'content': {json.dumps(system, ensure_ascii=False)}}}"
    lacks_one = "messages and messages[0]['role'] != 'system'"
    return f"{{% if {lacks_one} %}}{{% set messages = [{first}] + messages %}}{{% endif %}}{template}"


def _add_lineage(writer: gguf.GGUFWriter, lineage: dict[str, str]) -> None:
    if lineage:
        base = lineage["base_model"]
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base.removeprefix("./"))
        if on_the_hub(base):
            writer.add_base_model_repo_url(0, f"https://huggingface.co/{base}")
    for key in sorted(lineage.keys() & {"license", "license_name", "license_link"}):
        getattr(writer, f"add_{key}")(lineage[key])


def _storage(tensor: Tensor, dtype: str) -> gguf.GGMLQuantizationType:
    kinds, wanted = gguf.GGMLQuantizationType, gguf.GGMLQuantizationType[dtype.upper()]
    if tensor.ndim == 1 or (dtype != "bf16" and tensor.abs().max() > torch.finfo(torch.float16).max):
        return kinds.F32
    return wanted if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0 else kinds.F16


def _quantize(source: Path, output: Path, dtype: str) -> None:
    command = [_QUANTIZE, str(source.absolute()), str(output.absolute()), dtype.upper()]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        said = "".join(f"\n  {printable(line, 300)}" for line in done.stdout.strip().splitlines()[-3:])
        raise StagelmError(f"{_QUANTIZE} could not make {dtype}. Try another --dtype. It ended with:{said}")
