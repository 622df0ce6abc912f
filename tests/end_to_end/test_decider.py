"""A Decider through the command: from a CSV to answers, under each strategy."""

import json
import random

import pytest
from safetensors.torch import load_file
from support import sabotage
from support.command import stagelm
from support.data import checkpoint, history, largest_difference, read_jsonl
from support.families import save_family

from stagelm.decisions import Predictor

LETTERS = {"first_kind": "ab", "007": "kl", "third": "xy"}


def table(count, seed):
    draw = random.Random(seed)
    labels = draw.choices(list(LETTERS), k=count)
    return "Text;Intent\n" + "".join(f"{''.join(draw.choices(LETTERS[label], k=6))};{label}\n" for label in labels)


def run(project, name, *flags, strategy=None):
    devices = ["--trainer.strategy", strategy, "--trainer.devices=2"] if strategy else []
    usual = ["--config=decider", "--model.base=base", "--model.lora_dropout=0", "--trainer.precision=32-true"]
    usual += ["--data.train=train.csv", "--data.valid=valid.csv", "--data.batch_size=16", "--run_dir", name]
    return stagelm("fit", *usual, *devices, *flags, cwd=project, ranks=2 if strategy else 1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decider")
    save_family(folder / "base", "llama", initializer_range=0.1)
    (folder / "train.csv").write_text(table(161, 0))
    (folder / "valid.csv").write_text(table(33, 1))
    (folder / "test.csv").write_text(table(30, 2) + "ababab;unheard of\n" + "a" * 300 + ";third\n")
    flags = ["--data.test=test.csv", "--data.max_length=200", "--data.epochs=4", "--data.lr=0.003"]
    outcome = run(folder, "run", *flags).ok()
    (folder / "fit.txt").write_text(outcome.out + outcome.err)
    return folder


def test_a_table_is_learned_and_its_bad_rows_are_named(project):
    said = (project / "fit.txt").read_text()
    assert "test/accuracy: 100.00%" in said and "question_first" in said and "stagelm decide run" in said
    causes = {entry["line"]: entry["cause"] for entry in read_jsonl((project / "run/skipped.jsonl").read_text())}
    assert causes.keys() == {32, 33} and '"unheard of" is not among' in causes[32] and "max_length 200" in causes[33]
    again = stagelm("test", "run", cwd=project).ok().out
    assert "test/calibration_error" in again and again in said


def test_tensorboard_has_the_metrics_and_the_diagram(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(project / "run/tensorboard")).Reload().Tags()
    names = ["accuracy", "nll", "brier", "calibration_error", "coverage_at_1", "coverage_at_5", "temperature"]
    assert {f"valid/{name}" for name in names} <= set(tags["scalars"]) and tags["images"] == ["valid/reliability"]


def test_decide_answers_each_row_in_order_as_python_and_an_export_do(project):
    outcome = stagelm("decide", "run", "--input=test.csv", "--batch_size=7", cwd=project).refused(
        "test.csv:33:", "1 row of 32"
    )
    *rows, unlabelled, too_long = read_jsonl(outcome.out)
    assert [row["answers"]["label"]["choice"] for row in rows] == [row["Intent"] for row in rows] and len(rows) == 30
    assert unlabelled["answers"]["label"]["choice"] == "first_kind" and too_long["answers"] is None
    stagelm("export", "run", "--format=merged", "--output=merged", cwd=project).ok()
    stagelm("export", "run", "--ckpt_path=stage1-best", "--output=best", cwd=project).ok()
    expected = pytest.approx(rows[-1]["answers"]["label"]["probabilities"], abs=1e-5)
    for name in ("run", "merged", "best"):
        assert Predictor(project / name).decide([rows[-1]["Text"]])[0]["label"]["probabilities"] == expected
    one = json.loads(stagelm("decide", "run", "--text", rows[-1]["Text"], cwd=project).ok().out)
    assert one["answers"]["label"]["probabilities"] == expected


def test_the_wrong_command_or_data_is_pointed_to_the_right_one(project, trained):
    stagelm("generate", "run", "--prompt=a", cwd=project).refused("stagelm decide")
    stagelm("decide", trained / "run", "--text=a", cwd=project).refused("stagelm generate")
    stagelm("export", "run", "--format=gguf", "--output=a.gguf", cwd=project).refused("readout")
    flags = ["--model=Decider", "--model.base=base", "--data.train=train.csv"]
    stagelm("fit", "--config=lora", *flags, cwd=project).refused("Decider is trained on DecisionData")


def test_a_finished_decider_is_trained_further(project):
    run(project, "same", "--model.base=run", "--data.lr=0", "--data.epochs=1").ok()
    for name in ("readout", "adapter_model"):
        assert (
            largest_difference(*(load_file(project / run / f"model/{name}.safetensors") for run in ("run", "same")))
            < 1e-5
        )


@pytest.fixture(scope="module")
def unbroken(project):
    run(project, "one").ok()
    return project / "one"


@pytest.mark.parametrize(("saver", "resumer"), [("ddp", "fsdp"), pytest.param("fsdp", None, marks=pytest.mark.slow)])
def test_the_strategies_agree_and_resume(project, unbroken, saver, resumer):
    assert run(project, saver, sabotage.flag("AtStep", step=14, action="SIGTERM"), strategy=saver).code == 143
    run(project, saver, strategy=resumer).ok()
    assert largest_difference(*(checkpoint(run)["state_dict"] for run in (unbroken, project / saver))) < 1e-3
    assert history(project / saver) == [pytest.approx(record, abs=1e-4) for record in history(unbroken)]
