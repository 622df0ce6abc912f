"""The jobs as a program calls them."""

import inspect
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import command
from support.data import TINY, checkpoint, history, largest_difference, pairs, result_weights, write_jsonl
from support.training import fit as fit_in_a_trainer

import stagelm
from stagelm import Run, StagelmError
from stagelm.callbacks import LastCheckpoint, SaveResult
from stagelm.cli.arguments import build_parser
from stagelm.datamodules import SupervisedData
from stagelm.generation import Generator
from stagelm.jobs import inspect as inspecting
from stagelm.jobs.evaluate.options import Options
from stagelm.media import Media
from stagelm.reading.in_memory import RowsInMemory
from stagelm.reading.keys import SETTINGS

TRAIN, TEST = pairs(24), pairs(4, seed=1)
SIZES = {"epochs": 2, "batch_size": 8, "holdout": 0.2}
ONE_STAGE = {"data": {"stages": None}}


def fit(run_dir, train=TRAIN, **settings):
    data = {"train": train, "test": TEST} | SIZES
    return stagelm.fit(["tiny", ONE_STAGE], model=TINY, data=data, run_dir=run_dir, **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("functions") / "run", pd.DataFrame(TRAIN))


def test_the_function_on_a_data_frame_and_the_command_on_a_file_give_the_same_weights_and_scores(run, tmp_path):
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in (("train", TRAIN), ("test", TEST))}
    flags = [f"--model.{name}={value}" for name, value in TINY.items()]
    flags += [f"--data.{name}={value}" for name, value in (files | SIZES).items()]
    printed = (
        command.stagelm("fit", "--config=tiny", "--data.stages=null", "--run_dir=run", *flags, cwd=tmp_path).ok().out
    )
    assert largest_difference(result_weights(run.path), result_weights(tmp_path / "run")) == 0
    assert history(run.path) == history(tmp_path / "run")
    assert printed.startswith(f"{run.test_scores}\n\nVerdict") and str(run.test_scores) == str(stagelm.test(run))

    command.stagelm("evaluate", run, "--input", files["test"], "--output=eval", cwd=tmp_path).ok()
    assert stagelm.evaluate(run, files["test"]).scores == json.loads((tmp_path / "eval/scores.json").read_text())


def test_a_run_on_rows_resumes_from_its_own_config_without_them(run, tmp_path):
    stopped = fit(tmp_path / "run", trainer={"max_steps": 4})
    assert not stopped.finished
    resumed = stagelm.fit(Run(tmp_path / "run"), trainer={"max_steps": -1})
    assert resumed.finished and largest_difference(result_weights(resumed.path), result_weights(run.path)) == 0


def test_other_rows_are_a_conflict_and_leave_nothing_behind(run):
    before = sorted(run.path.rglob("*"))
    with pytest.raises(StagelmError, match="holds a finished run that differs"):
        fit(run.path, pairs(24, seed=9))
    assert sorted(run.path.rglob("*")) == before


