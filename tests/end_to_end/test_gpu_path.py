"""What of the CUDA path a CPU can check. `python -m benchmarks.device` takes each module along it."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.plugins import MixedPrecision
from support.data import TINY, pairs
from support.families import save_family
from support.training import fit
from support.trees import batches, example
from torch.nn.attention.flex_attention import flex_attention
from transformers import AttentionInterface, LlamaConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.device import stand_in
from stagelm import StagelmError, hardware
from stagelm.attention import TreeMask, flex, methods
from stagelm.batch import Batch, Example, bucket
from stagelm.datamodules import SupervisedData
from stagelm.drafts.unrolling import Rows
from stagelm.generation import Generator, loop, padded
from stagelm.jobs.trainer import usual_precision
from stagelm.lightning_modules import LoraLM, TinyLM
from stagelm.media import Media
from stagelm.models import weights
from stagelm.training.micro_batches import MicroBatches


def forked(*lengths):
    """Each row shares its first half with the one before."""
    draw, rows = np.random.default_rng(0), [[]]
    for length in lengths:
        rows.append(rows[-1][: length // 2] + draw.integers(9, size=length - len(rows[-1][: length // 2])).tolist())
    return Batch.from_examples([example(row) for row in rows[1:]])._in_buckets()


def ancestors(batch, window):
    seen = torch.eye(len(batch.tokens), dtype=torch.bool)
    for path in batch.example_nodes:
        for depth, node in enumerate(path):
            seen[node, path[max(depth + 1 - (window or depth + 1), 0) : depth + 1]] = True
    return seen


def plain_attention(query, key, value, seen, cap):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key)
    scores = torch.tanh(scores / cap) * cap if cap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


def inputs_for(batch):
    torch.manual_seed(0)
    return [torch.randn(len(batch.tokens), heads, 16) / 2 for heads in (4, 2, 2)]


def as_the_kernel_sees(mask, queries, keys):
    def dense(counts, blocks):
        chosen = torch.zeros(blocks.shape[-2:], dtype=torch.bool)
        for row, count, indices in zip(chosen, counts[0, 0], blocks[0, 0], strict=True):
            row[indices[:count]] = True
        return chosen.repeat_interleave(128, 0).repeat_interleave(128, 1)

    in_part, whole = dense(mask.kv_num_blocks, mask.kv_indices), dense(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (in_part & whole).any()
    return whole | (in_part & mask.mask_mod(0, 0, torch.arange(queries)[:, None], torch.arange(keys)))


@settings(max_examples=20)
@given(st.lists(st.integers(2, 500), min_size=1, max_size=4), st.sampled_from([None, 3, 200]))
def test_the_block_mask_shows_each_node_its_ancestors_alone(lengths, window):
    batch = forked(*lengths)
    mask, size = TreeMask(batch, torch.float32).visibility(window).block_mask, len(batch.tokens)
    assert torch.equal(as_the_kernel_sees(mask, size, size), ancestors(batch, window))


@pytest.mark.parametrize("step", [0, 2])
def test_the_block_mask_of_a_draft_hides_nothing_that_its_rule_shows(step):
    batch = forked(300, 200, 40)
    with (
        mock.patch("stagelm.hardware.is_gpu", return_value=True),
        mock.patch.object(torch.Tensor, "pin_memory", lambda x: x),
    ):
        visibility, size = Rows(batch, 4).visibility(step), len(batch.tokens)
        expected = visibility.sees(torch.arange(size)[:, None], torch.arange(4 * size))
        assert (
            torch.equal(as_the_kernel_sees(visibility.block_mask, size, 4 * size), expected) and expected.any(1).all()
        )


@mock.patch("torch._inductor.config.cpp.vec_isa_ok", True)  # or it starts a Python to try each instruction set
@pytest.mark.slow
def test_the_compiled_kernel_gives_plain_attention_and_is_compiled_once_for_a_bucket():
    for lengths, window in (((400, 300), 150), ((290, 40, 250), None)):
        batch = forked(*lengths)
        inputs, visibility = inputs_for(batch), TreeMask(batch, torch.float32).visibility(window)
        with torch.compiler.set_stance("default" if window else "fail_on_recompile"):
            mixed = flex.attend(*inputs, visibility, 2.0)
        torch.testing.assert_close(mixed, plain_attention(*inputs, ancestors(batch, window), 2.0), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attentions_own_backward_gives_the_plain_gradients(monkeypatch):
    """Its unfused form runs anywhere, though it refuses a CPU."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "kernel", lambda: flex_attention)
    batch = forked(150, 100)
    inputs = [x.requires_grad_() for x in inputs_for(batch)]
    visibility = TreeMask(batch, torch.float32).visibility(None)
    outputs = flex.attend(*inputs, visibility, None), plain_attention(*inputs, ancestors(batch, None), None)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in outputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "cause"), [(None, "it fails with"), (lambda q, k, v, **_: q + k.mean() + v.mean(), "its results differ")]
)
def test_a_kernel_that_fails_is_named_and_gives_way_even_under_checkpointing(kernel, cause, caplog):
    methods._flex_works.cache_clear()
    batch = forked(150, 100)
    inputs = [x.requires_grad_() for x in inputs_for(batch)]
    with stand_in.standing_in(), mock.patch.object(flex, "kernel", lambda: kernel):
        tree, placed = TreeMask(batch.to(stand_in.DEVICE), torch.float32), [x.to(stand_in.DEVICE) for x in inputs]
        mixed = torch.utils.checkpoint.checkpoint(methods.attend, *placed, tree, None, 0.0, use_reentrant=False).cpu()
    methods._flex_works.cache_clear()
    assert f"FlexAttention is not used, and attention is slower: {cause}" in caplog.text
    torch.testing.assert_close(mixed, plain_attention(*inputs, ancestors(batch, None), None))


