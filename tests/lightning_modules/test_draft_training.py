"""A draft's config, its unrolled pass and its loss, against step-by-step drafting."""

import json
import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support.data import largest_difference, pairs, write_jsonl
from support.drafting import PlainDraft
from support.families import FAMILIES, VOCABULARY, auto_class, save_family
from support.training import fit
from support.trees import batches, example
from transformers import AutoConfig, AutoTokenizer, LlamaConfig

from stagelm import StagelmError
from stagelm.batch import Batch
from stagelm.callbacks import SaveResult
from stagelm.datamodules import SupervisedData
from stagelm.drafts import config as configs
from stagelm.drafts.network import Draft
from stagelm.drafts.target import Target
from stagelm.drafts.unrolling import Rows, unroll
from stagelm.generation import Generator
from stagelm.generation.answers import Answerer
from stagelm.lightning_modules import Eagle3Draft, LoraLM

SMALL = LlamaConfig(
    vocab_size=9,
    hidden_size=16,
    intermediate_size=24,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_hidden_layers=8,
)


@pytest.fixture(scope="module")
def draft():
    torch.manual_seed(0)
    draft = Draft(configs.derive(SMALL, draft_vocab_size=5))
    for weight in draft.parameters():
        torch.nn.init.normal_(weight, float(weight.ndim == 1), 0.3)
    return draft.requires_grad_(False)


def prefix_features(tokens):
    """Like a target's, they depend on all tokens so far and on no later one."""
    table = torch.randn(64, 4, 48, generator=torch.Generator().manual_seed(1))
    return table[torch.arange(len(tokens)) % 64, tokens].cumsum(0).sin()


EMBEDDINGS = torch.randn(4, 16, generator=torch.Generator().manual_seed(2))


@settings(max_examples=20)
@given(batches(), st.integers(1, 7))
def test_the_unrolled_pass_gives_the_logits_of_step_by_step_drafting(draft, examples, steps):
    examples = examples[-4:]
    batch = Batch.from_examples(examples)
    features, rows = torch.zeros(len(batch.tokens), 48), Rows(batch, steps)
    for own, nodes in zip(examples, batch.example_nodes, strict=True):
        features[nodes] = prefix_features(own.tokens[: len(nodes)])
    logits = draft.lm_head(torch.stack([*unroll(draft, features, EMBEDDINGS[batch.tokens], batch, rows)]))
    assert logits.isfinite().all()
    places, weights = {int(node): i for i, node in enumerate(rows.label_nodes)}, torch.zeros_like(rows.weights)
    plain = PlainDraft(draft.state_dict(), draft.config)
    for own, nodes in zip(examples, batch.example_nodes, strict=True):
        for (t, k), expected in plain.logits(prefix_features(own.tokens), EMBEDDINGS[own.tokens], steps).items():
            if t + k + 2 < len(own.tokens) and own.loss_mask[t + k + 2]:
                weights[k, place := places[nodes[t + k + 1]]] += 1
                assert (logits[k, place] - expected).abs().max() < 2e-4
    assert torch.equal(rows.weights, weights)


def test_drafting_with_a_cache_gives_the_same_logits(draft):
    tokens = np.array([0, 3, 1, 1, 2, 0, 3, 2, 1])
    features, embeddings = prefix_features(tokens), EMBEDDINGS[tokens]
    expected = PlainDraft(draft.state_dict(), draft.config).logits(features, embeddings, 4)
    _, past = draft.step(embeddings[1:3], draft.fc(features[:2]), None)
    hidden, past = draft.step(embeddings[3:6], draft.fc(features[2:5]), past)
    for k in range(4):
        if k:
            hidden, past = draft.step(embeddings[5 + k][None], hidden, past)
        torch.testing.assert_close(draft.lm_head(draft.norm(hidden))[0], expected[4, k], atol=1e-4, rtol=0)


def test_a_one_token_answer_is_learned_once_at_each_step_that_can_reach_it():
    rows = Rows(Batch.from_examples([example([0, 1, 2, 3, 1], [False] * 4 + [True])]), 5)
    assert (rows.label_nodes.tolist(), rows.weights[:, 0].tolist()) == ([3], [1, 1, 1, 0, 0])


