"""GGUF files in a real llama.cpp: its ids against the tokenizer's, and its logits against Transformers'."""

import re
import shlex
from functools import partial

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import templates
from support.command import stagelm
from support.families import save_family
from support.servers import needs_llama_cpp, serving
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM

from stagelm import StagelmError
from stagelm.encoding.training import train_bpe, train_hybrid
from stagelm.exporting.gguf_model import GgufModel
from stagelm.exporting.gguf_tokenizer import _SPLITTERS
from stagelm.models.source import ModelSource

TEXTS = [
    "Hello,  it's 2024!\n\n\tI_TURN_LEFT I_TURN_LEFT",
    "  日本語の文章です。未知の漢字 🙂",
    "the cat sat <|user|>é",
]


def exported(folder, tokenizer, dtype="f16", family="llama", name="model", **changes):
    """With norms and biases that are not what they begin as."""
    save_family(folder / "model", family, **{"vocab_size": len(tokenizer) + 3} | changes)
    weights = load_file(folder / "model/model.safetensors")
    moved = {key: weight + 0.3 * torch.randn_like(weight) for key, weight in weights.items() if weight.ndim == 1}
    save_file(weights | moved, folder / "model/model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder / "model")
    GgufModel(ModelSource(folder / "model"), dtype).write(folder / "model.gguf", name, dtype)
    return folder / "model.gguf"


def test_what_gguf_cannot_hold_is_named_with_the_commands_to_try(tmp_path, tokenizer):
    save_family(tmp_path / "a gpt2", "gpt2")
    said = stagelm("export", "a gpt2", "--format=gguf", "--output=x.gguf", "--dtype=Q4_K_M", cwd=tmp_path).refused(
        "gpt2"
    )
    merging, _, converting, quantizing = map(shlex.split, said.err.strip().splitlines()[-4:])
    stagelm(*merging[1:], cwd=tmp_path).ok()
    assert (tmp_path / converting[2] / "config.json").exists() and quantizing[1:] == [converting[4], "x.gguf", "Q4_K_M"]
    with pytest.raises(StagelmError, match="whitespace_only, which has made tokens such as"):
        exported(tmp_path, train_bpe(["a.b"] * 2, 300, whitespace_only=True))
    with pytest.raises(StagelmError, match="layers with a window"):
        exported(tmp_path, tokenizer, family="gemma2", layer_types=["full_attention", "sliding_attention"])
    assert not list(tmp_path.glob("*.gguf*"))


def test_q8_0_quantises_the_rows_that_it_can_and_others_need_their_program(tmp_path, tokenizer, monkeypatch):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(exported(tmp_path, tokenizer, "q8_0")).tensors}
    kinds = [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_down", "ffn_norm")]
    assert kinds == ["Q8_0", "F16", "F32"]
    monkeypatch.setenv("PATH", "")
    with pytest.raises(StagelmError, match="needs llama.cpp's llama-quantize"):
        exported(tmp_path, tokenizer, "q4_k_m")


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_a_file_is_read_back_as_the_model_that_was_written(family, tmp_path, tokenizer):
    path, again = exported(tmp_path, tokenizer, "f32", family), GgufModel(ModelSource(tmp_path / "model"), "f32")
    before = {name: weight.clone() for name, weight in again.model.named_parameters()}
    for weight in again.model.parameters():
        weight.data *= weight.ndim != 2
    again.save_as_rounded(path, tmp_path / "back")
    torch.testing.assert_close(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "back").named_parameters()), before)


def test_without_a_dtype_it_takes_the_first_that_keeps_the_score(trained, tmp_path, monkeypatch):
    def quantize(weights, kind, exact=gguf.quantize):
        return exact(weights.round() if kind.name == "Q8_0" else weights, kind)

    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("stagelm.jobs.export.verdict._FEWEST_TO_CHOOSE_BY", 10)
    export = ["export", trained / "run", "--format=gguf"]
    said = stagelm(*export, "--output=kept.gguf", cwd=tmp_path).ok().err
    assert (
        "q8_0 costs nothing" in said
        and "16 held-out rows, in PyTorch with its weights, since llama-server is not" in said
    )
    monkeypatch.setattr(gguf, "quantize", quantize)
    assert re.search(
        r"(?s)q8_0 costs \d.*\nf16 costs nothing", stagelm(*export, "--output=lost.gguf", cwd=tmp_path).ok().err
    )
    kinds = [{t.tensor_type.name for t in gguf.GGUFReader(path).tensors} for path in sorted(tmp_path.iterdir())]
    assert kinds == [{"F32", "F16", "Q8_0"}, {"F32", "F16"}]


