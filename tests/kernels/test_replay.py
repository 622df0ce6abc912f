"""Replayed kernel calls against the same passes in Python."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from support.families import FAMILIES
from transformers import AutoConfig, AutoModelForCausalLM

from stagelm import kernels
from stagelm.attention import TREE_ATTENTION, hidden_states
from stagelm.batch import Batch, Example
from stagelm.kernels import block, gemm
from stagelm.kernels.elementwise import add
from stagelm.models.dtypes import Frozen
from stagelm.simd import recording, rooms
from stagelm.simd.replay import AutogradNode


@pytest.mark.skipif(not gemm.is_fastest(torch.bfloat16), reason="PyTorch's matmul is used here (use x86 without AMX)")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "full"), ("qwen3", "full"), ("qwen2", "lora"), ("llama", "int8")]
)
def test_blocks_give_the_same_bits_for_other_weights_and_batches(monkeypatch, family, kind, autocast):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **FAMILIES["llama"][0], vocab_size=11))
    if kind != "full":
        get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    if kind == "int8":
        Frozen.for_training("int8", False, torch.device("cpu")).convert(model, model.model.layers)
    kernels.speed_up(model)
    model.set_attn_implementation(TREE_ATTENTION)
    weights = [weight for weight in model.model.parameters() if weight.requires_grad]
    rows = np.random.default_rng(0).integers(11, size=(2, 2, 30))
    batches = [Batch.from_examples([Example(row, np.ones(30, bool)) for row in pair]) for pair in rows]

    def results():
        """Both forward passes come before the backward ones, of which there are two each."""
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            states = [hidden_states(model.model, batch) for batch in batches]
            with torch.inference_mode():
                unrecorded = hidden_states(model.model, batches[0])
        gradients = [torch.autograd.grad(x.sin().sum(), weights, retain_graph=True) for x in states * 2]
        return [unrecorded, *states, *(part for parts in gradients for part in parts)]

    with monkeypatch.context() as patch:
        patch.setattr(block._NODE, "in_python", None)
        replayed = results()
    monkeypatch.setattr(block, "_NODE", block._NODE.in_python)
    assert all(torch.equal(a, b) for a, b in zip(replayed, results(), strict=True))


def adding(other):
    return AutogradNode(lambda inputs, x, saved: add(x, other(inputs), torch.empty_like(x)), None)


@torch.no_grad()
def test_a_tensor_from_elsewhere_is_looked_up_each_time():
    held, x = [], torch.zeros(2, 3)
    node = adding(lambda _: held[-1])
    for value in (1.0, 2.0):
        held.append(torch.full_like(x, value))
        assert torch.equal(node((), x, []), held[-1])


@torch.no_grad()
def test_the_attempt_to_record_draws_no_random_number():
    node, x = adding(lambda _: torch.rand(2, 3)), torch.zeros(2, 3)
    torch.manual_seed(0)
    expected = [torch.rand(2, 3) for _ in range(2)]
    torch.manual_seed(0)
    assert all(torch.equal(node((), x, []), drawn) for drawn in expected)


@torch.no_grad()
def test_arguments_that_were_one_tensor_may_later_be_two():
    node, (x, y) = adding(lambda inputs: inputs[0]), torch.randn(2, 2, 3)
    assert torch.equal(node((x,), x, []), x + x) and torch.equal(node((y,), x, []), x + y)


@given(st.lists(st.sets(st.integers(0, 7), min_size=1)), st.lists(st.integers(1, 9), min_size=8, max_size=8))
def test_buffers_in_use_at_once_never_overlap(calls, sizes):
    offsets, end = recording._laid_out([(i, buffer) for i, used in enumerate(calls) for buffer in used], sizes)
    for i in range(len(calls)):
        live = set().union(*calls[: i + 1]) & set().union(*calls[i:])
        spans = [set(range(offsets[buffer], offsets[buffer] + sizes[buffer])) for buffer in live]
        assert all(max(span) < end for span in spans) and not any(a & b for a, b in combinations(spans, 2))


def test_a_room_is_used_again_only_once_its_last_view_has_gone():
    rooms.release()
    view = rooms.take(100, "test")[10:].fill_(1)
    other = rooms.take(100, "test").fill_(2)
    assert view.eq(1).all()
    address = view.data_ptr() - 10
    del view
    assert rooms.take(150, "test").data_ptr() == address != other.data_ptr()
    assert len(rooms.take(100_000, "test").fill_(3)) == 100_000