@given(st.integers(1, 10**6))
def test_a_bucket_is_whole_blocks_and_at_most_a_third_too_large(size):
    assert size <= bucket(size) == bucket(bucket(size)) <= size * 4 / 3 + 128 and bucket(size) % 128 == 0


@given(batches())
def test_buckets_keep_each_label_at_its_node_and_media_past_the_tree(examples):
    with_media = Example(np.arange(5), np.arange(5) > 2, media=(Media("image", "a.png"),))
    batch = Batch.from_examples([with_media, *examples])._in_buckets()
    tokens = torch.cat([batch.tokens, torch.arange(5)])
    assert tokens[batch.label_nodes[batch.label_places]].tolist() == [
        t for e in batch.examples for t in e.tokens[e.label_positions]
    ]
    assert (
        batch.example_nodes[0][0] == len(batch.tokens) == bucket(batch.size)
        and batch.weights.sum() == batch.label_count
    )
    assert torch.equal(batch.ends[batch.size :], torch.arange(batch.size, len(batch.tokens)) + 1)


def test_the_stand_in_notices_waits_and_tensors_on_the_wrong_side():
    with stand_in.standing_in() as mode:
        there = torch.ones(3).to(stand_in.DEVICE, non_blocking=True) * 2
        assert not mode.waits and there.device == stand_in.DEVICE and there.cpu().is_cpu
        float(there[0]), there[[0, 1]], there[there > 0], there.new_tensor([1]), torch.ones(1).to(there.device)
        with pytest.raises(RuntimeError, match="of the host and of the device"):
            there + torch.ones(3)
    assert len(mode.waits) == 6


def test_a_gpu_decodes_as_many_rows_as_its_free_memory_holds():
    config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8)  # of 8B
    model, requests = (
        mock.Mock(config=config, dtype=torch.bfloat16, device=torch.device("cuda")),
        [loop.Request([0] * 256, 768)],
    )
    cache_of_a_row = 2 * 32 * 8 * 128 * 1024 * 2
    for free in (0.1e9, 6e9, 60e9):
        with mock.patch("stagelm.hardware.free_bytes", return_value=free):
            rows = loop._batch_size(model, requests)
        assert rows == 1 if free < 1e9 else free / 8 < rows * cache_of_a_row < free / 2


def test_a_card_without_bf16_gets_float16_or_is_told_why_not(monkeypatch, caplog):
    monkeypatch.setattr("stagelm.hardware.has_native_bf16", lambda _: False)
    with caplog.at_level(logging.INFO, "stagelm"):
        chosen = [usual_precision(*case) for case in (("cuda", False), ("cuda", True), ("cpu", False))]
    assert chosen == ["16-mixed", "32-true", "32-true"] and "loss scaling" in caplog.text and "in fp32" in caplog.text


