"""Each fast path against the stock modules that it replaces."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from support.data import largest_difference, pairs
from support.families import FAMILIES, save_family
from support.training import fit, summed_loss
from transformers import AutoConfig, AutoModelForCausalLM

from stagelm import kernels
from stagelm.attention import TREE_ATTENTION, hidden_states
from stagelm.batch import Batch, Example
from stagelm.datamodules import SupervisedData
from stagelm.kernels import dropout, gemm, projections, softmax
from stagelm.lightning_modules import LoraLM
from stagelm.models.backbone import count_activations
from stagelm.models.next_token import next_token_loss


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 2e-5), (True, 0.05)])
@pytest.mark.parametrize("targets", [None, "all-linear", ["q_proj", "down_proj"]])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
def test_loss_and_gradients_equal_the_stock_models(family, targets, autocast, tolerance):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES.get(family, FAMILIES["llama"])[0], vocab_size=11)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if targets:
        get_peft_model(stock, LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    for weight in stock.parameters():  # so that no norm is 1, and no bias or adapter 0
        weight.data += 0.1 * torch.randn_like(weight)
    kernels.speed_up(fast := copy.deepcopy(stock))
    fast.set_attn_implementation(TREE_ATTENTION)
    assert ("forward" in vars(fast.model.layers[0])) == (family != "gemma2")
    rows = [np.r_[1, 2, 3, np.random.default_rng(n).integers(11, size=n)] for n in (4, 30, 50)]
    examples = [Example(row, np.arange(len(row)) > 1) for row in rows]
    batch = Batch.from_examples(examples)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        cap = getattr(config, "final_logit_softcapping", None)
        head = (lambda h: torch.tanh(fast.lm_head(h) / cap) * cap) if cap else fast.lm_head
        actual = next_token_loss(hidden_states(fast.model, batch), head, fast.lm_head.parameters(), 11, batch)[0]
    expected, _ = summed_loss(stock, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance)
    pairs = ((actual, fast), (expected, stock))
    got, wanted = (torch.autograd.grad(loss, [w for w in m.parameters() if w.requires_grad]) for loss, m in pairs)
    assert all((a - b).norm() <= tolerance * b.norm() for a, b in zip(got, wanted, strict=True))


@given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 70), st.booleans(), st.integers(1, 40))
def test_a_lora_layer_of_any_shape_equals_pefts(rows, inputs, outputs, bias, rank):
    torch.manual_seed(0)
    config = LoraConfig(r=rank, target_modules=["0"], init_lora_weights=False)
    layer = get_peft_model(torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias)), config).base_model.model[0]
    x = torch.randn(rows, inputs, requires_grad=True)
    wanted = [x, *layer.requires_grad_().parameters()]
    results = ([y, *torch.autograd.grad(y.square().sum(), wanted)] for y in (projections.project(x, layer), layer(x)))
    assert all((a - b).norm() <= 1e-4 * b.norm() + 1e-6 for a, b in zip(*results, strict=True))


@pytest.mark.skipif(not gemm.is_fastest(torch.bfloat16), reason="PyTorch's matmul is used here (use x86 without AMX)")
def test_an_adapters_first_small_change_is_not_rounded_away_in_bf16():
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["0"], init_lora_weights=False)
    layer = get_peft_model(torch.nn.Sequential(torch.nn.Linear(64, 512, False)), config).base_model.model[0]
    x, layer.scaling["default"] = torch.randn(200, 64).bfloat16(), 1e-4
    change = layer(x.float()) - layer.base_layer(x.float())
    with_it, without = (projections.project(x, part).float() for part in (layer, layer.base_layer))
    assert ((with_it - without) * change).sum() / change.square().sum() > 0.8  # in PEFT's own bf16 it is near 0


@pytest.mark.parametrize("fast", ["0", "1"])
@pytest.mark.parametrize(("size", "spread", "temperature"), [(5, 1, 1), (1000, 5, 0.7), (77, 200, 1)])
def test_scores_equal_log_softmax(monkeypatch, fast, size, spread, temperature):
    monkeypatch.setenv("STAGELM_FAST_PATHS", fast)
    logits, targets, weights = (
        (spread * torch.randn(9, size)).requires_grad_(),
        torch.randint(size, (9,)),
        torch.rand(9),
    )
    expected = (logits / temperature).log_softmax(-1)[range(9), targets]
    [gradient] = torch.autograd.grad(-(expected * weights).sum(), logits)
    torch.testing.assert_close(
        tuple(softmax.score(logits, targets, weights, temperature)), (expected, logits.argmax(-1) == targets, gradient)
    )
    logits.data[3, 2] = torch.nan
    assert softmax.score(logits, targets, None).log_probs.isnan().tolist() == [i == 3 for i in range(9)]


def test_several_threads_give_the_gradients_of_one():
    model = get_peft_model(
        small_llama(), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ).base_model.model
    kernels.speed_up(model.requires_grad_())
    model.set_attn_implementation(TREE_ATTENTION)
    rows = np.random.default_rng(0).integers(11, size=(9, 90))
    batch, results = Batch.from_examples([Example(row, np.ones(90, bool)) for row in rows]), []
    try:
        for threads in (1, 3, 3):
            torch.set_num_threads(threads)
            loss = next_token_loss(hidden_states(model.model, batch), model.lm_head, [], 11, batch)[0]
            results.append(
                torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.model.parameters()))])
            )
    finally:
        torch.set_num_threads(1)
    assert (results[0] - results[1]).norm() < 1e-5 * results[0].norm() and torch.equal(*results[1:])


def test_dropout_is_pefts_for_the_same_mask(monkeypatch):
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_dropout=0.3, target_modules=["0"], init_lora_weights=False)
    layer = get_peft_model(torch.nn.Sequential(torch.nn.Linear(6, 4)), config).base_model.model[0]
    x, keep = torch.randn(9, 6, requires_grad=True), torch.rand(9, 6) > 0.3
    monkeypatch.setattr(dropout, "draw_kept", lambda x, p: keep.float())
    fast = projections.project(x, layer)
    monkeypatch.setattr(layer.lora_dropout["default"], "forward", lambda x: x * keep / 0.7)
    inputs = [x, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (fast, layer(x))))
    monkeypatch.setattr(layer.lora_dropout["default"], "forward", lambda x: x)
    torch.testing.assert_close(projections.project(x, layer.eval()), layer(x))


@pytest.mark.parametrize("rate", [0.05, 0.6])
def test_each_element_is_dropped_independently_at_the_rate(rate):
    torch.manual_seed(0)
    dropped = torch.stack([1.0 - dropout.draw_kept(torch.empty(8), rate) for _ in range(8000)])
    expected = torch.full((8, 8), rate**2).fill_diagonal_(rate)
    torch.testing.assert_close(dropped.T @ dropped / 8000, expected, atol=0.07 * (rate * (1 - rate)) ** 0.5, rtol=0)
    torch.manual_seed(0)
    assert dropout.draw_kept(torch.empty(8), rate).tolist() == (1 - dropped[0]).tolist()


def small_llama():
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **FAMILIES["llama"][0], vocab_size=11))


def test_a_block_with_attention_dropout_is_counted_as_the_stock_one():
    kernels.speed_up(model := small_llama())
    block = model.model.layers[0]
    ours, stock = count_activations(block, on_cpu=True), count_activations(block, on_cpu=False)
    block.self_attn.attention_dropout = 0.1
    assert ours < stock == count_activations(block, on_cpu=True)


def test_a_block_that_computes_otherwise_keeps_its_own_forward(monkeypatch, caplog):
    """As if a later Transformers had changed it."""
    model = small_llama()
    mlp = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x, stock=mlp.forward: 1.1 * stock(self, x))
    kernels.speed_up(model)
    assert not any("forward" in vars(layer) for layer in model.model.layers)
    assert len(caplog.messages) == 1 and "not used for 2 layers: its output differs" in caplog.text


def test_one_switch_turns_the_fast_paths_off_and_changes_no_result(tmp_path, monkeypatch):
    def train():
        data = SupervisedData(pairs(6), holdout=0, epochs=2, lr=0.1)
        return fit(tmp_path, data, model=LoraLM(base, lora_dropout=0, optimizer=torch.optim.SGD))[0]

    base = save_family(tmp_path / "base", "llama")
    fast = train()
    monkeypatch.setenv("STAGELM_FAST_PATHS", "0")
    plain = train()
    assert [any("forward" in vars(part) for part in module.modules()) for module in (fast, plain)] == [True, False]
    assert [module.backbone.capabilities.tree_batches for module in (fast, plain)] == [True, False]
    assert largest_difference(fast.state_dict(), plain.state_dict()) < 1e-6
