"""Mixtures of experts: the balancing loss, and replaying the routing that was sampled."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import sglang
from support.command import stagelm
from support.data import checkpoint, largest_difference, pairs, write_jsonl
from support.families import save_family
from support.training import fit, summed_loss
from support.trees import example
from support.vision import save_vision_family, write_image
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.routing import gaps
from stagelm import StagelmError
from stagelm.backbones import BackboneAdapter
from stagelm.batch import Batch
from stagelm.datamodules import PreferenceData, PromptData, SupervisedData
from stagelm.lightning_modules import GRPO, Distiller, LoraLM, PreferenceLM
from stagelm.models.adapters import experts, probes
from stagelm.rollouts import read_samples, write_samples

_SHAPE = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3, "vocab_size": 64, "pad_token_id": 1}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2, "num_experts_per_tok": 2}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_EIGHT = {"num_experts": 8, "moe_intermediate_size": 8}
MIXTURES = {  # with whether each has a balancing loss
    "mixtral": ({}, True),
    "qwen2_moe": (_EIGHT | {"shared_expert_intermediate_size": 8}, True),
    "qwen3_moe": (_EIGHT | {"norm_topk_prob": True, "mlp_only_layers": [1]}, True),
    "olmoe": ({"num_experts": 8}, True),
    "granitemoe": ({}, True),
    "gpt_oss": ({"num_local_experts": 8, "head_dim": 8}, True),
    "glm4_moe": (_GROUPS, False),
    "deepseek_v2": (_GROUPS | _LATENT | {"topk_method": "group_limited_greedy"}, False),
    "deepseek_v3": (_GROUPS | _LATENT, False),
    "gemma4_text": (_EIGHT | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}, False),
}
POLICY = {"rewards": "support.policies:uneven", "reward_key": "score", "group_size": 3, "max_new_tokens": 5}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("moe"), "qwen3_moe", router_aux_loss_coef=0.5)


@pytest.mark.parametrize("family", MIXTURES)
def test_replay_gives_the_states_and_gradients_of_a_router_that_chose_so_itself(family):
    settings, has_loss = MIXTURES[family]
    torch.manual_seed(0)
    model, adapter = (
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SHAPE | settings)),
        BackboneAdapter(""),
    )
    decoder, rows = model.eval().get_decoder(), [np.array([5, 6, 7, 8, 9, 3]), np.array([5, 6, 4, 9])]
    adapter.probe(model)
    assert probes.routing_shape(model, decoder) == (3, 2, 8)
    assert (probes.balancing_weight(model, decoder) is not None) == has_loss
    gates = [w for router, _ in experts.mixtures(decoder).values() for w in router.parameters() if w.ndim == 2]
    examples, expected = [], []
    for row in rows:
        with experts.Routing.of(decoder) as routing:
            expected.append(decoder(torch.from_numpy(row[None, :-1]), use_cache=False).last_hidden_state[0])
        examples.append(replace(example(row), routed_experts=routing.choices().numpy()))

    def results(states):
        return states, torch.autograd.grad(states.sin().sum(), gates)

    def states(examples):
        batch = Batch.from_examples(examples)
        return adapter.hidden_states(model, batch)[np.concatenate(batch.example_nodes)]

    expected = results(torch.cat(expected))
    model.train().activation_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(results(states(examples)), expected, atol=1e-3, rtol=1e-3)
    assert all(gradient.any() for gradient in expected[1])
    others = [replace(item, routed_experts=(item.routed_experts + 4) % 8) for item in examples]
    recomputed, weights = results(states(others)), []
    model.activation_checkpointing_disable()
    for _, layer in experts.mixtures(decoder).values():
        layer.register_forward_pre_hook(lambda _, inputs: weights.append(inputs[2]))
    torch.testing.assert_close(results(states(others)), recomputed)
    assert not torch.allclose(recomputed[0], expected[0], atol=1e-2) and all((weight > 0).all() for weight in weights)


@pytest.mark.parametrize(
    "options", [{}, {"attention": "sdpa"}, {"tokens_per_pass": 40, "activation_checkpointing": True}]
)
def test_the_balancing_loss_is_transformers_own_for_each_example_however_they_are_packed(options, base, tmp_path):
    module = LoraLM(base, lora_rank=0, router_loss_weight="auto", optimizer=torch.optim.SGD, **options)
    data = SupervisedData(pairs(6), holdout=0, epochs=1, lr=1.0)
    _, recorder, trainer = fit(tmp_path, data, model=module, gradient_clip_val=0)
    stock, [(_, lr, examples)] = AutoModelForCausalLM.from_pretrained(base), recorder.steps
    loss, count = summed_loss(stock, examples)
    rows = [(torch.from_numpy(item.tokens[None, :-1]), item.loss_mask.sum()) for item in examples]
    balancing = sum(stock(tokens, output_router_logits=True).aux_loss * labels for tokens, labels in rows)
    ((loss + 0.5 * balancing) / count).backward()
    assert trainer.callback_metrics["train/router_loss"] == pytest.approx(balancing.item() / count, rel=1e-5)
    expected = {f"network.{name}": weight.detach() - lr * weight.grad for name, weight in stock.named_parameters()}
    assert largest_difference(recorder.ends[0], expected) < 1e-5


def test_pairs_get_the_same_balancing_loss_in_one_micro_batch_or_several(base, tmp_path):
    rows = [{"prompt": f"q{i}", "chosen": "a" * (i + 1), "rejected": "bc"} for i in range(4)]

    def weights(**options):
        module = PreferenceLM(base, "simpo", lora_rank=0, optimizer=torch.optim.SGD, **options)
        return fit(tmp_path, PreferenceData(rows, holdout=0, epochs=1, lr=0.1), model=module)[1].ends[0]

    whole = weights(router_loss_weight=1)
    assert largest_difference(whole, weights(router_loss_weight=1, tokens_per_pass=12)) < 1e-6
    assert largest_difference(whole, weights(router_loss_weight=0)) > 1e-4


def test_a_dense_model_refuses_the_settings_of_a_mixture(tmp_path):
    dense = save_family(tmp_path / "base", "llama")
    for name, value in (("router_loss_weight", 0.1), ("replay_routing", True)):
        with pytest.raises(StagelmError, match=f"Leave {name} out"):
            fit(tmp_path, PromptData(pairs(2), holdout=0), model=GRPO(dense, **{name: value}))


def test_replay_closes_most_of_the_gap_to_a_sampler_whose_router_differs(tmp_path):
    without, replayed = gaps(tmp_path, noise=0.02)
    assert replayed < without / 4


@pytest.mark.parametrize(
    "options", [{}, {"generate_function": "support.policies:with_tools"}, {"sampler_dtype": "float32"}]
)
def test_the_local_engine_notes_the_experts_of_every_token_but_the_last(options, base, tmp_path):
    module = GRPO(base, **POLICY | {"max_new_tokens": 30}, replay_routing=True, kl_weight=0.1, **options)
    _, _, trainer = fit(tmp_path, PromptData(pairs(3), holdout=0, lr=0, updates=2), model=module)
    write_samples(tmp_path / "saved.jsonl", module.rollout.samples)
    stock = AutoModelForCausalLM.from_pretrained(base)
    for sample in read_samples(tmp_path / "saved.jsonl"):
        logits = stock(torch.tensor([sample.tokens[:-1]]), output_router_logits=True).router_logits
        assert sample.rollout_routed_experts == torch.stack(logits, 1).topk(2).indices.tolist()
    assert trainer.callback_metrics["train/rollout_gap"] < 1e-5


def test_a_server_is_asked_for_its_experts_and_a_teacher_routes_by_itself(base, tmp_path):
    teacher = save_family(tmp_path / "teacher", "qwen3_moe", num_experts_per_tok=3)

    def run(server):
        module = Distiller(base, teacher, max_new_tokens=4, replay_routing=True, server_url=server.url)
        return fit(tmp_path, PromptData(pairs(2), holdout=0), model=module)

    with sglang.serving("abort") as server:
        module, _, trainer = run(server)
        assert all(
            sample.rollout_routed_experts.shape == (len(sample.tokens) - 1, 2, 2) for sample in module.rollout.samples
        )
        assert trainer.callback_metrics["train/rollout_gap"] < 1e-5
        server.returns_experts = False
        with pytest.raises(StagelmError, match="--enable-return-routed-experts"):
            run(server)


def test_prompts_with_images_are_replayed_and_balanced_too(tmp_path):
    rows = [{"prompt": "a <image> b", "images": [write_image(tmp_path / "a.png", 0)]}, {"prompt": "text"}]
    base = save_vision_family(tmp_path / "base", "qwen3_5_moe")
    module = GRPO(base, **POLICY, replay_routing=True, router_loss_weight="auto")
    metrics = fit(tmp_path, PromptData(rows, holdout=0), model=module)[2].callback_metrics
    assert metrics["train/rollout_gap"] < 1e-4 and 2 <= metrics["train/router_loss"] <= 4


def test_two_ranks_replay_and_balance_as_one_process_does(base, tmp_path):
    flags = ["fit", "--config=grpo", "--model.base", base, "--data.train", write_jsonl(tmp_path / "t.jsonl", pairs(5))]
    flags += ["--model.replay_routing=true", "--model.router_loss_weight=auto", "--model.rewards=regex:[a-m]"]
    flags += ["--model.max_new_tokens=4", "--data.batch_size=4", "--data.holdout=0", "--trainer.precision=32-true"]
    flags += ["--optimizer=torch.optim.SGD", "--data.lr=0.05"]
    stagelm(*flags, "--run_dir=one", cwd=tmp_path).ok()
    one = checkpoint(tmp_path / "one")["state_dict"]
    start = {
        f"network.{name}": weight for name, weight in AutoModelForCausalLM.from_pretrained(base).state_dict().items()
    }
    for strategy in ("ddp", "fsdp"):
        devices = ["--trainer.strategy", strategy, "--trainer.devices=2"]
        stagelm(*flags, *devices, "--run_dir", strategy, cwd=tmp_path, ranks=2).ok()
        two = checkpoint(tmp_path / strategy)["state_dict"]
        assert largest_difference(one, two) < 1e-5 < largest_difference(one, start)
