"""Many families against Transformers' own loss, logits and generation."""

import json
import logging

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support.data import checkpoint, pairs, write_jsonl
from support.families import FAMILIES, VOCABULARY, auto_class, save_family
from support.training import fit, summed_loss
from transformers import AutoConfig, AutoModel, AutoTokenizer

from stagelm import StagelmError
from stagelm.backbones import BackboneAdapter, Capabilities
from stagelm.batch import Batch
from stagelm.callbacks import SaveResult, ScoreAnswers
from stagelm.datamodules import SupervisedData
from stagelm.exporting import folders
from stagelm.generation import Generator
from stagelm.generation.loop import complete
from stagelm.generation.rows import Request
from stagelm.lightning_modules import LoraLM
from stagelm.models.adapters.choosing import adapter_class
from stagelm.models.source import ModelSource
from stagelm.models.weights import for_inference

TOKENS = torch.tensor([[0, 6, 80, 90, 100, 7, 110, 120, 130, 140, 150, 160]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return lambda family, **changes: save_family(tmp_path_factory.mktemp(family), family, **changes)


@pytest.fixture
def data(tmp_path):
    return SupervisedData(write_jsonl(tmp_path / "t.jsonl", pairs(6)), holdout=0, epochs=2, lr=0.1)


def plain(family, folder):
    return auto_class(family).from_pretrained(folder, attn_implementation="eager")


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(input_ids=tokens, use_cache=False).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_validates_answers_and_exports(family, base, tmp_path, caplog):
    folder, valid = base(family), [{"prompt": "q" * n, "answer": "a"} for n in (1, 9)]
    data, model = SupervisedData(pairs(6), valid, epochs=1, batch_size=3, lr=0.1), LoraLM(folder, lora_rank=2)
    with caplog.at_level(logging.INFO, "stagelm"):
        _, recorder, _ = fit(tmp_path, data, SaveResult(), ScoreAnswers("chrf"), model=model, num_sanity_val_steps=0)
    examples = data.sample_examples(2)
    prompts = ["q" * model.tokenizer.decode(example.tokens).count("q") for example in examples]
    responses = Generator(tmp_path).generate(prompts, max_new_tokens=12)
    assert [response.text for response in responses] == [answer.generated for answer in model.eval().answer(examples)]
    assert model.backbone.capabilities.tree_batches == FAMILIES[family][1] == ("plain padded rows" not in caplog.text)
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)

    stock = plain(family, folder)
    untrained = logits(stock)
    reloaded = PeftModel.from_pretrained(stock, tmp_path / "model")
    batch = Batch.from_examples([example for *_, examples in recorder.steps for example in examples])
    expected, _ = summed_loss(reloaded, batch.examples)
    assert model.eval()(batch).loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (logits(reloaded) - untrained).abs().max() > 0.01

    folders.merge(ModelSource(tmp_path / "model"), tmp_path / "merged", torch.float32)
    torch.testing.assert_close(logits(plain(family, tmp_path / "merged")), logits(reloaded), atol=1e-4, rtol=1e-4)

    merged = for_inference(ModelSource(tmp_path / "merged"), "cpu")
    requests = [Request(TOKENS[0, :length].tolist(), new) for length, new in ((9, 2), (3, 7), (6, 5))]
    for request, output in zip(requests, [done.tokens for done in complete(merged, requests, ())], strict=True):
        sequence = torch.tensor([[*request.prompt, *output]])
        assert output == logits(merged, sequence)[0, len(request.prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("family", "wanted", "names"),
    [
        ("llama", "all", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("llama", "qv", "q_proj v_proj"),
        ("llama", ["mlp.up_proj", "k_proj"], "up_proj k_proj"),
        ("gpt2", "attn", "c_attn c_proj"),
        ("gpt_neox", "attn", "query_key_value dense"),
        ("phi3", "qv", "qkv_proj"),
        ("qwen3_5_text", "dense", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("qwen3_5_text", "attn", "q_proj k_proj v_proj o_proj out_proj in_proj_qkv in_proj_z in_proj_a in_proj_b"),
        ("qwen3_moe", "all", "q_proj k_proj v_proj o_proj"),
        ("nemotron_h", "all", "in_proj q_proj k_proj v_proj o_proj up_proj down_proj"),
        ("glm4_moe_lite", "all", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj"),
    ],
)
def test_targets_resolve_to_real_layers(base, family, wanted, names):
    adapter = BackboneAdapter(base(family))
    layers = adapter.lora_targets(adapter.load_model(), wanted)
    assert {layer.rpartition(".")[2] for layer in layers} == set(names.split())
    assert wanted != "attn" or not any("mlp" in layer for layer in layers)


@pytest.mark.parametrize("wanted", ["lm_head", ["q_proj", "qq_proj"], [], "proj"])
def test_an_unknown_target_lists_what_exists(base, wanted):
    adapter = BackboneAdapter(base("llama"))
    with pytest.raises(StagelmError, match="matches no layer.*down_proj, gate_proj, k_proj"):
        adapter.lora_targets(adapter.load_model(), wanted)


def test_a_composites_other_parts_get_no_lora(base):
    adapter = BackboneAdapter(base("mistral3"))
    assert all("language_model" in layer for layer in adapter.lora_targets(adapter.load_model(), "all"))


@pytest.mark.parametrize(
    ("family", "rows", "tables"), [("llama", 265, 2), ("llama", 288, 2), ("qwen3", 266, 1), ("gemma4_text", 265, 2)]
)
def test_new_tokens_start_at_the_mean_and_only_their_rows_are_trained(base, tmp_path, family, rows, tables):
    folder, new = base(family, vocab_size=rows), [VOCABULARY, VOCABULARY + 1]
    (tmp_path / "t.jinja").write_text("{% for m in messages %}<|a|>{{ m.content }}<|end|>{% endfor %}")
    train = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "q", "answer": "a"}])
    data = SupervisedData(train, train, epochs=30, lr=0.03, chat_template=str(tmp_path / "t.jinja"))
    model = LoraLM(folder, lora_rank=2, special_tokens=["<|a|>", "<|end|>", "<mask>"])
    _, recorder, _ = fit(tmp_path, data, SaveResult(), model=model, check_val_every_n_epoch=10)
    original = plain(family, folder)
    means = [w[:VOCABULARY].mean(0) for name, w in original.named_parameters() if "embed" in name or "lm_head" in name]
    first = {w.data_ptr(): w for name, w in recorder.starts[0].items() if "trainable_tokens" in name}.values()
    assert len(first) == tables and all(any(torch.equal(w[1], mean) for mean in means) for w in first)
    for saved in (
        load_file(tmp_path / "model/adapter_model.safetensors"),
        checkpoint(tmp_path, "stage1-best")["state_dict"],
    ):
        assert max(len(weight) for weight in saved.values()) <= 64

    folders.merge(ModelSource(tmp_path / "model"), tmp_path / "merged", torch.float32)
    merged, tokenizer = plain(family, tmp_path / "merged"), AutoTokenizer.from_pretrained(tmp_path / "merged")
    table, before = merged.get_input_embeddings().weight, original.get_input_embeddings().weight
    assert len(table) == max(rows, VOCABULARY + 2)
    assert all(torch.equal(table[i], before[i]) for i in range(rows) if i not in new)
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "q"}], return_tensors="pt")
    output = merged.generate(**inputs, max_new_tokens=6)
    assert tokenizer.decode(output[0]) == "<|a|>q<|end|><|a|>a<|end|>"
    torch.testing.assert_close(logits(merged, output), logits(model.network, output), atol=1e-4, rtol=1e-4)


