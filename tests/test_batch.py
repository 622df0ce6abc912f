"""The prefix tree against plain padded rows."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from support.trees import batches, example
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

from stagelm.attention import TREE_ATTENTION, TreeMask, attend, hidden_states
from stagelm.batch import Batch, block_width
from stagelm.models.next_token import next_token_loss


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=7, num_hidden_layers=2, initializer_range=0.3, **sizes))
    tree = copy.deepcopy(plain)
    plain.set_attn_implementation("eager")
    tree.set_attn_implementation(TREE_ATTENTION)
    return plain, tree


def padded_loss(model, examples):
    tokens = pad_sequence([torch.from_numpy(e.tokens) for e in examples], batch_first=True)
    labels = [torch.from_numpy(np.where(e.loss_mask, e.tokens, -100)) for e in examples]
    return model(tokens, labels=pad_sequence(labels, True, -100), num_items_in_batch=1, use_cache=False).loss


def tree_loss(model, examples):
    batch = Batch.from_examples(examples)
    return next_token_loss(hidden_states(model.model, batch), model.lm_head, model.lm_head.parameters(), 7, batch)[0]


def gradient(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def assert_same(models, examples, tolerance, autocast=False):
    plain, tree = models
    expected = padded_loss(plain, examples)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual = tree_loss(tree, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance, abs=tolerance)
    wanted, got = gradient(plain, expected), gradient(tree, actual)
    assert (wanted - got).norm() <= tolerance * wanted.norm()


@given(batches())
def test_loss_and_gradients_equal_those_of_padded_rows(models, examples):
    assert_same(models, examples, 2e-5)


@pytest.mark.parametrize("length", [20, 300, 1300])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 2e-5), (True, 0.06)])
def test_each_attention_path_agrees_with_padded_rows(models, length, autocast, tolerance):
    draw = np.random.default_rng(length)
    stem = draw.integers(7, size=length // 2).tolist()
    rows = [stem + draw.integers(7, size=n).tolist() for n in (length // 2, 3)] + [draw.integers(7, size=9).tolist()]
    assert_same(models, [example(row) for row in rows], tolerance, autocast)


@pytest.mark.parametrize(("lengths", "window"), [((9, 12, 60, 7, 20), 5), ((300, 40), None), ((1300, 40, 50), 700)])
@pytest.mark.parametrize("sizes", [(8, 6), (40, 48)])
def test_the_cpus_attention_kernel_equals_pytorchs(lengths, window, sizes, monkeypatch):
    """fp64 takes the path of MPS and of dropout: in one call, or for the longest rows in several.

    Values have a size of their own, as in some models.
    """
    monkeypatch.setattr("stagelm.attention.methods._SCORES_AT_ONCE", 1 << 20)
    batch = Batch.from_examples([example(np.random.default_rng(n).integers(7, size=n)) for n in lengths])
    shapes = [(4, sizes[0]), (2, sizes[0]), (2, sizes[1])]
    inputs = [(torch.randn(len(batch.tokens), *shape) / 2).requires_grad_() for shape in shapes]
    kinds = (torch.float32, torch.float64)
    outputs = [attend(*(x.to(kind) for x in inputs), TreeMask(batch, kind), window, 0.0).float() for kind in kinds]
    results = ([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in outputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@given(batches())
def test_no_prefix_has_two_nodes_and_no_label_is_lost(examples):
    batch = Batch.from_examples(examples)
    prefixes = {
        tuple(e.tokens[:end])
        for e in examples
        if e.loss_mask.any()
        for end in range(1, np.flatnonzero(e.loss_mask)[-1] + 1)
    }
    assert len(prefixes) <= len(batch.tokens) <= len(prefixes) + block_width(int(batch.positions.max()) + 1)
    assert int((batch.positions > 0).sum()) == sum(len(prefix) > 1 for prefix in prefixes)
    assert batch.weights.sum() == batch.label_count == sum(e.loss_mask.sum() for e in examples)


def test_an_example_does_not_see_its_neighbour(models):
    def states_of_b(a):
        batch = Batch.from_examples([example(a), example([1, 5, 6, 6], [False, False, False, True])])
        return hidden_states(models[1].model, batch)[batch.label_nodes.max()]

    torch.testing.assert_close(states_of_b([1, 2, 3, 4]), states_of_b([1, 0, 0, 2, 2, 3]))


def test_an_empty_batch_gives_every_weight_a_zero_gradient(models):
    loss = tree_loss(models[1], [])
    assert loss == 0 and not gradient(models[1], loss).any()