def test_each_job_returns_its_result_and_prints_nothing(run, tmp_path, capfd):
    assert run.history == json.loads((run.path / "history.json").read_text())
    assert (
        stagelm.estimate(["tiny", ONE_STAGE], model=TINY, data={"train": TRAIN} | SIZES).steps
        == checkpoint(run.path)["global_step"]
    )
    best = min(record["valid_loss"] for record in run.history)
    assert stagelm.validate(run).metrics["valid/loss"] == pytest.approx(best, abs=1e-5)
    assert len(stagelm.inspect(TRAIN, tokenizer=run).lengths) == len(TRAIN)
    assert stagelm.tokenizer(TRAIN, output=tmp_path / "tokenizer", vocab_size=300).lines["used"] == len(TRAIN)
    assert stagelm.export(run, format="gguf", output=tmp_path / "model.gguf").read_bytes()[:4] == b"GGUF"
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda folder: stagelm.fit("tinny", run_dir=folder), "none of the recipes"),
        (
            lambda folder: stagelm.fit("tiny", model={"hiden_size": 8}, data={"train": TRAIN}, run_dir=folder),
            "Did you mean hidden_size",
        ),
        (lambda folder: stagelm.fit(pd.DataFrame(TRAIN), run_dir=folder), "Name a recipe"),
        (lambda folder: stagelm.inspect(TRAIN, tokenizer="bpe", loss_on="al"), "it can be assistant"),
        (lambda folder: stagelm.tokenizer(TRAIN, kind="bep", output=folder), "it can be bpe"),
        (lambda folder: stagelm.fit("tiny", data={"train": "absent.jsonl"}, run_dir=folder), "absent.jsonl"),
        (lambda folder: stagelm.fit("tiny", data={"train": TRAIN, "epochs": "many"}, run_dir=folder), "data.epochs"),
        (lambda folder: stagelm.test(folder), "There is no run"),
        (lambda folder: stagelm.evaluate([], TEST), "no model"),
        (lambda folder: stagelm.inspect(TRAIN, tokenizer="bpe", promt_key="q"), "prompt_key"),
        (lambda folder: stagelm.export(folder, format="onxx", output=folder), "it can be hf"),
    ],
)
def test_a_mistake_is_a_stagelm_error_and_writes_nothing(call, words, tmp_path):
    with pytest.raises(StagelmError, match=words):
        call(tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_run_of_a_users_trainer_is_tested_and_evaluated_and_its_module_answers_alike(tmp_path):
    module, _, _ = fit_in_a_trainer(tmp_path, SupervisedData(TRAIN, **SIZES), LastCheckpoint(), SaveResult())
    run = Run(tmp_path)
    assert run.finished and run.config["model.hidden_size"] == TINY["hidden_size"]
    result = stagelm.evaluate([run, module], TEST + TRAIN[:1], metrics="loss")
    saved, in_memory = (score["value"] for score in result.scores)
    tested = stagelm.test(run, data={"test": TEST + TRAIN[:1]}).metrics["test/loss"]
    assert saved == in_memory == pytest.approx(tested, abs=1e-5)
    assert [row["in_training_data"] for row in result.rows[:5]] == [False] * 4 + [True]
    answers = [Generator(model).generate(["q0-1"], max_new_tokens=5) for model in (run, module)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("name", ["inspect", "evaluate", "export", "draft-config"])
def test_a_commands_flags_are_its_functions_arguments(name):
    [commands] = [action.choices for action in build_parser()._actions if isinstance(action.choices, dict)]
    flags = {action.dest for action in commands[name]._actions} - {"help", "as_json", "accept_changes"}
    arguments = set(inspect.signature(getattr(stagelm, name.replace("-", "_"))).parameters)
    if "options" in arguments:
        arguments |= set(inspect.signature(Options).parameters)
    if "settings" in arguments:
        arguments |= set(inspect.signature(inspecting._with_tokenizer).parameters)
    if "keys" in arguments:
        arguments |= set(SETTINGS)
    assert flags == arguments - {"options", "keys", "settings"}


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, stagelm; print(sorted({'torch', 'numpy', 'transformers', 'lightning'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_job_leaves_the_programs_state_as_it_was(run):
    random.seed(5)
    before = random.getstate(), dict(os.environ), torch.get_rng_state().tolist()
    stagelm.fit(run.path, trainer={"deterministic": True})
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)  # Lightning's, for a library that reads it once
    assert (random.getstate(), dict(os.environ), torch.get_rng_state().tolist()) == before
    assert not torch.are_deterministic_algorithms_enabled()


def test_ctrl_c_reaches_the_program_once_the_step_is_saved(tmp_path):
    stop = {"class_path": "support.sabotage.AtStep", "init_args": {"step": 2, "action": "SIGINT"}}
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, trainer={"callbacks": [stop]})
    assert checkpoint(tmp_path)["global_step"] == 2


def test_text_that_looks_like_a_number_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = stagelm.fit(
        ["tiny", ONE_STAGE],
        model=TINY,
        data={"train": [{"1e3": "a", "answer": "b"}], "prompt_key": "1e3"},
        run_dir="1e-4",
    )
    assert run.path.name == "1e-4" and run.config["data.prompt_key"] == "1e3"


def test_a_trainer_that_is_refused_leaves_a_finished_runs_record(run, tmp_path):
    copy = Run(shutil.copytree(run.path, tmp_path / "run"))
    other = SupervisedData(pairs(9, seed=4), epochs=1, holdout=0)
    with pytest.raises(stagelm.StagelmError, match="optimizer state"):
        fit_in_a_trainer(copy.path, other, SaveResult(), ckpt_path=copy.checkpoint("last"))
    assert copy.finished and copy.config_file.read_text() == run.config_file.read_text()


def test_media_in_rows_lie_in_the_working_directory_of_the_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = Run("run", must_exist=False).store_rows(RowsInMemory("rows", [{"images": ["cat.png"]}]), "train").resolve()
    monkeypatch.chdir("/")
    assert Path(Media("image", "cat.png").under(stored.parent).uri).resolve() == tmp_path / "cat.png"


SCRIPT = """
import json, stagelm
settings = json.load(open("settings.json"))
run = stagelm.fit("tiny", **settings, trainer={"devices": 2, "strategy": "ddp", "precision": "32-true"})
print(stagelm.evaluate(run, settings["data"]["train"][:3], metrics="loss", output="eval").scores[0]["rows"])
print(stagelm.fit(run, run_dir="alone", trainer={"devices": 1, "strategy": "auto"}).finished)
"""


def test_with_two_devices_the_rest_of_the_program_runs_once(tmp_path):
    run = fit(tmp_path / "one", trainer={"precision": "32-true"})
    settings = {"model": TINY, "data": {"train": TRAIN, "stages": None} | SIZES, "run_dir": "run"}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    assert command.Started(SCRIPT, cwd=tmp_path, target=command.run_script).wait().ok().out == "3\nTrue\n"
    assert largest_difference(result_weights(tmp_path / "run"), result_weights(run.path)) < 1e-5
