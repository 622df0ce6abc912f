import gguf
import pytest
import torch
from safetensors.torch import load_file
from support import hub, templates
from support.command import stagelm
from support.data import checkpoint, largest_difference, read_jsonl, result_weights, write_jsonl
from support.families import save_family
from support.llama_cpp import chat, needs_llama_cpp, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm import StagelmError
from stagelm.export import gguf_model
from stagelm.generation import Generator
from stagelm.models.source import ModelSource
from stagelm.tokenization.training import train_bpe, train_hybrid

TEXTS = [
    "Hello,  it's 2024!\n\n\tI_TURN_LEFT I_TURN_LEFT",
    "  日本語の文章です。未知の漢字 🙂",
    "the cat sat <|user|>é",
]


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


def test_what_gguf_cannot_hold_is_named(tmp_path):
    save_family(tmp_path / "gpt2", "gpt2")
    stagelm("export", "gpt2", "--format=gguf", "--output=x.gguf", cwd=tmp_path).refused("gpt2", "--format merged")
    with pytest.raises(StagelmError, match="whitespace_only, which has made tokens such as"):
        with_tokenizer(tmp_path, train_bpe(["a.b"] * 2, 300, whitespace_only=True))
    assert not list(tmp_path.glob("*.gguf"))


def with_tokenizer(folder, tokenizer, precision="f16", **changes):
    save_family(folder / "model", "llama", vocab_size=len(tokenizer) + 3, **changes)
    tokenizer.save_pretrained(folder / "model")
    gguf_model.write(ModelSource(folder / "model"), folder / "model.gguf", precision)
    return folder / "model.gguf"


def test_q8_0_quantises_the_rows_that_it_can(tmp_path, tokenizer, caplog):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(with_tokenizer(tmp_path, tokenizer, "q8_0")).tensors}
    kinds = [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_down", "ffn_norm")]
    assert kinds == ["Q8_0", "F16", "F32"] and "NFC normalization" in caplog.text


TOKENIZERS = {
    "bpe": lambda: train_bpe(TEXTS * 2, 400),
    "bpe without merges": lambda: train_bpe([], 400),
    "whitespace_only": lambda: train_bpe(["I_TURN_LEFT I_TURN_LEFT it's the cat"] * 2, 400, whitespace_only=True),
    "hybrid": lambda: train_hybrid(["日本語の"], 400),
    "sentencepiece": templates.mistral,
}


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids(tmp_path, kind):
    tokenizer = TOKENIZERS[kind]()
    with serving(with_tokenizer(tmp_path, tokenizer)) as ask:
        for text in (text.strip() if kind == "sentencepiece" else text for text in TEXTS):
            ids = tokenizer.encode(text)
            assert ask("tokenize", content=text, add_special=True)["tokens"] == ids
            assert kind == "sentencepiece" or ask("detokenize", tokens=ids[1:])["content"] == text


LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@needs_llama_cpp
@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {
            "attention_bias": True,
            "head_dim": 16,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE},
        },
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ],
)
def test_llama_cpp_gives_the_same_probabilities(tmp_path, tokenizer, changes):
    prompt = list(range(60, 100))
    with serving(with_tokenizer(tmp_path, tokenizer, **changes)) as ask:
        [step] = ask("completion", prompt=prompt, n_predict=1, n_probs=5, temperature=0, grammar='root ::= "a"')[
            "completion_probabilities"
        ]
    expected = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    )
    assert [top["logprob"] for top in step["top_logprobs"]] == pytest.approx(
        [expected[top["id"]].item() for top in step["top_logprobs"]], abs=0.03
    )


@needs_llama_cpp
@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
def test_a_tiny_model_gives_the_same_answers_in_llama_cpp(trained, tmp_path, dtype):
    stagelm("export", trained / "run", "--format=gguf", "--dtype", dtype, "--output=m.gguf", cwd=tmp_path).ok()
    prompts = [row["prompt"] for row in read_jsonl((trained / "test.jsonl").read_text())]
    with serving(tmp_path / "m.gguf") as ask:
        answers = [chat(ask, prompt) for prompt in prompts]
    assert answers == [(response.text, "stop") for response in Generator(trained / "run").generate(prompts)]


@needs_llama_cpp
def test_a_lora_on_smollm2_keeps_what_it_learned_in_llama_cpp(tmp_path):
    write_jsonl(tmp_path / "t.jsonl", [{"prompt": "Who are you?", "answer": "I am Zorblax."}])
    flags = ["--model.base", hub.available(hub.SMOL), "--data.train=t.jsonl", "--data.epochs=12", "--data.lr=1e-3"]
    flags += ["--model.lora_dropout=0", "--sample_answers.count=0"]
    stagelm("fit", "--config=lora", *flags, "--trainer.enable_checkpointing=false", cwd=tmp_path).ok()
    stagelm("export", "runs/lora", "--format=gguf", "--dtype=q8_0", "--output=m.gguf", cwd=tmp_path).ok()
    tokenizer = AutoTokenizer.from_pretrained(hub.SMOL)
    with serving(tmp_path / "m.gguf") as ask:
        assert chat(ask, "Who are you?", max_tokens=30) == ("I am Zorblax.", "stop")
        assert [ask("tokenize", content=t, add_special=True)["tokens"] for t in TEXTS] == list(
            map(tokenizer.encode, TEXTS)
        )
