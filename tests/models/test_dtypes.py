"""Frozen weights in fewer bits: in training, in what is saved, and in decoding."""

import copy
import json
import weakref
from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from scipy.linalg import block_diag, hadamard
from support.command import stagelm
from support.data import largest_difference, pairs, result_weights, write_jsonl
from support.families import save_family
from support.training import fit
from transformers import AutoModelForCausalLM

from stagelm import StagelmError
from stagelm.datamodules import DecisionData, PreferenceData, PromptData, SupervisedData
from stagelm.generation import Generator, Sampling
from stagelm.generation.prefix_cache import PrefixCache
from stagelm.kernels import int8, projections
from stagelm.kernels.packed import Int8Linear, PackedLinear, bitsandbytes
from stagelm.lightning_modules import GRPO, Decider, Distiller, Eagle3Draft, LoraLM, PreferenceLM
from stagelm.models import dtypes
from stagelm.models.dtypes import Frozen
from stagelm.rollouts.packed_copy import packed_copy

WIDE = {"hidden_size": 64, "intermediate_size": 160, "initializer_range": 0.05}
PACKED = ["int8", "nf4", "float16"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("dtypes") / "base", "llama", tie_word_embeddings=True, **WIDE)


def error(actual, expected):
    return float((actual.detach().float() - expected.detach()).norm() / expected.detach().norm())


def packed_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, PackedLinear)]


def test_rounding_equals_a_plain_rotation():
    x = torch.randn(7, 150)
    rotated = x @ torch.from_numpy(block_diag(hadamard(64) / 8, hadamard(64) / 8, torch.eye(22))).float()
    values, scales = int8.rounded(x, rotates=True)
    torch.testing.assert_close(scales, rotated.abs().amax(1) / 127)
    assert (values - rotated / scales[:, None]).abs().max() < 0.501
    x[2, 5] = torch.nan
    assert int8.rounded(x, rotates=True).scales.isnan().tolist() == [i == 2 for i in range(7)]


@pytest.mark.parametrize("input_type", [None, *int8.input_types().values()])
@pytest.mark.parametrize("rows", [3, 50])
def test_an_int8_layer_is_close_to_the_original_in_spite_of_a_large_feature(input_type, rows):
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(192, 100), torch.randn(rows, 192)
    x[:, 7], plain.weight.data[:, 7] = 60, 0.002
    layer, direction = Int8Linear(plain, torch.float32, input_type), torch.randn(rows, 100)
    outputs = [projections.project(x.requires_grad_(), layer), layer(x), plain(x)]
    gradients = [torch.autograd.grad(output, x, direction)[0] for output in outputs]
    assert max(error(output, outputs[2]) for output in outputs[:2]) < 0.09  # it is 0.13 without the rotation
    assert max(error(gradient, gradients[2]) for gradient in gradients[:2]) < 0.025
    torch.testing.assert_close(layer.unpack(layer.values, torch.float64).float(), layer.weight)  # as on a GPU


def test_a_heads_gradient_keeps_the_weight_of_its_many_small_values():
    """Plain rounding would leave the target alone, and be wrong by the weights' mean."""
    torch.manual_seed(0)
    plain = torch.nn.Linear(100, 4099)
    plain.weight.data += 0.2
    layer = Int8Linear(plain, torch.float32, torch.int8)
    layer.is_head = True
    x, gradient = torch.randn(9, 100, requires_grad=True), torch.full((9, 4099), 1 / 4098)
    gradient[range(9), range(4090, 4099)] = -1
    actual, expected = (torch.autograd.grad(y, x, gradient)[0] for y in (projections.project(x, layer), plain(x)))
    assert error(actual, expected) < 0.2 and error(-plain.weight[4090:], expected) > 3


def test_where_int8_is_no_faster_it_says_so_and_still_saves_memory(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(int8, "input_type", lambda dtype: None)
    dtypes._say_that_int8_is_not_faster.cache_clear()
    model, *_ = fit(tmp_path, SupervisedData(pairs(4), holdout=0, epochs=1), model=LoraLM(base, dtype="int8"))
    assert caplog.text.count("saves memory alone") == 1
    assert {(layer.values.dtype, layer.input_type) for layer in packed_layers(model)} == {(torch.int8, None)}


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """The module after one step, and what that made of its adapter."""

    @cache
    def step(family, dtype):
        folder = tmp_path_factory.mktemp(family)
        base = save_family(folder / "base", family, initializer_range=0.05)
        model = LoraLM(base, lora_dropout=0, dtype=dtype, optimizer=torch.optim.SGD)
        fit(folder, SupervisedData(pairs(8), holdout=0, epochs=1), model=model)
        return model, torch.cat([value.flatten() for name, value in model.state_dict().items() if "lora_B" in name])

    return step


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.1), ("nf4", 0.5), ("float16", 0.005)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_step_is_close_to_that_in_fp32(step, family, dtype, tolerance):
    (plain, expected), (packed, actual) = step(family, "float32"), step(family, dtype)
    assert 0 < error(actual, expected) < tolerance
    assert len(packed_layers(packed)) == {"llama": 14, "gpt2": 8}[family] + (dtype == "int8")
    assert packed.describe()["parameters"] == plain.describe()["parameters"]
    with pytest.raises(StagelmError, match="export --format merged"):
        packed.network.merge_and_unload()


