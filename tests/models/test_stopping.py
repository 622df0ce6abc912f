"""A tuned model stops, here and in plain Transformers, and learns the tokens that were added for it."""

import json

import pytest
import torch
from lightning.pytorch import Trainer
from support import hub
from support.command import stagelm
from support.data import checkpoint, largest_difference, write_jsonl
from support.examples import inspected, save_tokenizer
from support.training import QUIET
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

from stagelm.datamodules import SupervisedData
from stagelm.generation import Generator
from stagelm.lightning_modules import LoraLM

ROWS = [{"prompt": f"q{i}", "answer": "a<CALL>b<|im_start|>"} for i in range(8)]


def save_base(folder, tied=True):
    """It has ChatML's markers but has never written them, and declares a stop id in each of its configs."""
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(folder, template="plain"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer), eos_token_id=[2, 3], tie_word_embeddings=tied, initializer_range=0.2, **sizes
        )
    )
    model.get_output_embeddings().weight.data[tokenizer.convert_tokens_to_ids("<|im_end|>")] = 0
    model.generation_config = GenerationConfig(eos_token_id=[2, 4])
    model.save_pretrained(folder)
    return folder


def fit(folder, *flags, ranks=1):
    data = ["--data.train", write_jsonl(folder / "t.jsonl", ROWS), "--data.holdout=0", "--data.chat_template=chatml"]
    flags = ["--model.base=base", "--run_dir=run", "--trainer.precision=32-true", "--sample_answers.count=0", *flags]
    return stagelm("fit", "--config=lora", *data, *flags, cwd=folder, ranks=ranks).ok()


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_learns_to_stop_and_a_new_token_and_does_so_in_plain_transformers(tmp_path, tied):
    import gguf

    save_base(tmp_path / "base", tied)
    err = fit(
        tmp_path,
        "--data.epochs=60",
        "--trainer.enable_checkpointing=false",
        "--data.lr=1e-2",
        '--model.special_tokens=["<CALL>"]',
    ).err
    assert "has not learned to end an answer with <|im_end|>" in err
    [response] = Generator(tmp_path / "run").generate(["q1"])
    assert (response.text, response.finish_reason) == (ROWS[0]["answer"], "stop")
    stagelm("export", "run", "--format=merged", "--output=merged", cwd=tmp_path).ok()
    for folder in (tmp_path / "run/model", tmp_path / "merged"):
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": "q1"}], add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.convert_ids_to_tokens(written) == ["a", "<CALL>", "b", *"<|im_start|>", "<|im_end|>"]
        stop_ids = {2, 3, 4, int(written[-1])}
        assert set(model.generation_config.eos_token_id) == stop_ids
    stagelm("export", "run", "--format=gguf", "--output=m.gguf", cwd=tmp_path).ok()
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert {
        fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("eos", "eot", "eom", "fim_pad")
    } == stop_ids
    assert "least 37" in inspected(tmp_path / "t.jsonl", tmp_path / "run").report


def test_a_base_that_ends_its_answers_is_left_as_it_is(tmp_path):
    save_base(tmp_path / "base")
    fit(tmp_path, "--data.epochs=1", "--data.chat_template=plain")
    assert not json.loads((tmp_path / "run/model/adapter_config.json").read_text())["trainable_token_indices"]
    assert [path.name for path in (tmp_path / "run/model").glob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.slow
def test_the_end_tokens_rows_are_trained_alike_under_fsdp_and_after_a_resume(tmp_path):
    save_base(tmp_path / "base")
    flags = ["--data.epochs=4", "--model.lora_dropout=0"]
    fit(tmp_path, *flags)
    fit(
        tmp_path,
        *flags,
        "--run_dir=moved",
        "--trainer.max_steps=2",
        "--trainer.strategy=fsdp",
        "--trainer.devices=2",
        ranks=2,
    )
    fit(tmp_path, *flags, "--run_dir=moved")
    weights = [checkpoint(tmp_path / run)["state_dict"] for run in ("run", "moved")]
    assert largest_difference(*weights) < 1e-5 and any("trainable_tokens" in name for name in weights[0])


def test_a_checkpoint_without_those_rows_resumes_without_them(tmp_path):
    def train(module, epochs, **options):
        trainer = Trainer(**QUIET, max_epochs=epochs)
        trainer.fit(module, datamodule=SupervisedData(ROWS, holdout=0, chat_template="chatml"), **options)
        return trainer

    earlier = LoraLM(base := save_base(tmp_path / "base"))
    earlier.backbone.trains_markers = False
    train(earlier, 1).save_checkpoint(tmp_path / "a.ckpt")
    assert train(later := LoraLM(base), 2, ckpt_path=tmp_path / "a.ckpt").global_step == 2
    assert later.state_dict().keys() == earlier.state_dict().keys()


@pytest.mark.slow
def test_on_a_real_base_a_new_end_token_starts_as_likely_as_the_end_of_a_document():
    module = LoraLM(hub.available(hub.GPT2), special_tokens=["<|im_start|>", "<|im_end|>"])
    Trainer(**QUIET).validate(module, datamodule=SupervisedData(ROWS, ROWS[:1], chat_template="chatml"), verbose=False)
    logits = module.network(torch.tensor([[40, 13]])).logits[0, -1].tolist()
    assert logits[-1] == pytest.approx(logits[module.tokenizer.eos_token_id], abs=1e-3) != logits[-2]
