"""`stagelm fit`, `validate` and `test`, as a user meets them."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.command import stagelm
from support.data import (
    TINY,
    checkpoint,
    curves,
    history,
    largest_difference,
    pairs,
    read_jsonl,
    result_weights,
    staged_project,
    write_config,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm.configs import recipes

SMALL = [f"--model.{name}={value}" for name, value in TINY.items() if name != "tokenizer"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def figure(text, name):
    return float(re.search(rf"{name}: ([\d.]+)", text)[1])


def test_the_run_folder_has_what_the_docs_list(trained):
    names = {path.name for path in (trained / "run").iterdir()} - {".lock"}
    files = {"config.yaml", "history.json", "run.json", "skipped.jsonl", "verdict.json"}
    assert names == files | {"checkpoints", "model", "tensorboard"}
    saved = {path.name for path in (trained / "run/checkpoints").iterdir()}
    assert saved == {"last.ckpt", "stage1-best.ckpt", "stage2-best.ckpt"}
    assert figure((trained / "fit.out").read_text(), "test/exact_match") >= 90
    progress = (trained / "fit.err").read_text()
    assert re.findall(r"step (\d+)/230", progress) == ["50", "100", "150", "200"] and "\r" not in progress
    assert "stagelm chat run" in progress and "tensorboard --logdir run/tensorboard" in progress
    assert "Warning" not in progress
    assert re.search(r"padded rows hold 68,310: 0% saved on padding, 39% on shared prefixes", progress), progress


def test_tensorboard_has_every_curve(trained):
    logged = curves(trained / "run")
    for name in ("loss", "perplexity", "accuracy", "lr", "grad_norm", "tokens_per_second", "stage"):
        assert [step for step, _ in logged[f"train/{name}"]] == [1, *range(10, 231, 10)]
    losses = [record["valid_loss"] for record in history(trained / "run")]
    assert [value for _, value in logged["valid/loss"]] == pytest.approx(losses)
    assert [value for _, value in logged["valid/perplexity"]] == pytest.approx(torch.tensor(losses).exp().tolist())
    assert logged["valid/accuracy"][0][1] < 0.6 and logged["valid/accuracy"][-1][1] > 0.95
    answers = logged["valid/answers/text_summary"]
    assert len(answers) == 23 and answers[-1][1].count(b"generated:") == 4


def test_plain_transformers_opens_the_result_and_its_record_is_true(trained):
    folder = trained / "run/model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "abé"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0]) == "<s><|user|>abé<|assistant|>éba</s>"
    record, records = json.loads((folder / "stagelm.json").read_text()), history(trained / "run")
    assert (record["origin"], record["seed"], record["parameters"]) == (
        "trained from scratch",
        0,
        model.num_parameters(),
    )
    assert record["tokenizer"] == {"source": "hybrid", "size": 266} and model.config.max_position_embeddings == 32
    assert record["data"][0]["sha256"] == hashlib.sha256((trained / "train.jsonl").read_bytes()).hexdigest()
    assert record["weights"]["valid_loss"] == pytest.approx(min(r["valid_loss"] for r in records if r["stage"] == 2))
    assert record["processed_tokens"] == sum(r["examples"] for r in records) * 10
    assert record["loss_tokens"] == sum(r["examples"] for r in records) * 4
    assert record["data"][0]["sha256"] in (folder / "README.md").read_text()


def test_test_and_validate_measure_the_result_and_write_nothing(trained, tmp_path):
    rows = [{"prompt": "abc", "answer": answer} for answer in ("cba", "cb", "cbaa", "abc")]
    before = contents(trained)
    tested = stagelm("test", trained / "run", "--data.test", write_jsonl(tmp_path / "t.jsonl", rows), cwd=tmp_path).ok()
    assert figure(tested.out, "test/exact_match") == 25 and "(expected: cb)" in tested.out
    validated = stagelm("validate", "--config", trained / "config.yaml", cwd=tmp_path).ok()
    best = min(record["valid_loss"] for record in history(trained / "run") if record["stage"] == 2)
    assert figure(validated.out, "valid/loss") == pytest.approx(best, abs=1e-4)
    early = stagelm("validate", "run", "--ckpt_path", "run/checkpoints/stage1-best.ckpt", cwd=trained).ok()
    assert figure(early.out, "valid/loss") > best
    stagelm("test", "run", "--model.num_heads=4", cwd=trained).refused("model.num_heads: was 2, is now 4")
    assert contents(trained) == before


def test_a_finished_or_different_run_is_left_alone(trained, tmp_path):
    project = shutil.copytree(trained, tmp_path / "moved")
    before = contents(project / "run")
    assert "has finished" in stagelm("fit", "--config", "moved/config.yaml", cwd=tmp_path).ok().err
    changed = stagelm("fit", "--config", "config.yaml", "--data.batch_size=5", "--seed_everything=1", cwd=project)
    changed.refused("stage 1 batch_size: was 32, is now 5", "seed_everything: was 0, is now 1", "another --run_dir")
    write_jsonl(project / "train.jsonl", pairs(9))
    stagelm("fit", "--config", "config.yaml", cwd=project).refused("stage 1 train")
    stagelm("fit", "--config", "config.yaml", "--run_dir=.", cwd=project).refused("not a run folder")
    assert contents(project / "run") == before


def test_the_saved_config_reproduces_the_run_from_anywhere(tmp_path):
    (project := tmp_path / "project").mkdir()
    staged_project(project)
    write_jsonl(tmp_path / "mine.jsonl", pairs(4, seed=9))
    flags = ["--data.valid", "mine.jsonl", "--optimizer", "SGD", "--optimizer.momentum=0.5", "--seed_everything=7"]
    stagelm("fit", "--config", "project/config.yaml", *flags, "--warmup_cosine.final_share=0", cwd=tmp_path).ok()
    group = checkpoint(project / "run")["optimizer_states"][0]["param_groups"][0]
    assert (group["momentum"], group["lr"]) == (0.5, pytest.approx(2e-3))
    stagelm("fit", "--config", "run/config.yaml", "--run_dir", "again", cwd=project).ok()
    assert largest_difference(result_weights(project / "run"), result_weights(project / "again")) == 0


def test_bad_and_cut_rows_are_named(tmp_path):
    rows = [{"q": row["prompt"], "a": row["answer"][:3], "id": 1} for row in pairs(20)]
    rows[3], rows[5], rows[7] = {"q": "no answer"}, {"q": "p" * 50, "a": "ok"}, {"q": "p", "a": "a" * 50}
    write_jsonl(tmp_path / "t.jsonl", rows)
    data = {"train": "t.jsonl", "prompt_key": "q", "answer_key": "a", "max_length": 20, "epochs": 1}
    write_config(tmp_path / "c.yaml", TINY, data)
    stagelm("fit", "--config=c.yaml", "--data.max_bad_share=0.01", cwd=tmp_path).refused("2 of 20 rows", "t.jsonl:4")
    outcome = stagelm("fit", "--config=c.yaml", cwd=tmp_path).ok()
    for line in (
        "skipped: 2 rows",
        "needs max_length 56",
        "answer cut: 1 row",
        't.jsonl:4: it has no "a"',
        "not used: id",
    ):
        assert line in outcome.err
    skipped = [
        (row["file"], row["line"], row["action"]) for row in read_jsonl((tmp_path / "run/skipped.jsonl").read_text())
    ]
    assert skipped == [("t.jsonl", *entry) for entry in ((4, "skipped"), (6, "skipped"), (8, "answer cut"))]


def test_a_later_stages_file_is_checked_before_the_first_step(tmp_path):
    staged_project(tmp_path)
    (tmp_path / "second.jsonl").write_text("not json\n")
    stagelm("fit", "--config", "config.yaml", cwd=tmp_path).refused("second.jsonl has no usable row", "second.jsonl:1")
    assert not (tmp_path / "run/checkpoints").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--config", "nope"], ["nope is no file", "demo"]),
        (["--config", "tiny"], ["--data.train FILE"]),
        (["--config", "tiny", "--data.train", "gone.jsonl"], ["no file gone.jsonl"]),
        (["--config", "config.yaml", "--data.epochs", "1"], ["data.epochs would have no effect"]),
        (["--config", "config.yaml", "--model.hiden_size", "1"], ["hiden_size"]),
        (["--config", "config.yaml", "--model.num_heads", "3"], ["hidden_size (16)", "num_heads (3)"]),
        (["--config", "config.yaml", "--data.batch_size", "0"], ["batch_size must be at least 1"]),
        (["--config", "config.yaml", "--data.batch_size", "many"], ["batch_size"]),
        (["--config", "config.yaml", "--trainer.val_check_interval", "4"], ["stage 1 has only 3"]),
        (["--config", "config.yaml", "--trainer.accumulate_grad_batches", "0"], ["accumulate_grad_batches"]),
        (["--config", "config.yaml", "--seed_everything", "-1"], ["seed_everything"]),
        (["--config", "config.yaml", "--optimizer", "SGD", "--optimizer.momentum", "-1"], ["momentum"]),
        (["--config", "config.yaml", "--trainer.strategy", "fdsp"], ["fdsp"]),
        (["--config", "config.yaml", "--model.tokenizer", "/no/such"], ["/no/such"]),
        (["--config", "config.yaml", "--ckpt_path", "valid.jsonl"], ["valid.jsonl is damaged"]),
        (["--config", "valid.jsonl"], ["valid.jsonl is not valid YAML"]),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, flags, words):
    staged_project(tmp_path)
    outcome = stagelm("fit", *flags, cwd=tmp_path).refused(*words)
    assert len(outcome.err.splitlines()) < 12 and not outcome.out


@pytest.mark.parametrize("name", sorted(recipes().keys() & {"tiny", "scan", "shakespeare"}))
def test_every_recipe_lowers_the_loss(tmp_path, name):
    write_jsonl(tmp_path / "t.jsonl", pairs(200))
    stagelm("fit", "--config", name, "--data.train", "t.jsonl", "--data.epochs=4", *SMALL, cwd=tmp_path).ok()
    [(_, first), *_] = curves(tmp_path / "runs" / name)["train/loss"]
    assert history(tmp_path / "runs" / name)[-1]["valid_loss"] < first - 0.1


def test_the_demo_holds_out_whole_times_and_runs_from_a_wheel(tmp_path, pytestconfig, monkeypatch):
    ignored = shutil.ignore_patterns(".*", "tests", "*.ckpt", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(pytestconfig.rootpath, tmp_path / "source", symlinks=True, ignore=ignored)
    for link in filter(Path.is_symlink, list((source / "stagelm").iterdir())):  # as Git checks them out on Windows
        link.unlink()
        link.write_text(f"../{link.name}")
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)
    assert {path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"} == {"bin", "stagelm"}
    flags = ["--trainer.limit_train_batches=1", "--verdict.rows=0", "--run_dir", tmp_path / "run", *SMALL]
    monkeypatch.setenv("STAGELM_FAST_PATHS", "0")  # or this copy would compile all kernels again
    command = [sys.executable, "-m", "stagelm", "fit", "--config", "demo", *flags]
    outcome = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True)  # -m looks there first
    assert "test/exact_match" in outcome.stdout, outcome.stderr
    assert [record["stage"] for record in history(tmp_path / "run")] == [1] * 6 + [2] * 3 + [3] * 5
    rows = {path.stem: read_jsonl(path.read_text()) for path in (tmp_path / "site/runs/demo-data").iterdir()}
    assert not {row["answer"] for row in rows.pop("test")} & {row["answer"] for part in rows.values() for row in part}
    answers = {row["prompt"].removeprefix("it is ").removeprefix("meet me at "): row["answer"] for row in rows["mixed"]}
    assert answers["quarter to four in the afternoon"] == "15:45" and answers["twelve oh five am"] == "00:05"


def test_help_and_plain_mistakes_need_no_pytorch():
    script = (
        "import sys, atexit, stagelm.cli; atexit.register(lambda: print('torch' in sys.modules)); stagelm.cli.main()"
    )
    for line, words in {
        "--help": "usage",
        "fti": "invalid choice",
        "fit --config lroa": "none of the recipes",
        "inspect --config lroa": "none of the recipes",
        "tune --config lora train.jsonl": "belongs to no flag",
    }.items():
        done = subprocess.run([sys.executable, "-c", script, *line.split()], capture_output=True, text=True)
        assert done.stdout.endswith("False\n") and words in done.stdout + done.stderr


def test_a_glob_leaves_out_the_validation_file_and_idle_settings_are_named(tmp_path):
    (project := tmp_path / "try[1]").mkdir()
    staged_project(project)
    stages = [{"train": "*.jsonl", "valid": "valid.jsonl", "epochs": 1, "batch_size": 50}]
    write_config(project / "config.yaml", TINY, {"stages": stages, "batch_size": 2})
    err = stagelm("fit", "--config", "try[1]/config.yaml", cwd=tmp_path).ok().err
    assert "valid.jsonl is for validation or testing, and is left out" in err and "data.batch_size has no effect" in err
    assert history(project / "run")[0]["examples"] == 17 + 33
    own, other = (stagelm("validate", "run", *f, cwd=project).ok().out for f in ([], ["--data.valid=first.jsonl"]))
    assert (
        figure(own, "valid/loss") == pytest.approx(history(project / "run")[0]["valid_loss"], abs=1e-4) and own != other
    )


def test_a_deleted_result_is_written_again(trained, tmp_path):
    project = shutil.copytree(trained, tmp_path / "copy")
    shutil.rmtree(project / "run/model")
    stagelm("fit", "--config", "run/config.yaml", cwd=project).ok()
    assert largest_difference(result_weights(project / "run"), result_weights(trained / "run")) == 0