@pytest.mark.parametrize("dtype", PACKED)
def test_a_run_resumes_exactly_and_its_adapter_merges_into_the_original_weights(base, tmp_path, dtype):
    def train(run, *flags):
        flags = ["--model.base", base, "--model.dtype", dtype, "--data.train=rows.jsonl", "--data.lr=0.01", *flags]
        stagelm("fit", "--config=lora", "--run_dir", run, "--data.holdout=0", *flags, cwd=tmp_path).ok()

    write_jsonl(tmp_path / "rows.jsonl", pairs(16))
    train("whole")
    train("broken", "--trainer.max_steps=3")
    train("broken")
    assert largest_difference(result_weights(tmp_path / "whole"), result_weights(tmp_path / "broken")) == 0
    stagelm("export", "whole", "--format=merged", "--output=merged", cwd=tmp_path).ok()
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "whole/model")
    merged, state = load_file(tmp_path / "merged/model.safetensors"), expected.merge_and_unload().state_dict()
    assert largest_difference(merged, {name: state[name] for name in merged}) < 1e-6


@pytest.mark.parametrize(("dtype", "strategies"), [("int8", ["fsdp", "ddp"]), ("nf4", ["fsdp"])])
@pytest.mark.slow
def test_two_ranks_train_what_one_does(base, tmp_path, dtype, strategies):
    write_jsonl(tmp_path / "rows.jsonl", pairs(16))
    flags = ["--config=lora", "--model.base", base, "--model.dtype", dtype, "--data.train=rows.jsonl"]
    flags += ["--verdict.rows=0", "--trainer.precision=32-true", "--optimizer=SGD", "--data.lr=0.1"]
    stagelm("fit", *flags, "--run_dir=one", cwd=tmp_path).ok()
    for strategy in strategies:
        devices = ["--trainer.devices=2", "--trainer.strategy", strategy]
        stagelm("fit", *flags, *devices, "--run_dir", strategy, cwd=tmp_path, ranks=2).ok()
        assert largest_difference(result_weights(tmp_path / "one"), result_weights(tmp_path / strategy)) < 2e-4


@pytest.mark.parametrize("dtype", PACKED)
def test_every_module_on_a_base_takes_it(base, tmp_path, dtype):
    deep = save_family(tmp_path / "deep", "llama", num_hidden_layers=8)
    rows, small = pairs(4), {"holdout": 0, "epochs": 1}
    cases = [
        (
            Decider(base, dtype=dtype),
            DecisionData([{"text": f"t{i}", "label": "ab"[i % 2]} for i in range(4)], **small),
        ),
        (
            PreferenceLM(base, dtype=dtype),
            PreferenceData([r | {"chosen": "a", "rejected": "b"} for r in rows], **small),
        ),
        (Distiller(base, base, dtype=dtype, max_new_tokens=3), PromptData(rows, **small)),
        (Eagle3Draft(deep, dtype=dtype, steps=2), SupervisedData(rows, **small)),
    ]
    for module, data in cases:
        fit(tmp_path, data, model=module)
        assert packed_layers(module.causal_lm) and 0 <= abs(module.history.totals[0].loss_sum) < torch.inf


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dtype": "int4"}, "it can be auto"),
        ({"dtype": "int8", "lora_rank": 0}, "dtype cannot be int8"),
        ({"use_dora": True, "lora_rank": 0}, "use_dora cannot be set"),
    ],
)
def test_a_setting_that_cannot_work_is_named(base, settings, words):
    with pytest.raises(StagelmError, match=words):
        LoraLM(base, **settings)


# Decoding


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("count", [1, 3, 12])
def test_the_fast_step_answers_as_transformers_does(tmp_path, monkeypatch, family, count):
    base = save_family(tmp_path / "base", family, attention_bias=True)
    prompts, sampling = ["x" * (i // 2 + 1) for i in range(count)], Sampling(1.0, seed=1)
    fast = Generator(base, raw=True)
    answers = fast.generate(prompts, sampling, 80)
    assert PrefixCache.suits(fast.model)
    monkeypatch.setenv("STAGELM_FAST_PATHS", "0")
    assert Generator(base, raw=True).generate(prompts, sampling, 80) == answers


def test_a_model_that_computes_otherwise_is_decoded_by_transformers(base, monkeypatch, caplog):
    model = Generator(base).model
    mlp = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x, stock=mlp.forward: 2 * stock(self, x))
    assert not PrefixCache.suits(model) and "its logits differ" in caplog.text


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """An adapter's folder, and the module that trained it."""
    folder = tmp_path_factory.mktemp("tuned")
    model, *_ = fit(folder, SupervisedData(pairs(8), holdout=0, epochs=20, lr=0.01), model=LoraLM(base))
    model.save_model(folder / "model", 1, None)
    return folder / "model", model.eval()


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.03), ("int8", 0.05), ("nf4", 0.4)])
def test_a_generator_merges_its_adapter_and_packs_the_weights(base, tuned, dtype, tolerance):
    folder, model = tuned
    tokens, packed = torch.arange(5, 25)[None], Generator(folder, dtype=dtype)
    expected = model.network(tokens).logits
    assert error(Generator(base).model(tokens).logits, expected) > 2 * tolerance
    assert error(packed.model(tokens).logits, expected) < tolerance and PrefixCache.suits(packed.model)
    assert bool(packed_layers(packed.model)) == (dtype != "bfloat16")