def split_as(name):
    tokenizer, [pattern] = train_bpe(TEXTS * 2, 400), next(key for key in _SPLITTERS if _SPLITTERS[key] == name)
    split = pre_tokenizers.Split(Regex(pattern), *(("removed", True) if name == "gpt-4o" else ("isolated",)))
    steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def as_gemma():
    tokenizer = templates.gemma()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return tokenizer


def as_phi3():
    tokenizer = templates.mistral()
    markers = [
        AddedToken(text, rstrip=True, normalized=False, special=True) for text in ("[INST]", "[/INST]", "<|user|>")
    ]
    tokenizer.add_tokens(["<unk>", "<|endoftext|>", *markers], special_tokens=True)
    return tokenizer


TOKENIZERS = {
    "bpe": lambda: train_bpe(TEXTS * 2, 400),
    "bpe without merges": lambda: train_bpe([], 400),
    "whitespace_only": lambda: train_bpe(["I_TURN_LEFT I_TURN_LEFT it's the cat"] * 2, 400, whitespace_only=True),
    "hybrid": lambda: train_hybrid(["日本語の"], 400),
    "gemma": as_gemma,
    "mistral": templates.mistral,
    "phi3": as_phi3,
    **{name: partial(split_as, name) for name in ("llama-bpe", "qwen2", "tekken", "gpt-4o")},
}


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(tmp_path, kind):
    tokenizer = TOKENIZERS[kind]()
    with serving(exported(tmp_path, tokenizer, name="not-phi3")) as ask:
        for text in [*TEXTS, "<|user|>\n the cat"]:
            text = f"[INST] {text}[/INST]{text}" if kind in ("mistral", "phi3") else text  # as in a chat
            ids = tokenizer.encode(text)
            assert ask("tokenize", content=text, add_special=True)["tokens"] == ids
            assert kind == "phi3" or ask("detokenize", tokens=ids[1:])["content"] == text


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **more}}


SHORT = {"original_max_position_embeddings": 64}
LONG = rope("longrope", short_factor=[1.0, 2.0], long_factor=[3.0, 5.0], partial_rotary_factor=0.5)
GEMMA3 = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": rope("linear")["rope_parameters"],
}


def largest_gap(ask, folder, prompt):
    """Between the log-probabilities of the whole vocabulary."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).tolist()
    asked = {"n_predict": 1, "n_probs": len(expected), "temperature": 0, "grammar": 'root ::= "a"'}
    [step] = ask("completion", prompt=prompt, **asked)["completion_probabilities"]
    assert len(step["top_logprobs"]) == len(expected)
    return max(abs(top["logprob"] - expected[top["id"]]) for top in step["top_logprobs"])


EXACT = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        (
            "llama",
            {
                "attention_bias": True,
                "head_dim": 16,
                **rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
            },
        ),
        ("llama", rope("linear")),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        ("qwen3", rope("yarn", **SHORT)),
        ("gemma2", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}),
        ("gemma3_text", {"rope_parameters": GEMMA3}),
        ("phi3", {}),
        ("phi3", LONG | SHORT),
        ("smollm3", {}),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, family, changes, record_property):
    with serving(exported(tmp_path, train_bpe([], 300), "f32", family, **changes), *EXACT) as ask:
        gap = largest_gap(ask, tmp_path / "model", list(range(60, 120 if "longrope" in str(changes) else 150)))
    record_property("gap", gap)
    assert gap < (1e-2 if "gemma" in family else 1e-3)  # llama.cpp looks GELU up in a table of 16 bits


@needs_llama_cpp
def test_llama_quantize_makes_the_other_types(tmp_path):
    exported(tmp_path, train_bpe([], 300), hidden_size=256, intermediate_size=256, initializer_range=0.05)
    said = stagelm("export", "model", "--format=gguf", "--dtype=q4_k_m", "--output=q4_k_m.gguf", cwd=tmp_path).ok().err
    assert "What q4_k_m costs is not known" in said and len(list(tmp_path.iterdir())) == 3
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "q4_k_m.gguf").tensors}
    with serving(tmp_path / "q4_k_m.gguf") as ask:
        assert largest_gap(ask, tmp_path / "model", list(range(60, 70))) < 1