def test_the_head_covers_the_most_frequent_tokens():
    draft = Draft(configs.derive(SMALL, draft_vocab_size=4))
    draft.cover(torch.tensor([0, 0, 5, 0, 0, 0, 9, 0, 1]))
    assert (draft.t2d.nonzero()[:, 0].tolist(), draft.d2t.tolist()) == ([0, 2, 6, 8], [0, 1, 4, 5])


def trained_draft(folder, base, rows=None, data=None, **options):
    path = write_jsonl(folder / "train.jsonl", rows or pairs(6))
    data = SupervisedData(path, holdout=0, epochs=2, lr=0.01, **data or {})
    return *fit(folder, data, SaveResult(), model=Eagle3Draft(base, **{"steps": 3} | options))[:2], data


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("target"), "llama", num_hidden_layers=4)


def test_loss_accuracy_and_gradients_equal_those_of_plain_drafting(base, tmp_path, monkeypatch):
    monkeypatch.setattr("stagelm.drafts.loss.labels_in_a_chunk", lambda *_: 7)
    model, recorder, _ = trained_draft(tmp_path, base, draft_vocab_size=150)
    examples = [*recorder.steps[0][2], recorder.steps[0][2][0], example([5, 6, 7, 8])]
    model.zero_grad()
    outcome = model(Batch.from_examples(examples))
    outcome.loss.backward()

    weights = load_file(tmp_path / "model/model.safetensors")
    trained = {name: weights[name].requires_grad_() for name, _ in model.network.named_parameters()}
    plain = PlainDraft(weights, json.loads((tmp_path / "model/config.json").read_text()))
    loss, hits = plain.metrics(auto_class("llama").from_pretrained(base), examples, 3)
    loss.backward()
    assert outcome.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    metrics = model.derive_metrics({name: float(value) / outcome.count for name, value in outcome.sums.items()})
    assert [metrics[f"accuracy_{k}"] for k in range(3)] == pytest.approx([np.mean(own) for own in hits])
    assert metrics["accuracy_0"] > 0 and 0 < metrics["in_vocabulary"] < 1
    for name, weight in model.network.named_parameters():
        expected = trained[name].grad * (model.feature_scale if name == "fc.weight" else 1)
        torch.testing.assert_close(weight.grad, expected, atol=2e-4, rtol=1e-3)
    assert set(np.concatenate([e.targets for e in examples[:-1]])) <= set(plain.ids.tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_for_any_family_leaves_its_answers_as_they_are(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    model, recorder, _ = trained_draft(tmp_path, base)
    one = recorder.steps[0][2][0]
    batch = Batch.from_examples(recorder.steps[0][2])
    output = auto_class(family).from_pretrained(base, attn_implementation="eager")(
        input_ids=torch.from_numpy(one.tokens[:-1])[None], output_hidden_states=True, use_cache=False
    )
    features = model.target.states(batch)[0][batch.example_nodes[0]]
    torch.testing.assert_close(features[:, :32], output.hidden_states[1][0], atol=1e-4, rtol=1e-4)
    if family in ("qwen3_5_text", "nemotron_h"):
        with pytest.raises(StagelmError, match="cannot forget a wrong guess"):
            Generator(base, draft=tmp_path)
        return
    plain, drafted = (Generator(base, draft=d).generate(["q0-1", "abc"], max_new_tokens=20) for d in (None, tmp_path))
    assert drafted == plain and drafted[0].spec_info.spec_draft_token_num


def test_in_bf16_the_master_weights_stay_in_fp32(base, tmp_path):
    data = SupervisedData(write_jsonl(tmp_path / "t.jsonl", pairs(6)), holdout=0, epochs=2)
    losses = []
    for precision in ("32-true", "bf16-mixed"):
        model, _, trainer = fit(tmp_path, data, model=Eagle3Draft(base, feature_cache_gb=1), precision=precision)
        losses.append(float(trainer.callback_metrics["train/loss"]))
    assert {w.dtype for w in model.parameters()} == {torch.float32} and model.target.model.dtype == torch.bfloat16
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    with pytest.raises(StagelmError, match="stay in fp32"):
        fit(tmp_path, data, model=Eagle3Draft(base), precision="bf16-true")


def test_weights_are_drawn_on_the_cpu_whatever_the_default_device(base, tmp_path):
    """Lightning makes a GPU the default while a module is built."""
    model = trained_draft(tmp_path, base)[0]
    del model.network, model.feature_scale
    with torch.device("meta"):
        model.configure_model()
    assert {value.device.type for value in model.state_dict().values()} == {"cpu"}


def test_cached_states_are_computed_once_and_change_nothing(base, tmp_path, monkeypatch, caplog):
    calls, compute, data = [], Target._compute, {"cache_dir": tmp_path / "cache", "batch_size": 2}
    monkeypatch.setattr(Target, "_compute", lambda self, batch: calls.append(1) or compute(self, batch))

    def train(size):
        calls.clear()
        return trained_draft(tmp_path, base, data=data, feature_cache_gb=size)[0].network.state_dict(), len(calls) - 1

    with caplog.at_level(logging.INFO, "stagelm"):
        (plain, uncached), (first, filling), (second, filled) = train(1e-6), train(1), train(1)
    assert (uncached, filling, filled) == (6, 3, 0) and "exceed feature_cache_gb" in caplog.text
    assert largest_difference(first, plain) < 1e-4 and largest_difference(first, second) == 0
    next((tmp_path / "cache/features").glob("*/*")).write_bytes(b"cut short")
    assert train(1)[1] == 1


@pytest.mark.parametrize(("size", "warnings"), [(1, 1), (None, 0)])
def test_a_vocabulary_that_misses_the_targets_choices_is_named_once(base, tmp_path, caplog, size, warnings):
    data = SupervisedData(write_jsonl(tmp_path / "t.jsonl", pairs(6)), holdout=0.3, epochs=2)
    fit(tmp_path, data, model=Eagle3Draft(base, steps=1, draft_vocab_size=size))
    assert caplog.text.count("Raise draft_vocab_size") == warnings


def test_a_resumed_run_says_if_the_targets_answers_have_changed(base, tmp_path, monkeypatch, caplog):
    def train(cache, **options):
        data = SupervisedData(path, holdout=0, epochs=3, max_length=40, cache_dir=tmp_path / cache)
        return fit(tmp_path, data, model=Eagle3Draft(base, steps=1, own_answers=True), **options)[2]

    path = write_jsonl(tmp_path / "t.jsonl", pairs(3))
    train("first", max_steps=1).save_checkpoint(saved := tmp_path / "saved.ckpt")
    train("second", ckpt_path=saved)
    assert "written anew" not in caplog.text
    monkeypatch.setattr(Answerer, "answer", lambda _, prompts, limit: [([5], True) for _ in prompts])
    train("third", ckpt_path=saved)
    assert "written anew" in caplog.text


def test_own_answers_are_the_targets_turn_after_turn(trained, tmp_path):
    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}

    rows = [chat("abc", "x" * 99), chat("fed", "no", "ab", "no"), {"text": "plain"}]
    _, recorder, _ = trained_draft(tmp_path, trained / "run", rows, {"max_length": 1024}, own_answers=True)
    single, double, text = sorted(recorder.steps[0][2], key=lambda own: own.line)
    tokenizer, generator = AutoTokenizer.from_pretrained(trained / "run/model"), Generator(trained / "run")
    [second] = generator.generate([chat("fed", "def", "ab")["messages"]])
    assert tokenizer.decode(single.targets) == "cba</s>" and "plain" in tokenizer.decode(text.targets)
    assert tokenizer.decode(double.targets) == f"def</s>{second.text}</s>"
    assert (tmp_path / "skipped.jsonl").read_text() == ""

    _, recorder, _ = trained_draft(tmp_path, trained / "run", rows[:1], {"max_length": 8}, own_answers=True)
    assert tokenizer.decode(recorder.steps[0][2][0].targets) == "cb"
    assert "the model's answers go past max_length 8" in (tmp_path / "skipped.jsonl").read_text()
    with pytest.raises(StagelmError, match="loss_on cannot be all"):
        trained_draft(tmp_path, trained / "run", rows, {"loss_on": "all"}, own_answers=True)


def test_the_config_follows_the_target_and_keeps_a_templates_other_keys(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    taken = sizes | {"head_dim": 32, "max_position_embeddings": 99, "rms_norm_eps": 1e-4, "hidden_act": "gelu"}
    taken |= {"vocab_size": 40_000, "bos_token_id": 3, "eos_token_id": [4, 5], "rope_parameters": rope}
    target = AutoConfig.for_model("qwen3", num_hidden_layers=30, dtype=torch.bfloat16, **taken)
    assert configs.derive(target) == taken | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
        "use_cache": True,
        "rope_theta": 5e5,
        "rope_scaling": rope,
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
        "draft_vocab_size": 32_000,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 14, 26]},
        "eagle_aux_hidden_state_layer_ids": [2, 15, 27],
    }
    template = {"draft_vocab_size": 50_000, "hidden_size": 1, "note": "mine", "eagle_config": {"other": 1}}
    (path := tmp_path / "template.json").write_text(json.dumps(template))
    config = configs.derive(target, str(path), layers=[0, 5, 9])
    assert (config["draft_vocab_size"], config["hidden_size"], config["note"]) == (40_000, 64, "mine")
    assert config["eagle_config"] == {"other": 1, "eagle_aux_hidden_state_layer_ids": [0, 5, 9]}


