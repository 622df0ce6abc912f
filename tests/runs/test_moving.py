"""A result knows its base, and finds it after a move."""

import json
import shutil

import pytest
from support.command import stagelm
from support.data import largest_difference, pairs, write_jsonl
from support.projects import FIT, adapter_weights, lora_project, retrain_base

from stagelm import StagelmError
from stagelm.generation import Generator
from stagelm.lightning_modules import LoraLM

ASK = ["--prompt=q1-1", "--max_new_tokens=5"]
USES = {
    "generate": ["generate", "runs/lora", *ASK],
    "decide": ["decide", "runs/decider", "--text=a"],
    "test": ["test", "runs/lora", "--data.test=train.jsonl"],
    "merged": ["export", "runs/lora", "--format=merged", "--output=out"],
    "checkpoint": ["export", "runs/lora", "--ckpt_path=last", "--output=out"],
    "continue": [*FIT, "--model.base=runs/lora", "--run_dir=runs/more", "--trainer.max_steps=1"],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """It has been moved away from where it was trained. With what each use gave there."""
    folder = lora_project(tmp_path_factory.mktemp("moving") / "trained")
    stagelm(*FIT, cwd=folder).ok()
    stagelm(*FIT, "--run_dir=runs/stopped", "--trainer.max_steps=2", cwd=folder).ok()
    (folder / "labels.csv").write_text("text,label\na,x\nb,y\n")
    decider = ["--config=decider", "--model.base=runs/tiny", "--data.train=labels.csv", "--data.holdout=0"]
    stagelm("fit", *decider, "--trainer.precision=32-true", cwd=folder).ok()
    outputs = {name: stagelm(*USES[name], cwd=folder).ok().out for name in ("generate", "decide", "test")}
    return folder.rename(folder.with_name("moved")), outputs


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "other name")


@pytest.mark.parametrize("use", USES)
def test_a_base_that_moved_along_is_found_and_one_that_was_trained_again_is_refused(original, project, use):
    out = stagelm(*USES[use], cwd=project).ok().out
    assert out == original[1].get(use, out)
    for made in ("out", "runs/more"):
        shutil.rmtree(project / made, ignore_errors=True)
    retrain_base(project / "runs/tiny")
    stagelm(*USES[use], cwd=project).refused("runs/tiny", "other weights", "--base PATH", "train again")
    assert not (project / "out").exists()


@pytest.mark.parametrize("use", ["generate", "decide", "test", "merged", "checkpoint"])
def test_a_base_that_moved_apart_is_pointed_at(original, project, tmp_path, use):
    apart = (project / "runs/tiny").rename(tmp_path / "apart")
    flag = "--model.base" if use == "test" else "--base"
    stagelm(*USES[use], cwd=project).refused("is no longer there", f"{flag} PATH")
    other = retrain_base(shutil.copytree(apart, tmp_path / "other"))
    stagelm(*USES[use], flag, other, cwd=project).refused("other weights")
    out = stagelm(*USES[use], flag, apart, cwd=project).ok().out
    assert out == original[1].get(use, out)


def test_an_export_names_the_base_without_its_place_and_finds_it(project):
    assert "WARNING" not in stagelm("export", "runs/lora", "--output=out", cwd=project).ok().err
    config = json.loads((project / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "./tiny"
    assert stagelm("generate", "out", *ASK, cwd=project).ok().err.count("WARNING") == 0


def test_a_stopped_run_names_its_limit_and_resumes_after_the_move(project, tmp_path):
    own = ["fit", "--config", project / "runs/stopped/config.yaml"]
    err = stagelm(*own, cwd=tmp_path).ok().err
    assert "No step was taken" in err and "trainer.max_steps is 2" in err and "--trainer.max_steps=-1" in err
    err = stagelm(*own, "--trainer.max_steps=-1", "--trainer.max_epochs=1", cwd=tmp_path).ok().err
    assert "trainer.max_epochs is 1" in err and "max_steps" not in err.rpartition("Stopped early")[2]
    apart = (project / "runs/tiny").rename(tmp_path / "apart")
    stagelm(*own, cwd=tmp_path).refused("--model.base PATH")
    stagelm(*own, "--trainer.max_epochs=-1", "--model.base", apart, cwd=tmp_path).ok()
    assert largest_difference(adapter_weights(project / "runs/stopped"), adapter_weights(project / "runs/lora")) == 0


def test_a_resume_on_a_changed_base_is_not_advised_to_repeat_itself(project):
    retrain_base(project / "runs/tiny")
    outcome = stagelm("fit", "--config=runs/stopped/config.yaml", cwd=project)
    assert "--config" not in outcome.refused("runs/tiny is not the base", "--model.base PATH").err


def test_a_copy_reads_its_own_data_while_the_original_is_still_there(project, tmp_path):
    stagelm("fit", "--config=runs/stopped/config.yaml", cwd=project).ok()
    copy = shutil.copytree(project, tmp_path / "copy")
    write_jsonl(project / "train.jsonl", pairs(3, seed=9))
    stagelm("fit", "--config=runs/stopped/config.yaml", "--trainer.max_steps=3", cwd=copy).ok()


def test_python_takes_a_base_and_checks_it(original, project, tmp_path):
    apart, last = (project / "runs/tiny").rename(tmp_path / "apart"), project / "runs/lora/checkpoints/last.ckpt"
    [response] = Generator(project / "runs/lora", base=apart).generate(["q1-1"], max_new_tokens=5)
    assert response.text + "\n" == original[1]["generate"]
    LoraLM.load_from_checkpoint(last, base=str(apart))
    with pytest.raises(StagelmError, match="other weights"):
        LoraLM.load_from_checkpoint(last, base=str(retrain_base(apart)))
    with pytest.raises(StagelmError, match="takes no base"):
        Generator(apart, base=apart)


def test_a_teacher_that_was_trained_again_is_refused(project):
    shutil.copytree(project / "runs/tiny", project / "runs/teacher")
    fit = ["fit", "--config=distill", "--model.base=runs/tiny", "--model.teacher=runs/teacher", "--data.holdout=0"]
    fit += ["--data.train=train.jsonl", "--model.max_new_tokens=2", "--trainer.precision=32-true"]
    stagelm(*fit, cwd=project).ok()
    shutil.rmtree(project / "runs/tiny")  # a whole model needs no base
    test = ["test", "runs/distill", "--data.test=train.jsonl"]
    stagelm(*test, cwd=project).ok()
    retrain_base(project / "runs/teacher")
    stagelm(*test, cwd=project).refused("runs/teacher is not the teacher", "--model.teacher PATH")


def test_runs_of_the_first_release_find_a_base_that_moved_along(pytestconfig, tmp_path):
    stored = shutil.copytree(pytestconfig.rootpath / "tests/fixtures/format-1", tmp_path / "elsewhere")
    assert "has moved to" in stagelm("generate", "lora", "--prompt=one", cwd=stored).ok().err
    retrain_base(stored / "base")
    stagelm("generate", "lora", "--prompt=one", cwd=stored).refused("--base PATH")
