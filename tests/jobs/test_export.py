"""Exported folders: any checkpoint, and a merged model that llama.cpp's own converter takes."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.command import stagelm
from support.converter import converted, give_tokenizer, texts_in
from support.data import checkpoint, largest_difference, pairs, result_weights
from support.families import save_family
from support.servers import needs_converter
from support.training import fit
from support.vision import save_vision_family
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm.callbacks import SaveResult
from stagelm.datamodules import SupervisedData
from stagelm.generation import Generator
from stagelm.lightning_modules import LoraLM


def test_any_checkpoint_can_be_exported(trained, tmp_path):
    def export(name, *flags):
        stagelm("export", trained / "run", "--output", name, *flags, cwd=tmp_path).ok()
        return load_file(tmp_path / name / "model.safetensors")

    assert largest_difference(export("result"), result_weights(trained / "run")) == 0
    early, saved = export("early", "--ckpt_path=stage1-best"), checkpoint(trained / "run", "stage1-best")["state_dict"]
    assert largest_difference(early, {name: saved[f"network.{name}"] for name in early}) == 0
    assert Generator(tmp_path / "early").generate(["abé"])[0].text == "éba"
    assert "stage 1" in (tmp_path / "early/README.md").read_text()
    assert {w.dtype for w in export("half", "--format=merged", "--dtype=bfloat16").values()} == {torch.bfloat16}
    stagelm("export", trained / "run", "--output=early", cwd=tmp_path).refused("exists already")
    stagelm("export", trained / "run", "--output=x", "--ckpt_path=best", cwd=tmp_path).refused("does not exist")


def tuned_and_merged(folder, data=None, **options):
    data = SupervisedData(pairs(4), holdout=0, epochs=1, lr=0.1, **data or {})
    fit(folder / "run", data, SaveResult(), model=LoraLM(str(folder / "base"), **{"lora_rank": 2} | options))
    stagelm("export", "run", "--format=merged", "--output=merged", cwd=folder).ok()
    return folder / "merged"


TOKENIZERS = dict.fromkeys(("llama", "mistral", "phi3"), "LlamaTokenizer") | {"qwen2": "qwen", "qwen3": "qwen"}
TOKENIZERS |= {"gemma2": "GemmaTokenizer", "gemma3_text": "GemmaTokenizer", "smollm3": "smollm"}
ROWS = {"qwen": 151_680, "smollm": 49_152}


def save_base(folder, family):
    save_family(folder, family, vocab_size=ROWS.get(TOKENIZERS[family], 288))
    give_tokenizer(folder, TOKENIZERS[family])


@pytest.mark.parametrize(("family", "rank"), [("phi3", 2), ("smollm3", 0)])
def test_merged_has_the_files_of_the_base_and_the_template_of_the_run(family, rank, tmp_path):
    save_base(tmp_path / "base", family)
    merged = tuned_and_merged(tmp_path, {"chat_template": "plain"}, lora_rank=rank)
    same = {
        file.name for file in (tmp_path / "base").iterdir() if file.read_bytes() == (merged / file.name).read_bytes()
    }
    assert same >= (
        {"tokenizer.json", "tokenizer.model", "tokenizer_config.json"} if rank else {"tokenizer.json", "merges.txt"}
    )
    assert json.loads((merged / "config.json").read_text()) == json.loads((tmp_path / "base/config.json").read_text())
    assert "### " in AutoTokenizer.from_pretrained(merged).chat_template
    assert "### " in json.loads((merged / "tokenizer_config.json").read_text()).get("chat_template", "### ")
    assert Generator(merged).generate(["a"], max_new_tokens=4) == Generator(tmp_path / "run").generate(
        ["a"], max_new_tokens=4
    )


def test_merged_takes_no_config_from_a_base_that_has_changed_since(tmp_path):
    save_family(tmp_path / "base", "llama")
    merged = tuned_and_merged(tmp_path, lora_rank=0)
    save_family(tmp_path / "base", "llama", num_hidden_layers=1)
    stagelm("export", "run", "--format=merged", "--output=later", cwd=tmp_path).ok()
    assert {
        AutoModelForCausalLM.from_pretrained(own).config.num_hidden_layers for own in (merged, tmp_path / "later")
    } == {2}


@needs_converter
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] if t in ROWS else []) for f, t in TOKENIZERS.items()]
)
def test_the_converter_takes_a_merged_model_and_writes_the_weights_that_we_do(family, tmp_path):
    save_base(tmp_path / "base", family)
    new = ["<|new|>"] * (family in ("qwen3", "phi3"))
    path = converted(tuned_and_merged(tmp_path, special_tokens=new))
    assert ("<|new|>" in texts_in(path, "tokenizer.ggml.tokens")) == bool(new)
    if TOKENIZERS[family] == "qwen":  # whose files take long to read
        return
    stagelm("export", "run", "--format=gguf", "--dtype=f32", "--output=ours.gguf", cwd=tmp_path).ok()
    theirs, ours = ({t.name: t.data for t in gguf.GGUFReader(own).tensors} for own in (path, tmp_path / "ours.gguf"))
    assert ours.keys() == theirs.keys()
    for name in ours:  # for Gemma, ours make up for the scale of the queries
        assert ("gemma" in family and "attn_q" in name) or (ours[name] == theirs[name]).all()


@needs_converter
@pytest.mark.slow
def test_merged_keeps_the_layers_that_transformers_does_not_load(tmp_path):
    base = tmp_path / "base"
    save_vision_family(base, "qwen3_5")
    config, weights = json.loads((base / "config.json").read_text()), load_file(base / "model.safetensors")
    embedding, head = (
        name for name in sorted(weights, reverse=True) if name.endswith(("embed_tokens.weight", "lm_head.weight"))
    )
    weights |= {name: torch.randn(ROWS["qwen"], 32) for name in (embedding, head)}
    last = {
        name.partition("layers.1.")[2]: w.clone() for name, w in weights.items() if "language_model.layers.1." in name
    }
    mtp = {f"mtp.layers.0.{name}": weight for name, weight in last.items()} | {"mtp.fc.weight": torch.randn(32, 64)}
    mtp |= {f"mtp.{name}.weight": torch.randn(32) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    save_file(weights | mtp, base / "model.safetensors", {"format": "pt"})
    config["text_config"] |= {"mtp_num_hidden_layers": 1, "vocab_size": ROWS["qwen"]}
    (base / "config.json").write_text(json.dumps(config))
    give_tokenizer(base, "qwen")
    (base / "processor_config.json").unlink()
    merged = tuned_and_merged(tmp_path)
    assert largest_difference(mtp, {name: load_file(merged / "model.safetensors")[name] for name in mtp}) == 0
    assert b"blk.2.nextn.eh_proj" in converted(merged).read_bytes()