def test_heads_that_do_not_divide_the_width_become_fewer():
    sizes = {"hidden_size": 4096, "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
    config = configs.derive(AutoConfig.for_model("glm4_moe", **sizes))
    assert {name: config[name] for name in sizes} == sizes | {"num_attention_heads": 64}


def test_a_lora_run_with_new_tokens_can_be_the_target(base, tmp_path, caplog):
    data = SupervisedData(write_jsonl(tmp_path / "t.jsonl", pairs(6)), holdout=0, lr=0.05, chat_template="chatml")
    lora = LoraLM(base, lora_rank=2, special_tokens=["<|im_start|>", "<|im_end|>"])
    fit(target := tmp_path / "lora", data, SaveResult(), model=lora)
    trained_draft(tmp_path, target, data={"chat_template": "plain"})
    assert "chat_template is not saved with a draft" in caplog.text
    plain, drafted = (Generator(target, draft=d).generate(["q0-1"], max_new_tokens=20) for d in (None, tmp_path))
    assert drafted == plain
    with pytest.raises(StagelmError, match="other weights"):
        Generator(base, draft=tmp_path)


@pytest.mark.parametrize(
    ("count", "layers"), [(1, [0, 0, 0]), (3, [0, 1, 2]), (4, [0, 1, 2]), (6, [0, 2, 4]), (7, [1, 2, 3])]
)
def test_a_shallow_target_gives_its_own_three_blocks(count, layers):
    assert configs.default_layers(count) == layers


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 32}, "hidden_size must be 16"),
        ({"num_hidden_layers": 2}, "num_hidden_layers must be 1"),
        ({"norm_before_residual": True}, "norm_before_residual"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"target_hidden_size": 32}, "target_hidden_size"),
        ({"rope_theta": 5.0}, "rope_theta differs"),
        ({"draft_vocab_size": VOCABULARY}, "draft_vocab_size must be from 1 to 9"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"intermediate_size": "wide"}, "intermediate_size"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}}, "three blocks from 0 to 7"),
    ],
)
def test_an_own_config_that_cannot_work_is_named(tmp_path, change, words):
    (path := tmp_path / "own.json").write_text(json.dumps(configs.derive(SMALL) | change))
    with pytest.raises(StagelmError, match=f"own.json cannot be used.*{words}"):
        configs.from_file(str(path), SMALL)
