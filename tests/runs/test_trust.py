"""Opening someone else's run executes nothing of theirs."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from support.command import stagelm
from support.projects import FIT, edit, lora_project

from stagelm import StagelmError
from stagelm.generation import Generator
from stagelm.lightning_modules import LoraLM
from stagelm.models.source import ModelSource
from stagelm.training import checkpoints

TRUST = "--trust_remote_code"
CODE = """
from lightning.pytorch import Callback
from stagelm.backbones import BackboneAdapter
open({mark!r}, "w").close()
class Adapter(BackboneAdapter): pass
class Hook(Callback): pass
"""
REMOTE = """
from transformers import LlamaForCausalLM
open({mark!r}, "w").close()
class Own(LlamaForCausalLM): pass
"""
GENERATE = ["generate", "runs/lora", "--prompt=a", "--max_new_tokens=1"]
TEST = ["test", "runs/lora", "--data.test=train.jsonl"]
RESUME = ["fit", "--config=runs/lora/config.yaml", "--trainer.max_steps=2"]
OPENING = [
    GENERATE,
    TEST,
    ["chat", "runs/lora/model"],
    ["export", "runs/lora", "--format=merged", "--output=out"],
    ["inspect", "train.jsonl", "--tokenizer=runs/lora"],
    ["draft-config", "runs/lora", "--output=draft.json"],
    [*FIT, "--model.base=runs/lora", "--run_dir=more", "--trainer.max_steps=1"],
]


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    folder = lora_project(tmp_path_factory.mktemp("sent"))
    stagelm(*FIT, "--trainer.max_steps=1", cwd=folder).ok()
    return folder.rename(folder.with_name("received"))


@pytest.fixture
def project(sent, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(sent, tmp_path / "project")
    (folder / "runs/lora/theirs.py").write_text(CODE.format(mark=str(folder / "ran")))
    return folder


def name_adapter(project, name):
    edit(project / "runs/lora/model/stagelm.json", lambda record: record.update(backbone_adapter=name))


def add_callback(project, callback):
    edit(project / "runs/lora/config.yaml", lambda config: config["trainer"].update(callbacks=[callback]))


def assert_needs_the_flag(project, command, *words, cwd=None):
    stagelm(*command, cwd=cwd or project).refused(TRUST, *words)
    assert not (project / "ran").exists()


@pytest.mark.parametrize("command", OPENING, ids=lambda command: command[0])
def test_an_adapter_inside_the_run_needs_the_flag_under_every_command(project, command):
    name_adapter(project, "runs.lora.theirs:Adapter")
    assert_needs_the_flag(project, command, "theirs.py")
    if command[0] != "draft-config":  # which has nothing to read in a model of one layer
        stagelm(*command, TRUST, cwd=project).ok()
        assert (project / "ran").exists()


def test_accepted_code_runs_until_it_changes_also_from_inside_the_run(project):
    name_adapter(project, "theirs:Adapter")
    command, inside = ["generate", ".", *GENERATE[2:]], project / "runs/lora"
    assert_needs_the_flag(project, command, "theirs.py", cwd=inside)
    stagelm(*command, TRUST, cwd=inside).ok()
    stagelm(*command, cwd=inside).ok()
    (project / "ran").unlink()
    (inside / "theirs.py").write_text((inside / "theirs.py").read_text() + "# more")
    assert_needs_the_flag(project, command, cwd=inside)


def test_the_users_own_code_beside_the_run_needs_nothing(project):
    (project / "runs/lora/theirs.py").rename(project / "mine.py")
    name_adapter(project, "mine:Adapter")
    add_callback(project, {"class_path": "mine.Hook"})
    stagelm(*TEST, cwd=project).ok()
    assert (project / "ran").exists()


def test_a_run_that_is_trained_among_the_users_code_opens_without_the_flag(project):
    own = project / "own"
    own.mkdir()
    (project / "runs/lora/theirs.py").rename(own / "mine.py")
    flags = ["--run_dir=.", "--trainer.callbacks+=mine.Hook", "--trainer.max_steps=1"]
    stagelm("fit", "--config=../lora.yaml", *flags, cwd=own).ok()
    stagelm("test", ".", "--data.test=../train.jsonl", cwd=own).ok()


@pytest.mark.parametrize("command", [TEST, RESUME], ids=lambda command: command[0])
def test_a_callback_inside_the_run_needs_the_flag(project, command):
    add_callback(project, {"class_path": "runs.lora.theirs.Hook"})
    assert_needs_the_flag(project, command, "theirs.py")
    stagelm(*command, TRUST, cwd=project).ok()


def test_a_run_cannot_vouch_for_itself(project):
    name_adapter(project, "runs.lora.theirs:Adapter")
    edit(project / "runs/lora/config.yaml", lambda config: config["model"]["init_args"].update(trust_remote_code=True))
    assert_needs_the_flag(project, TEST, "theirs.py")


def test_only_classes_of_an_expected_kind_are_instantiated(project):
    touch = {"class_path": "logging.FileHandler", "init_args": {"filename": str(project / "ran")}}
    config = project / "runs/lora/config.yaml"
    edit(config, lambda own: own["data"]["init_args"].update(chat_template_kwargs={"a": touch}))
    assert_needs_the_flag(project, TEST, "logging.FileHandler")
    name_adapter(project, "logging:FileHandler")
    stagelm(*GENERATE, cwd=project).refused("not a subclass")


def test_a_stored_trust_remote_code_counts_only_for_code_that_was_accepted(project):
    base = project / "runs/tiny/model"
    (base / "own.py").write_text(REMOTE.format(mark=str(project / "ran")))
    edit(base / "config.json", lambda config: config.update(auto_map={"AutoModelForCausalLM": "own.Own"}))
    edit(base / "stagelm.json", lambda record: record.pop("checksums"))
    edit(project / "runs/lora/config.yaml", lambda config: config["model"]["init_args"].update(trust_remote_code=True))
    fingerprint = ModelSource(base).fingerprint().text  # as if it had been trained on that base
    edit(project / "runs/lora/model/stagelm.json", lambda record: record.update(base_fingerprint=fingerprint))
    stored = torch.load(last := project / "runs/lora/checkpoints/last.ckpt")
    torch.save(stored | {"stagelm": stored["stagelm"] | {"base_fingerprint": fingerprint}}, last)
    for command in (TEST, RESUME):
        assert_needs_the_flag(project, command, "own.Own")
    stagelm(*RESUME, TRUST, cwd=project).ok()
    assert (project / "ran").exists()
    stagelm(*TEST, cwd=project).ok()


def test_a_checkpoints_settings_are_guarded_in_the_command_and_in_python(project, monkeypatch):
    last = project / "runs/lora/checkpoints/last.ckpt"
    stored = torch.load(last)
    stored["hyper_parameters"] |= {"backbone_adapter": "runs.lora.theirs:Adapter", "trust_remote_code": True}
    torch.save(stored, last)
    assert_needs_the_flag(project, ["export", "runs/lora", "--ckpt_path=last", "--output=out"], "theirs.py")
    name_adapter(project, "runs.lora.theirs:Adapter")
    monkeypatch.syspath_prepend(project)
    with pytest.raises(StagelmError, match="trust_remote_code"):
        LoraLM.load_from_checkpoint(last)
    with pytest.raises(StagelmError, match="trust_remote_code"):
        Generator(project / "runs/lora")
    assert not (project / "ran").exists()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_the_pickle_of_a_sharded_checkpoint_is_not_run(tmp_path):
    torch.save({"global_step": 1}, tmp_path / "meta.pt")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(StagelmError, match="would run"):
        checkpoints.read(tmp_path)
    assert not (tmp_path / "ran").exists()
