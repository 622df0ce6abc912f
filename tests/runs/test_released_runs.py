"""Runs that release 0.1 wrote: one of each kind finished, and the same one stopped after step 4.

The fixtures are never made anew. They lay in /stored, and each was written by the command in `fit` below.
"""

import inspect
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from support.command import stagelm
from support.data import checkpoint, history, largest_difference, result_weights

from stagelm import Run, callbacks
from stagelm.datamodules import SupervisedData
from stagelm.datamodules.base import StagedDataModule
from stagelm.decisions import Predictor
from stagelm.generation import Generator
from stagelm.lightning_modules import LoraLM, TinyLM
from stagelm.models import Pretrained
from stagelm.runs import config as configs

RECIPES = {"tiny": "scan-fast", "added": "tiny", "int8": "lora"}
KINDS = ["tiny", "added", "int8", "dpo", "grpo", "classifier", "decider"]
ROUNDING = 1e-4  # Adam at a rate of 0.1 divides the rounding of another CPU's kernels by gradients near zero
CHOOSING = "--trainer.callbacks+={class_path: BestCheckpoint, init_args: {min_examples: 0}}"  # as the release did


@pytest.fixture
def stored(tmp_path, pytestconfig, monkeypatch):
    """They were written on a CPU without bf16, where Muon orthogonalises in fp32."""
    monkeypatch.setattr("stagelm.training.muon.has_native_bf16", lambda device_type: False)
    return shutil.copytree(pytestconfig.rootpath / "tests/fixtures/release-0.1", tmp_path / "stored")


def fit(stored, kind, state, *flags):
    command = ["fit", f"--config={RECIPES.get(kind, kind)}", f"--config={kind}.yaml", f"--run_dir={state}/{kind}"]
    return stagelm(*command, *flags, cwd=stored)


def assert_ends_as_the_release(run, released):
    if released.name == "int8" and not torch.cpu.get_capabilities().get("avx512_vnni"):
        pytest.skip("int8 rounds otherwise on this CPU, in the release too (use one with AVX-512 VNNI)")
    assert largest_difference(checkpoint(run)["state_dict"], checkpoint(released)["state_dict"]) < ROUNDING
    assert largest_difference(result_weights(run), result_weights(released)) < ROUNDING
    for ours, theirs in zip(history(run), history(released), strict=True):
        assert ours == pytest.approx(theirs, abs=ROUNDING)


def change_defaults(monkeypatch):
    """Of a class, of a datamodule's sizes, of a callback, and of every recipe."""
    for kind, changed in ((Pretrained, {"lora_dropout": 0.5}), (callbacks.WarmupCosine, {"warmup_share": 0.9})):
        for name, value in changed.items():
            function = kind.__init__
            if name in (function.__kwdefaults__ or {}):
                monkeypatch.setitem(function.__kwdefaults__, name, value)
                continue
            names = list(inspect.signature(function).parameters)[-len(function.__defaults__) :]
            defaults = dict(zip(names, function.__defaults__, strict=True))
            assert name in defaults
            monkeypatch.setattr(function, "__defaults__", tuple((defaults | {name: value}).values()))
    monkeypatch.setitem(StagedDataModule.__init__.__kwdefaults__, "patience", 1)
    monkeypatch.setattr(SupervisedData, "defaults", replace(SupervisedData.defaults, max_length=7))
    read_recipe = configs.read_recipe
    newer = {"seed_everything": 7, "optimizer": "torch.optim.SGD", "trainer.gradient_clip_val": 0.01}
    monkeypatch.setattr(configs, "read_recipe", lambda name: read_recipe(name) | newer)


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_opens_and_is_left_as_it_is(stored, kind):
    run = Run(stored / "finished" / kind)
    assert run.finished and len(run.history) == 2
    if kind in ("classifier", "decider"):
        assert Predictor(run).decide(pd.DataFrame({"text": ["a", "b"]})) == Predictor(run).decide(["a", "b"])
    else:
        assert len(Generator(run).generate(["one"], max_new_tokens=2)) == 1
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert "has finished" in fit(stored, kind, "finished").ok().err
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("kind", KINDS)
def test_an_unfinished_run_resumes_to_the_released_weights_whatever_the_defaults_are(stored, kind, monkeypatch):
    change_defaults(monkeypatch)
    assert "Resuming from" in fit(stored, kind, "unfinished").ok().err
    assert_ends_as_the_release(stored / "unfinished" / kind, stored / "finished" / kind)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "added"])
def test_a_new_run_with_the_released_settings_ends_on_the_released_weights(stored, kind):
    choosing = CHOOSING.replace("0}", "0, monitor: valid/reward, mode: max}") if kind == "grpo" else CHOOSING
    stagelm("fit", f"--config=finished/{kind}/config.yaml", "--run_dir=new", choosing, cwd=stored).ok()
    assert_ends_as_the_release(stored / "new", stored / "finished" / kind)


def test_the_changed_defaults_would_have_changed_a_new_run(stored, monkeypatch):
    change_defaults(monkeypatch)
    fit(stored, "int8", "new").ok()
    assert largest_difference(result_weights(stored / "new/int8"), result_weights(stored / "finished/int8")) > 0.01


def test_a_run_of_today_resumes_on_its_settings_and_refuses_one_that_the_user_changed(stored, monkeypatch):
    released = configs.read_recipe("lora") | {"model.lora_dropout": 0.05}
    with monkeypatch.context() as patch:
        patch.setattr(configs, "read_recipe", lambda _: {n: v for n, v in released.items() if "warmup" not in n})
        fit(stored, "int8", "new", CHOOSING, "--trainer.max_steps=4").ok()
    change_defaults(monkeypatch)
    fit(stored, "int8", "new", "--model.lora_dropout=0.5").refused("model.lora_dropout: was 0.05, is now 0.5")
    assert "keeps the settings that it began with" in fit(stored, "int8", "new").ok().err
    assert_ends_as_the_release(stored / "new/int8", stored / "finished/int8")


def test_a_run_of_a_users_trainer_resumes_in_it(stored, monkeypatch):
    monkeypatch.chdir(stored)
    seed_everything(0)
    module = TinyLM(hidden_size=8, num_layers=1, num_heads=1, intermediate_size=8, normalization="nfkc")
    data = SupervisedData("train.jsonl", epochs=2, lr=0.1, batch_size=2, holdout=0.25)
    names = ("StageSwitch", "WarmupCosine", "BestCheckpoint", "LastCheckpoint", "SaveResult")
    trainer = Trainer(
        default_root_dir="unfinished/trainer",
        callbacks=[getattr(callbacks, name)() for name in names],
        max_epochs=-1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data, ckpt_path="unfinished/trainer/checkpoints/last.ckpt")
    assert_ends_as_the_release(stored / "unfinished/trainer", stored / "finished/trainer")


@pytest.mark.parametrize(("kind", "module", "settings"), [("trainer", TinyLM, {}), ("int8", LoraLM, {"base": "base"})])
def test_lightning_loads_a_released_checkpoint(stored, kind, module, settings, monkeypatch):
    monkeypatch.chdir(stored)
    loaded = module.load_from_checkpoint(f"finished/{kind}/checkpoints/last.ckpt", **settings).state_dict()
    weights = checkpoint(stored / "finished" / kind)["state_dict"]
    assert largest_difference({name: loaded[name] for name in weights}, weights) == 0