def test_an_fp8_release_loads_as_ordinary_weights(base, data, tmp_path):
    folder = base("llama", intermediate_size=64)
    weights, expected = load_file(f"{folder}/model.safetensors"), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.25)
        expected[name] = weights[name].float() / 4
    save_file(weights, f"{folder}/model.safetensors")
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    config.save_pretrained(folder)
    loaded = BackboneAdapter(folder).load_model().state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in expected.items())
    model, _, _ = fit(tmp_path, data, SaveResult(), model=LoraLM(folder))
    folders.merge(ModelSource(tmp_path / "model"), tmp_path / "merged", torch.float32)
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    torch.testing.assert_close(logits(plain("llama", tmp_path / "merged")), logits(model.network), atol=1e-4, rtol=1e-4)


def test_what_is_no_whole_decoder_is_refused(base, tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(StagelmError, match="encoder-decoder"):
        BackboneAdapter(str(tmp_path)).load_model()
    AutoModel.from_pretrained(base("llama")).save_pretrained(tmp_path)
    with pytest.raises(StagelmError, match="no weights for lm_head"):
        BackboneAdapter(str(tmp_path)).load_model()
    AutoConfig.for_model("llama", quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    with pytest.raises(StagelmError, match="quantised with awq"):
        BackboneAdapter(str(tmp_path)).load_model()


def test_remote_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(StagelmError, match="set trust_remote_code"):
        BackboneAdapter(str(tmp_path)).load_model()


def test_a_head_that_the_adapter_gets_wrong_is_noticed(base):
    class Unscaled(BackboneAdapter):
        def logits(self, model, hidden):
            return model.lm_head(hidden)

    adapter = Unscaled(base("granite"))
    with pytest.raises(StagelmError, match="override `logits`"):
        adapter.probe(adapter.load_model())


def test_capabilities_are_probed_and_validated(base, caplog):
    def probe(family):
        adapter = BackboneAdapter(base(family))
        return adapter.probe(adapter.load_model())

    assert probe("llama") == Capabilities(256, True, True) and probe("mistral") == Capabilities(256, True, False)
    assert probe("bloom") == Capabilities(None, False, True)
    from stagelm.models.adapters.probes import _report_once

    _report_once.cache_clear()
    with caplog.at_level(logging.INFO, "stagelm"):
        assert probe("qwen3_5_text") == probe("qwen3_5_text") == Capabilities(256, False, False)
    assert caplog.text.count("Optional GPU kernels") == 1
    for wrong in ({"context_window": 0}, {"tree_batches": "yes"}, {"media_types": ("smell",)}):
        with pytest.raises(StagelmError, match=next(iter(wrong))):
            Capabilities(**wrong)


@pytest.mark.parametrize(
    ("name", "cause"), [("txt", "auto, text"), ("json:loads", "not a subclass"), ("no:No", "imported")]
)
def test_a_wrong_adapter_is_named(name, cause):
    with pytest.raises(StagelmError, match=cause):
        adapter_class(name)
