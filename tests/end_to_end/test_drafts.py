"""Train a draft for a finished run with the real command, and decode with it."""

import itertools
import json
import re
import shutil
from collections import Counter

import pytest
import torch
from support import sabotage
from support.command import stagelm
from support.data import checkpoint, curves, history, largest_difference, read_jsonl, result_weights, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm.generation import Generator, Sampling
from stagelm.lightning_modules import Eagle3Draft
from stagelm.rollouts import Sample

PROMPTS = ["".join(letters) for letters in itertools.product("abcdefé", repeat=3)][::7]


def fit(project, run, *flags, strategy=None):
    """The last batch of an epoch has one row, so that one of two ranks has none."""
    devices = ["--trainer.strategy", strategy, "--trainer.devices=2"] if strategy else []
    flags = ["--model.base=target", "--model.own_answers=true", "--model.steps=3", *devices, *flags]
    flags += ["--data.train=train.jsonl", "--data.batch_size=37", "--data.max_length=32", "--data.epochs=3"]
    flags += ["--trainer.precision=32-true", "--model.draft_vocab_size=12", "--run_dir", run]
    # At 0.01 training is unstable for some seeds, and each step multiplies the rounding in which strategies differ.
    # Adam multiplies it too, by up to lr / eps, for the odd weight whose gradient is near zero.
    flags += ["--data.lr=0.003", "--optimizer=AdamW", "--optimizer.eps=1e-6"]
    return stagelm("fit", "--config=eagle3", *flags, cwd=project, ranks=2 if strategy else 1)


@pytest.fixture(scope="module")
def project(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    shutil.copytree(trained / "run", folder / "target")
    shutil.copy(trained / "train.jsonl", folder)
    assert "--draft draft" in fit(folder, "draft").ok().err
    return folder


def test_the_export_has_exactly_the_names_that_servers_load(project):
    stagelm("export", "draft", "--output=served", cwd=project).ok()
    assert {path.name for path in (project / "served").iterdir()} == {
        "config.json",
        "model.safetensors",
        "stagelm.json",
        "README.md",
    }
    weights = result_weights(project / "draft")
    assert {name: tuple(weight.shape) for name, weight in weights.items()} == {
        "fc.weight": (48, 144),
        "midlayer.self_attn.q_proj.weight": (48, 96),
        "midlayer.self_attn.k_proj.weight": (48, 96),
        "midlayer.self_attn.v_proj.weight": (48, 96),
        "midlayer.self_attn.o_proj.weight": (48, 48),
        "midlayer.mlp.gate_proj.weight": (96, 48),
        "midlayer.mlp.up_proj.weight": (96, 48),
        "midlayer.mlp.down_proj.weight": (48, 96),
        "midlayer.input_layernorm.weight": (48,),
        "midlayer.hidden_norm.weight": (48,),
        "midlayer.post_attention_layernorm.weight": (48,),
        "norm.weight": (48,),
        "lm_head.weight": (12, 48),
        "d2t": (12,),
        "t2d": (len(AutoTokenizer.from_pretrained(project / "target/model")),),
    }
    assert (weights["t2d"].dtype, weights["d2t"].dtype) == (torch.bool, torch.int64)
    assert torch.equal(weights["d2t"] + torch.arange(12), weights["t2d"].nonzero()[:, 0])
    stagelm("export", "draft", "--ckpt_path=stage1-best", "--output=best/model", cwd=project).ok()
    assert largest_difference(result_weights(project / "best"), weights) == 0
    stagelm("export", "draft", "--format=gguf", "--output=x.gguf", cwd=project).refused("holds a draft")


def test_curves_show_each_step_and_validate_measures_the_result(project):
    assert {f"{use}/accuracy_{k}" for use in ("train", "valid") for k in range(3)} <= curves(project / "draft").keys()
    best = min(record["valid_loss"] for record in history(project / "draft"))
    assert f"valid/loss: {best:.4f}" in stagelm("validate", "draft", cwd=project).ok().out
    loaded = Eagle3Draft.load_from_checkpoint(project / "draft/checkpoints/last.ckpt", weights_only=True)
    assert largest_difference(loaded.state_dict(), checkpoint(project / "draft")["state_dict"]) == 0


@pytest.mark.parametrize(
    ("saver", "resumer"), [("ddp", "fsdp"), pytest.param("fsdp", "ddp", marks=pytest.mark.slow), (None, None)]
)
def test_strategies_agree_and_resume_one_another(project, saver, resumer):
    run, cache = project / f"{saver}-{resumer}", "--model.feature_cache_gb=" + ("0" if saver == "fsdp" else "1")
    assert fit(project, run, cache, sabotage.flag("AtStep", step=11, action="SIGTERM"), strategy=saver).code == 143
    assert "after step 11" in fit(project, run, cache, strategy=resumer).ok().err
    assert largest_difference(result_weights(run), result_weights(project / "draft")) <= (5e-6 if saver else 0)
    assert history(run) == [pytest.approx(record, abs=5e-6 if saver else 0) for record in history(project / "draft")]


@pytest.mark.parametrize("steps", [1, 4])
def test_greedy_answers_are_those_of_plain_decoding(project, steps):
    generator = Generator(project / "target", draft=project / "draft", draft_steps=steps)
    drafted = generator.generate(PROMPTS)
    assert drafted == Generator(project / "target").generate(PROMPTS)
    counts = Sample(spec_info=drafted[0].spec_info).spec_info
    assert counts.completion_token_num == len(drafted[0].text) + 1
    accepted = sum(response.spec_info.spec_accept_token_num for response in drafted)
    guessed = sum(response.spec_info.spec_draft_token_num for response in drafted)
    assert 0 < accepted < guessed
    for limit in (1, 2, 3):
        [short] = generator.generate(["abé"], max_new_tokens=limit)
        assert (short.text, short.finish_reason) == ("éba"[:limit], "length")


def test_a_stop_text_ends_an_answer_among_accepted_guesses(project):
    generator = Generator(project / "target", draft=project / "draft", draft_steps=4)
    drafted = generator.generate(PROMPTS, stop=["a", "cd"])
    assert drafted == Generator(project / "target").generate(PROMPTS, stop=["a", "cd"])
    *_, last = generator.stream("abé", stop="b")
    assert (last.text, last.finish_reason, last.spec_info.completion_token_num) == ("é", "stop", 2)


def test_sampling_keeps_the_targets_distribution(project):
    """A draft changes no draw, so the many samples that show the distribution can be decoded as one batch."""
    sampling, count = Sampling(3.0, top_k=3, seed=1), 600
    plain = Generator(project / "target").generate(["abc"] * count, sampling, 3)
    drafted = Generator(project / "target", draft=project / "draft").generate(["abc"] * 150, sampling, 3)
    assert drafted == plain[:150]
    assert 0 < sum(response.spec_info.spec_accept_token_num for response in drafted) < 150

    model = AutoModelForCausalLM.from_pretrained(project / "target/model").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(project / "target/model")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "abc"}], add_generation_prompt=True)[
        "input_ids"
    ]
    expected, paths = Counter(), [([], 1.0)]
    while paths:
        tokens, chance = paths.pop()
        if len(tokens) == 3 or tokenizer.eos_token_id in tokens:
            expected[tokenizer.decode(tokens, skip_special_tokens=True)] += chance
            continue
        logits, ids = model(torch.tensor([prompt + tokens])).logits[0, -1].topk(3)
        paths += [([*tokens, int(i)], chance * float(p)) for i, p in zip(ids, (logits / 3).softmax(0), strict=True)]
    seen = Counter(response.text for response in plain)
    for text, chance in expected.most_common(8):
        assert seen[text] / count == pytest.approx(chance, abs=4 * (chance * (1 - chance) / count) ** 0.5)


