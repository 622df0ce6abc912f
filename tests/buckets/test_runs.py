"""Runs in a bucket, each opened from an empty disk."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import yaml
from lightning.pytorch import Trainer
from support import sabotage, stores
from support.command import stagelm as command
from support.data import TINY, history, largest_difference, pairs, result_weights, staged_project
from support.stores import Flaky

import stagelm
from stagelm.callbacks import LastCheckpoint, SaveResult
from stagelm.datamodules import SupervisedData
from stagelm.lightning_modules import TinyLM

URL = "flaky://bucket/run"


@pytest.fixture
def project(tmp_path):
    return staged_project(tmp_path).parent


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with stores.minio(tmp_path / "minio") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield fsspec.filesystem("s3")


def test_a_run_in_s3_resumes_and_every_command_opens_it(s3, project, empty_disk):
    def anew(*argv):
        empty_disk()
        outcome = command(*argv, cwd=project).ok()
        assert argv[0] != "fit" or "/disk" not in outcome.out, "a command that it prints must work elsewhere too"
        return outcome

    run, valid = "s3://bucket/runs/local", "s3://bucket/data/valid.jsonl"
    s3.put_file(project / "valid.jsonl", valid)
    anew("fit", "--config=config.yaml", "--run_dir=local")
    anew("fit", "--config=config.yaml", f"--run_dir={run}", f"--data.valid={valid}", "--trainer.max_steps=8")
    resumed = anew("fit", f"--config={run}/config.yaml", "--trainer.max_steps=-1")
    assert f"Resuming from {run}/checkpoints/last.ckpt, after step 8" in resumed.err and f"chat {run}" in resumed.err

    s3.get(run, str(project / "copied"), recursive=True)  # as the store's own tool would
    assert largest_difference(result_weights(project / "copied"), result_weights(project / "local")) == 0
    assert history(project / "copied") == history(project / "local") == history(stagelm.Run(run).path)
    written = filter(Path.is_file, [*project.glob("copied/**/*"), *project.glob("disk*/**/*")])
    assert not any(stores.SECRET.encode() in path.read_bytes() for path in written)

    for name, *flags in (
        ["generate", "--input=valid.jsonl", "--max_new_tokens=4"],
        ["validate"],
        ["test", "--data.test=valid.jsonl"],
    ):
        assert anew(name, run, *flags).out == anew(name, "local", *flags).out != ""
    assert run in anew("evaluate", run, f"--input={valid}", "--metrics=loss").out
    anew("export", run, "--ckpt_path=stage1-best", "--output=best")
    anew("inspect", valid, f"--tokenizer={run}")
    anew("fit", "--config=lora", f"--model.base={run}", f"--data.train={valid}", f"--run_dir={run}2")
    anew("generate", f"{run}2", f"--base={run}", "--prompt=q1", "--max_new_tokens=2")
    command("export", run, "--output=s3://bucket/out", cwd=project).refused("--output cannot be a URL")
    command("fit", "--config=config.yaml", "--run_dir=s3://absent/run", cwd=project).refused("s3://absent/run")


def test_rows_in_memory_go_along(project, empty_disk):
    quick = {"verdict": {"rows": 0}, "sample_answers": {"count": 0}}
    data, trainer = {"train": pairs(16), "epochs": 2, "batch_size": 8}, {"max_steps": 1}
    run = stagelm.fit("tiny", model=TINY, data=data, run_dir=URL, trainer=trainer, **quick)
    assert str(run) == URL and not run.finished
    shutil.rmtree(run.path)
    empty_disk()
    stagelm.fit(stagelm.Run(URL), trainer={"max_steps": -1})
    empty_disk()
    assert stagelm.Run(URL).finished and stagelm.Run(URL).checkpoint("last").exists()


def test_a_trainer_of_the_users_writes_to_a_url(tmp_path, monkeypatch, empty_disk):
    monkeypatch.chdir(tmp_path)
    for steps in (1, -1):
        empty_disk()
        options = {"logger": False, "enable_progress_bar": False, "default_root_dir": URL, "max_epochs": 2}
        trainer = Trainer(**options, max_steps=steps, callbacks=[LastCheckpoint(), SaveResult()])
        data, last = SupervisedData(pairs(16), epochs=2, batch_size=8, holdout=0), LastCheckpoint.find(URL)
        assert bool(last) == (steps == -1)
        trainer.fit(TinyLM(**TINY), datamodule=data, ckpt_path=last)
    empty_disk()
    assert stagelm.Run(URL).finished and all(path.name.startswith("disk") for path in tmp_path.iterdir())


@pytest.mark.parametrize("setting", ["data.valid", "data.stages", "model.tokenizer", "ckpt_path"])
def test_a_strangers_run_reaches_no_bucket(project, empty_disk, setting):
    command("fit", "--config=config.yaml", "--trainer.max_steps=1", cwd=project).ok()
    config, (section, _, name) = yaml.safe_load((project / "run/config.yaml").read_text()), setting.rpartition(".")
    (config[section]["init_args"] if section else config)[name] = [{"train": URL}] if name == "stages" else URL
    (project / "run/config.yaml").write_text(yaml.safe_dump(config))
    empty_disk()
    Flaky.calls = 0
    for argv in (["fit", "--config=run"], ["validate", "run"]):
        command(*argv, cwd=project).refused(f"has {setting} ({URL})", "--trust_remote_code")
    command("evaluate", "run", "--input=valid.jsonl", "--metrics=loss", cwd=project).ok()
    assert Flaky.calls == 0


def test_mistakes_change_nothing(project):
    Flaky().pipe_file("/bucket/run/model/mine", b"kept")
    fit = ["fit", "--config=config.yaml"]
    command(*fit, f"--run_dir={URL}", cwd=project).refused(f"{URL} is not a run folder, and has a model")
    command(*fit, f"--data.cache_dir={URL}", cwd=project).refused("cache_dir must be a folder")
    command("chat", "flaky://bucket/absent", cwd=project).refused("flaky://bucket/absent is neither a run")
    command(*fit, "--run_dir=unknown://bucket/run", cwd=project).refused("unknown://bucket/run cannot be used")
    for flag in ("--run_dir=flaky://me:hush/a@bucket/run", "--data.test=flaky://bucket/a.jsonl?token=hush"):
        assert "hush" not in command(*fit, flag, cwd=project).refused("has a password or a query").err
    assert list(Flaky.store) == ["/bucket/run/model/mine"] and not (project / "run").exists()


def test_nodes_that_share_no_disk_resume_and_go_back_to_the_best_weights(project):
    def on_two_nodes(disk, *flags):
        env = {"LOCAL_RANK": "0", "NODE_RANK": "{rank}", "STAGELM_CACHE": f"{project}/{disk}{{rank}}"}
        nodes = ["--trainer.strategy=ddp", "--trainer.num_nodes=2", "--trainer.devices=1"]
        nodes.append(sabotage.flag("SeeNoFileOfNode0"))
        return command(*fit, f"--run_dir=file://{project}/drive", *nodes, *flags, cwd=project, ranks=2, env=env).ok()

    best = '{"class_path": "stagelm.callbacks.BestCheckpoint", "init_args": {"mode": "max", "min_examples": 1}}'
    fit = ["fit", "--config=config.yaml", f"--trainer.callbacks+={best}"]
    command(*fit, cwd=project).ok()
    on_two_nodes("first", "--trainer.max_steps=4")
    assert "Saved the best weights of stage 2 (step 11)" in on_two_nodes("second").err
    assert largest_difference(result_weights(project / "drive"), result_weights(project / "run")) < 1e-5
    assert [path.name for path in project.glob("second*/received/*")] == [] != list(project.glob("second1/received"))


def test_a_search_is_kept_in_a_bucket(project, empty_disk, monkeypatch):
    monkeypatch.setattr("stagelm.jobs.tune._MOST_TRIALS", 2)
    settings = {"model": TINY, "data": {"train": pairs(16), "valid": pairs(4, 1), "epochs": 1}, "verdict": {"rows": 0}}
    stagelm.tune("tiny", budget="10m", run_dir=URL, sample_answers={"count": 0}, **settings)
    empty_disk()
    run = stagelm.Run(URL)
    assert run.finished and len(json.loads(run.trials_file.read_text())) == 2
    assert not any("/run/trials/" in key for key in Flaky.store)
