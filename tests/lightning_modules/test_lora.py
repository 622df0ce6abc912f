"""LoraLM through the command: strategies, checkpoints, further training and real models."""

import json
import shutil
import sys
from functools import cache

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from support import hub, sabotage
from support.command import stagelm
from support.data import checkpoint, history, largest_difference, pairs, result_weights, staged_project, write_jsonl
from support.families import save_family
from support.training import fit, summed_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm.batch import Batch
from stagelm.datamodules import SupervisedData
from stagelm.lightning_modules import LoraLM
from stagelm.models.next_token import next_token_loss


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The base is stored in bf16, as most are, and trained in fp32."""
    folder = staged_project(tmp_path_factory.mktemp("lora")).parent
    save_family(folder / "base", "qwen3", torch.bfloat16, initializer_range=0.05)
    model = {"base": "base", "lora_rank": 4, "lora_dropout": 0, "special_tokens": ["<|im_start|>", "<|im_end|>"]}
    config = (folder / "config.yaml").read_text()
    config = config[: config.index("model:")] + config[config.index("run_dir:") :]
    (folder / "config.yaml").write_text(config + f"model: {json.dumps({'class_path': 'LoraLM', 'init_args': model})}")
    run(folder, "one").ok()
    return folder


def run(project, name, *flags, strategy=None):
    devices = ["--trainer.strategy", strategy, "--trainer.devices=2"] if strategy else []
    flags = ["--config=config.yaml", "--data.chat_template=chatml", "--sample_answers.count=1", *devices, *flags]
    return stagelm("fit", *flags, "--run_dir", name, cwd=project, ranks=2 if strategy else 1)


def adapter(folder):
    return load_file(folder / "model/adapter_model.safetensors")


@pytest.fixture(scope="module")
def stopped(project):
    """For a strategy, a run that was stopped under it."""

    @cache
    def run_of(strategy):
        assert run(project, strategy, sabotage.flag("AtStep", step=8, action="SIGTERM"), strategy=strategy).code == 143
        return project / strategy

    return run_of


@pytest.mark.parametrize(("saver", "resumer"), [("ddp", "fsdp"), ("fsdp", "ddp"), ("fsdp", None)])
def test_lora_agrees_across_strategies_and_resumes(project, stopped, saver, resumer):
    name = f"{saver}-{resumer}"
    shutil.copytree(stopped(saver), project / name)
    assert "after step 8" in run(project, name, "--model.activation_checkpointing=true", strategy=resumer).ok().err
    assert largest_difference(adapter(project / name), adapter(project / "one")) < 1e-5
    assert history(project / name) == [pytest.approx(record, abs=1e-5) for record in history(project / "one")]


def test_a_checkpoint_holds_only_what_is_trained_and_names_its_base(project):
    saved = checkpoint(project / "one")
    assert all("lora_" in name or "trainable_tokens_delta" in name for name in saved["state_dict"])
    assert saved["stagelm"]["base"] == str(project / "base")
    loaded = LoraLM.load_from_checkpoint(project / "one/checkpoints/last.ckpt", weights_only=True)
    assert largest_difference(loaded.state_dict(), saved["state_dict"]) == 0


def test_plain_peft_opens_the_result_and_validate_measures_it(project):
    model = AutoPeftModelForCausalLM.from_pretrained(project / "one/model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(project / "one/model")
    total = count = 0
    for row in pairs(5, seed=3):
        text = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n{row['answer']}<|im_end|>"
        tokens, labels = torch.tensor(tokenizer.encode(text, add_special_tokens=False)), len(row["answer"]) + 1
        total += torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, -labels - 1 : -1], tokens[-labels:], reduction="sum"
        )
        count += labels
    best = min(record["valid_loss"] for record in history(project / "one")[2:])
    assert total.item() / count == pytest.approx(best, abs=1e-5)
    assert f"valid/loss: {best:.4f}" in stagelm("validate", "one", cwd=project).ok().out


def test_an_earlier_adapter_is_trained_further(project):
    frozen = ["--model.base=one", "--data.stages=[{train: first.jsonl, epochs: 1, lr: 0}]"]
    run(project, "same", *frozen).ok()
    assert largest_difference(adapter(project / "same"), adapter(project / "one")) == 0
    run(project, "further", "--model.base=one", "--trainer.max_epochs=1").ok()
    assert history(project / "further")[0]["train_loss"] < history(project / "one")[0]["train_loss"]
    run(project, "wider", *frozen, "--model.lora_rank=8").refused("lora_rank cannot be set")
    run(project, "folded", *frozen, "--model.lora_rank=0").ok()
    best = min(record["valid_loss"] for record in history(project / "one")[2:])
    assert history(project / "folded")[0]["valid_loss"] == pytest.approx(best, abs=1e-5)


@pytest.mark.slow
def test_rank_0_trains_every_weight_under_any_strategy(project):
    run(project, "full", "--model.lora_rank=0").ok()
    run(project, "full-fsdp", "--model.lora_rank=0", strategy="fsdp").ok()
    trained, base = result_weights(project / "full"), load_file(project / "base/model.safetensors")
    assert all(not torch.equal(trained[name][:8], weight[:8].float()) for name, weight in base.items())
    assert largest_difference(trained, result_weights(project / "full-fsdp")) < 1e-4


def test_a_changed_base_is_not_resumed(project):
    shutil.copytree(project / "base", project / "changing")
    run(project, "stale", "--model.base=changing", "--trainer.max_steps=1").ok()
    save_family(project / "changing", "qwen3")
    run(project, "stale", "--model.base=changing").refused("model.base: was")


def test_the_users_adapter_is_saved_with_the_run_and_used_to_generate(project):
    (project / "mine.py").write_text(
        "from stagelm.backbones import BackboneAdapter\n"
        "class Mine(BackboneAdapter):\n"
        "    def load_model(self, *args, **kwargs):\n"
        "        print('loaded by mine')\n"
        "        return super().load_model(*args, **kwargs)\n"
    )
    assert "by mine" in run(project, "own", "--model.backbone_adapter=mine:Mine", "--trainer.max_steps=1").ok().out
    assert "by mine" in stagelm("generate", "own", "--prompt=q", "--max_new_tokens=2", cwd=project).ok().out


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_under_fsdp_no_rank_ever_holds_the_whole_base(project):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    save_family(project / "large", "llama", torch.bfloat16, initializer_range=0.02, **sizes)
    flags = ["--model.base=large", "--trainer.max_steps=1", "--data.max_length=30", sabotage.flag("ReportLoading")]
    flags += ["--data.batch_size=2", "--model.lora_targets=qv"]
    run(project, "large-run", *flags, "--sample_answers.count=0", "--trainer.limit_val_batches=0", strategy="fsdp").ok()
    whole = 2 * (project / "large/model.safetensors").stat().st_size  # in fp32
    assert all(0.4 < int((project / f"large-run/loading{rank}").read_text()) / whole < 0.8 for rank in (0, 1))


def test_the_chunked_loss_equals_the_whole_one(monkeypatch):
    from test_batch import example

    monkeypatch.setattr("stagelm.batch._CHUNK_LOGITS", 1)
    monkeypatch.setattr("stagelm.batch._FEWEST_LABELS", 3)
    batch = Batch.from_examples([example([1, 2, 3, 4, 5, 6, 0, 1]), example([1, 2, 3, 0, 0])])
    hidden, head, sizes = torch.randn(32, 5, requires_grad=True), torch.nn.Linear(5, 7), []
    head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    summed, correct = next_token_loss(hidden, head, head.parameters(), 7, batch)
    assert sizes == [3] * 10 + [2]
    logits = head(hidden[batch.label_nodes])
    expected = (torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none") * batch.weights).sum()
    assert correct == batch.weights[logits.argmax(-1) == batch.targets].sum()
    inputs = [hidden, *head.parameters()]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss / 3, inputs)] for loss in (summed, expected)))


@pytest.mark.parametrize("name", [hub.SMOL, pytest.param(hub.GPT2, marks=pytest.mark.slow)])
def test_a_real_model_has_transformers_loss_and_learns(name, tmp_path):
    rows = [{"prompt": f"Who is number {i}?", "answer": "Zorblax."} for i in range(2)]
    data = SupervisedData(write_jsonl(tmp_path / "t.jsonl", rows), holdout=0, epochs=3, lr=3e-3)
    model, recorder, _ = fit(tmp_path, data, model=LoraLM(hub.available(name)))
    examples = recorder.steps[0][2]
    before, _ = summed_loss(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), examples)
    with model.network.disable_adapter():
        assert model.eval()(Batch.from_examples(examples)).loss.item() == pytest.approx(before.item(), rel=1e-4)
    assert model(Batch.from_examples(examples)).loss < 0.9 * before
    assert model.backbone.capabilities.tree_batches and len(model.network.peft_config["default"].revision) == 40


def test_in_mixed_precision_the_base_is_bf16_and_the_adapter_fp32(project, tmp_path):
    data = SupervisedData(str(project / "first.jsonl"), epochs=1)
    model, _, _ = fit(tmp_path, data, model=LoraLM(str(project / "base")), precision="bf16-mixed")
    assert {(w.requires_grad, w.dtype) for w in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}


def test_the_recipe_takes_a_tiny_run_as_its_base(trained, tmp_path):
    flags = ["--config=lora", "--model.base", trained / "run", "--data.train", trained / "test.jsonl"]
    stagelm("fit", *flags, cwd=tmp_path).ok()
    assert stagelm("generate", "runs/lora", "--prompt=abé", cwd=tmp_path).ok().out == "éba\n"
    long = write_jsonl(tmp_path / "long.jsonl", pairs(9))
    stagelm("fit", *flags, "--run_dir=long", "--data.train", long, cwd=tmp_path).refused("--data.max_length 32")
    stagelm("fit", "--config=lora", "--data.train", long, cwd=tmp_path).refused("base")