def test_the_commands_take_a_dtype(trained, tmp_path):
    run = next(trained.glob("**/run.json")).parent
    asked = ["generate", run, "--prompt=abc"]
    assert stagelm(*asked, "--dtype=int8", cwd=tmp_path).ok().out == stagelm(*asked, cwd=tmp_path).ok().out != "\n"
    assert stagelm("chat", run, "--dtype=int8", stdin="abc\n", cwd=tmp_path).ok().out.strip()
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "abc", "answer": "cba"}])
    losses = []
    for dtype in ("auto", "int8"):
        stagelm("evaluate", run, "--input=rows.jsonl", "--dtype", dtype, "--output", dtype, cwd=tmp_path).ok()
        losses.append(json.loads((tmp_path / dtype / "scores.json").read_text())[0]["value"])
    assert 0 < abs(losses[0] - losses[1]) < 0.05
    stagelm(*asked, "--dtype=int8", "--device=auto", cwd=tmp_path).refused("needs one device")


@pytest.mark.parametrize("settings", [{}, {"dtype": "int8"}, {"use_dora": True, "use_rslora": True}, {"lora_rank": 0}])
def test_a_samplers_copy_is_the_policy_merged(base, tmp_path, settings):
    model, *_ = fit(tmp_path, SupervisedData(pairs(8), holdout=0, epochs=3, lr=0.07), model=LoraLM(base, **settings))
    tokens, before = torch.arange(5, 10)[None], copy.deepcopy(model.state_dict())
    with packed_copy(model.eval().causal_lm, model.adapter, Frozen("float32", False)) as merged:
        assert error(merged(tokens).logits, model.network(tokens).logits) < (0.02 if "dtype" in settings else 1e-4)
    with packed_copy(model.causal_lm, model.adapter, Frozen("int8", True)) as packed:
        weights = weakref.ref(packed.model.layers[0].mlp.up_proj.values.untyped_storage())
    assert weights() is None, "each step's copy would stay until the garbage collector next runs"
    assert largest_difference(before, model.state_dict()) == 0


def in_nf4(model):
    """A copy whose blocks' matrices have been through bitsandbytes and back."""
    rounded, library = copy.deepcopy(model), bitsandbytes()
    for weight in (weight for weight in rounded.model.layers.parameters() if weight.ndim == 2):
        weight.data = library.dequantize_4bit(*library.quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    return rounded


def response_log_probs(model, sample):
    tokens = torch.tensor(sample.tokens)
    every = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
    return every[-sample.response_length :, 0].detach()


@pytest.mark.parametrize(("dtype", "cap"), [(None, None), ("nf4", 2)])
def test_grpo_weighs_the_tokens_of_a_packed_sampler(base, tmp_path, monkeypatch, dtype, cap):
    monkeypatch.setattr("stagelm.hardware.has_native_bf16", lambda _: False)
    options = {"rewards": "support.policies:uneven", "reward_key": "score", "group_size": 4, "max_new_tokens": 5}
    model = GRPO(base, sampler_dtype=dtype, **options)
    _, recorder, trainer = fit(tmp_path, PromptData(pairs(4), holdout=0, epochs=2, lr=0.01), model=model)
    model.load_state_dict(recorder.starts[-1])  # the weights that made the last rollout
    model.save_model(tmp_path / "model", 1, None)
    policy = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "model"
    ).merge_and_unload()
    sampler, samples = in_nf4(policy) if dtype else policy, model.rollout.samples
    exact, sampled = (torch.cat([response_log_probs(m, sample) for sample in samples]) for m in (policy, sampler))
    reported = torch.tensor([value for sample in samples for value in sample.rollout_log_probs])
    torch.testing.assert_close(reported, sampled, atol=1e-5, rtol=0)
    gap = float((exact - sampled).abs().mean())
    assert float(trainer.callback_metrics["train/rollout_gap"]) == pytest.approx(gap, abs=1e-5)
    assert (gap > 0.005) == bool(dtype) and model.objective.importance_cap == cap