def test_generate_and_chat_report_on_the_draft(project):
    report = r"accept rate [\d.]+%, accept length [\d.]+, [\d.]+ tokens a second"
    one = stagelm("generate", "target", "--draft=draft", "--prompt=abé", cwd=project).ok()
    chat = stagelm("chat", "target", "--draft=draft/model", cwd=project, stdin="abc\nfed\n").ok()
    write_jsonl(project / "in.jsonl", [{"prompt": "abc"}, {"prompt": "fea"}])
    many = stagelm("generate", "target", "--draft=draft", "--input=in.jsonl", cwd=project).ok()
    assert (one.out, chat.out, [row["response"] for row in read_jsonl(many.out)]) == (
        "éba\n",
        "cba\ndef\n",
        ["cba", "aef"],
    )
    assert [len(re.findall(report, outcome.err)) for outcome in (one, chat, many)] == [1, 2, 1]


def test_a_draft_serves_its_own_target_wherever_that_lies_and_no_other(project, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(project / "target/model", tmp_path / "moved"))
    assert Generator(tmp_path / "moved", draft=project / "draft").generate(["abc"])[0].text == "cba"
    model.model.layers[1].mlp.up_proj.weight.data *= 1.01
    model.save_pretrained(shutil.copytree(tmp_path / "moved", tmp_path / "tuned"))
    (tmp_path / "tuned/stagelm.json").unlink()
    generate = ["generate", "--prompt=abc"]
    stagelm(*generate, tmp_path / "tuned", "--draft=draft", cwd=project).refused("was made for", "other weights")
    stagelm(*generate, "target", "--draft=target", cwd=project).refused("holds no draft")
    stagelm(*generate, "draft", cwd=project).refused("holds a draft", "--draft")
    stagelm(*generate, "target", "--draft_steps=2", cwd=project).refused("needs a draft")


def test_draft_config_writes_a_file_that_can_be_edited_and_trained(project, tmp_path):
    (tmp_path / "template.json").write_text('{"draft_vocab_size": 12}')
    command = ["draft-config", project / "target", "--template=template.json", "--output=own.json"]
    stagelm(*command, cwd=tmp_path).ok()
    stagelm(*command, cwd=tmp_path).refused("exists already")
    config = json.loads((tmp_path / "own.json").read_text())
    assert config == json.loads((project / "draft/model/config.json").read_text())

    (tmp_path / "own.json").write_text(json.dumps(config := config | {"intermediate_size": 8}))
    flags = ["fit", "--config=eagle3", "--model.base", project / "target", "--data.train", project / "train.jsonl"]
    flags += ["--model.draft_config=own.json", "--model.draft_vocab_size=null", "--trainer.max_steps=1"]
    stagelm(*flags, cwd=tmp_path).ok()
    assert json.loads((tmp_path / "runs/eagle3/model/config.json").read_text()) == config
    (tmp_path / "own.json").write_text(json.dumps(config | {"intermediate_size": 16}))
    stagelm(*flags, cwd=tmp_path).refused("model.draft_config: was")