def test_a_card_without_bf16_takes_sdpa_and_decodes_in_float16(monkeypatch):
    monkeypatch.setattr("stagelm.hardware.has_native_bf16", lambda _: False)
    assert not methods._flex_works.__wrapped__(torch.device("cuda"), torch.float16, (), None, True)
    source = mock.Mock(**{"config.return_value.dtype": torch.bfloat16})
    assert weights._would_emulate_bf16(source, "cuda") and not weights._would_emulate_bf16(source, "cpu")


@pytest.mark.parametrize(("capability", "device"), [((7, 0), "cpu"), ((7, 5), "cuda"), ((13, 0), "cuda")])
def test_auto_takes_no_card_that_pytorch_has_no_code_for_and_never_mps(capability, device):
    card = {"is_available": True, "get_arch_list": ["sm_75", "sm_90a", "sm_120"], "get_device_name": "V100"}
    answers = {name: mock.Mock(return_value=value) for name, value in card.items()}
    with mock.patch.multiple(torch.cuda, **answers, get_device_capability=lambda _: capability):
        assert hardware.usual_device() == device
    with mock.patch("torch.backends.mps.is_available", return_value=True):
        assert hardware.usual_device() == "cpu"


def test_a_gpu_decodes_without_cudnns_attention(tmp_path):
    generator, allowed = Generator(save_family(tmp_path, "gpt2")), []
    generator.model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    rows = [mock.Mock(request=loop.Request([3, 4], 3))]
    with mock.patch("stagelm.hardware.is_gpu", return_value=True):
        next(padded.steps(generator.model, rows, mock.Mock(), None))
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_gpus_micro_batches_fill_what_the_weights_and_their_state_leave():
    def tokens(free, trained):
        optimizer = mock.Mock(param_groups=[{"params": [torch.empty(int(trained), device="meta")]}], state={})
        trainer = mock.Mock(precision="bf16-mixed", optimizers=[optimizer])
        trainer.strategy.root_device = torch.device("cuda")
        with mock.patch("stagelm.hardware.free_bytes", return_value=free):
            return MicroBatches(trainer, 6.5e6, None, True)._limit  # the activations of an 8B Llama

    assert tokens(64e9, 40e6) == 2560 and tokens(24e9, 40e6) == tokens(64e9, 2.9e9) < 1280


def test_float16_with_loss_scaling_follows_fp32_through_several_micro_batches(tmp_path):
    def change(**options):
        model = TinyLM(**TINY, optimizer=torch.optim.SGD, tokens_per_pass=64)
        _, recorder, _ = fit(
            tmp_path, SupervisedData(pairs(16), batch_size=8, epochs=1, holdout=0, lr=0.5), model=model, **options
        )
        return torch.cat([(recorder.ends[0][name] - weight).flatten() for name, weight in recorder.starts[0].items()])

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    expected = change()
    assert 0 < (change(plugins=precision) - expected).norm() < 0.02 * expected.norm()


def test_an_attention_that_needs_a_gpu_is_not_run_by_the_probes(tmp_path):
    def only_in_training(module, *args, **kwargs):
        calls.append(module.training)
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("for_a_gpu", only_in_training)
    base, calls = save_family(tmp_path / "base", "llama"), []
    fit(tmp_path, SupervisedData(pairs(4), epochs=1, holdout=0), model=LoraLM(base, attention="for_a_gpu"))
    assert calls and all(calls)
    with pytest.raises(StagelmError, match="flash_attention_2.*Leave attention out"):
        fit(tmp_path, SupervisedData(pairs(4), epochs=1, holdout=0), model=LoraLM(base, attention="flash_attention_2"))


def test_no_block_returns_a_view_on_which_fsdp_could_lose_its_hook(tmp_path):
    module, outputs = TinyLM(**TINY), []
    _, recorder, _ = fit(tmp_path, SupervisedData(pairs(4), epochs=1, holdout=0), model=module)
    for block in module.backbone.blocks(module.network):
        assert "forward" in vars(block), "it is our kernel that runs"
        block.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    module.train()(Batch.from_examples(recorder.steps[0][2]))
    assert outputs and not any(output._is_view() for output in outputs)
