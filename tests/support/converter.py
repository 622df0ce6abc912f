"""llama.cpp's convert_hf_to_gguf.py, and tokenizers of the kinds that it knows."""

import io
import json
import runpy
import shutil
import struct
import sys
from pathlib import Path

import sentencepiece
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, Qwen2Tokenizer

from support import hub
from support.command import Started

SCRIPT = shutil.which("convert_hf_to_gguf.py")


def _convert(argv):
    """It brings a `gguf` of its own."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.argv, sys.path = [SCRIPT, *argv], [str(Path(SCRIPT).parent), *sys.path]
    runpy.run_path(SCRIPT, run_name="__main__")


def converted(folder):
    Started(folder, "--outfile=m.gguf", "--outtype=f32", cwd=folder, target=_convert).wait().ok()
    return folder / "m.gguf"


def texts_in(path, key):
    """One list of a GGUF's. `GGUFReader` takes seconds over a real vocabulary."""
    stored = path.read_bytes()
    at, texts = stored.index(key.encode()) + len(key) + 16, []
    for _ in range(*struct.unpack_from("<Q", stored, at - 8)):
        [size] = struct.unpack_from("<Q", stored, at)
        texts.append(stored[at + 8 : at + 8 + size].decode())
        at += 8 + size
    return texts


def give_tokenizer(folder, kind):
    """A byte-level one must be a published one: SmolLM2's, or Qwen's from llama.cpp's own tests."""
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    if kind == "smollm":
        for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
            shutil.copyfile(hf_hub_download(hub.available(hub.SMOL), name), folder / name)
    elif kind == "qwen":
        path = Path(SCRIPT).parent / "models/ggml-vocab-qwen2.gguf"
        tokens, merges = (texts_in(path, f"tokenizer.ggml.{key}") for key in ("tokens", "merges"))
        vocabulary = {token: i for i, token in enumerate(tokens[: tokens.index("<|endoftext|>")])}
        Qwen2Tokenizer(vocabulary, [tuple(pair.split(" ")) for pair in merges]).save_pretrained(folder)
    else:
        _give_sentencepiece(folder, kind)


def _give_sentencepiece(folder, kind):
    model, named = io.BytesIO(), {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    options = {"model_type": "bpe", "vocab_size": 280, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {f"{name}_id": i for i, name in enumerate(named)}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on a mat"]), model_writer=model, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": kind} | {f"{name}_token": token for name, token in named.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").rename(folder / "aside")  # or the model's type would choose the class
    AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "aside").rename(folder / "config.json")
