"""`stagelm evaluate`, and the same metrics in validation and tests."""

import json
import re
import shutil

import pytest
from sklearn.metrics import f1_score
from support.command import stagelm
from support.data import checkpoint, curves, read_jsonl, staged_project, write_jsonl
from support.families import save_family

METRIC = """
def of_a_sample(sample): return len(sample.response) + len(sample.metadata.get("extra", ""))
def of_texts(response, expected): return response[:1] == expected[:1]
def failing(sample): return 1 / 0
"""


@pytest.fixture(scope="module")
def project(trained, tmp_path_factory):
    """Beside the run that reverses letters: an adapter on it that has begun to answer otherwise, and a Decider."""
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("evaluate") / "project")
    rows = read_jsonl((folder / "train.jsonl").read_text())
    write_jsonl(folder / "other.jsonl", [{"word": row["prompt"], "to": "aaa"} for row in rows[:16]])
    on_the_run = ["--model.base=run", "--trainer.precision=32-true", "--data.holdout=0", "--data.max_length=32"]
    keys = ["--data.prompt_key=word", "--data.answer_key=to", "--data.lr=1e-2", "--data.epochs=4"]
    stagelm("fit", "--config=lora", "--data.train=other.jsonl", "--run_dir=lora", *keys, *on_the_run, cwd=folder).ok()
    (folder / "labels.csv").write_text(
        "text,label\n" + "".join(f"{r['prompt']},{min(r['prompt'][0], 'c')}\n" for r in rows[:40])
    )
    stagelm(
        "fit",
        "--config=decider",
        "--data.train=labels.csv",
        "--run_dir=decider",
        *on_the_run[1:3],
        f"--model.base={save_family(folder / 'llama', 'llama')}",
        cwd=folder,
    ).ok()
    (folder / "mine.py").write_text(METRIC)
    return folder


def evaluate(project, output, *arguments):
    outcome = stagelm("evaluate", *arguments, "--output", output, cwd=project).ok()
    scores = {(own["model"], own["metric"]): own for own in json.loads((output / "scores.json").read_text())}
    return outcome, scores, read_jsonl((output / "rows.jsonl").read_text())


def test_models_side_by_side_agree_with_test_and_generate(project, tmp_path):
    outcome, scores, rows = evaluate(project, tmp_path, "lora", "run", "--input", "test.jsonl")
    assert list(scores["run", "loss"]) == [
        "model",
        "file",
        "metric",
        "value",
        "low",
        "high",
        "rows",
        "in_training_data",
    ]
    assert {own["file"] for own in scores.values()} == {"test.jsonl"} and {own["rows"] for own in scores.values()} == {
        30
    }
    tested = stagelm("test", "run", cwd=project).ok().out
    for name, shown in (("loss", "{:.4f}"), ("exact_match", "{:.2%}"), ("chrf", "{:.4f}")):
        assert f"test/{name}: {shown.format(scores['run', name]['value'])}" in tested
    assert "95% interval: {low:.2%} to {high:.2%}, from 30 rows".format(**scores["run", "exact_match"]) in tested
    generated = read_jsonl(stagelm("generate", "lora", "--input=test.jsonl", cwd=project).ok().out)
    assert [row["response"] for row in rows if row["model"] == "lora"] == [row["response"] for row in generated]
    assert "against run" in outcome.out and re.search(r"exact_match +lora .* -[\d.]+, worse \(p < 0.001\)", outcome.out)
    stagelm("evaluate", "run", "--input=test.jsonl", "--output", tmp_path, cwd=project).refused("already")


def test_rows_that_were_trained_on_are_named_and_bad_rows_too(project, tmp_path):
    seen, new = (read_jsonl((project / name).read_text())[:2] for name in ("train.jsonl", "test.jsonl"))
    path = write_jsonl(tmp_path / "mixed.jsonl", [new[0], seen[0], {"prompt": "abc"}, seen[1], new[1]])
    outcome, scores, rows = evaluate(project, tmp_path, "run", "--input", path, "--metrics", "exact_match")
    assert "2 rows also in the training data of run, which flatters its scores: lines 2, 4" in outcome.err
    assert "mixed.jsonl:3:" in outcome.err and scores["run", "exact_match"]["rows"] == 4
    assert [row["line"] for row in rows if row["in_training_data"]] == [2, 4]


def test_a_file_is_read_by_the_keys_that_a_run_was_trained_with(project, tmp_path):
    outcome, scores, _ = evaluate(project, tmp_path, "run", "lora", "--input", "other.jsonl", "test.jsonl")
    assert "prompt word, answer to" in outcome.err and "16 rows also in the training data of lora" in outcome.err
    assert scores["lora", "loss"]["file"] == "test.jsonl" and outcome.out.startswith("file")


def test_a_decider_beside_a_language_model(project, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text((project / "labels.csv").read_text() + "fff,unheard of\n")
    outcome, scores, rows = evaluate(project, tmp_path, "decider", "run", "--input", path)
    decided = read_jsonl(stagelm("decide", "decider", "--input=labels.csv", cwd=project).ok().out)
    given = [row["answers"]["label"]["choice"] for row in decided]
    assert [row["response"] for row in rows if row["model"] == "decider"] == [*given, None]
    expected = f1_score([row["label"] for row in decided] + ["unheard of"], [*given, ""], average="macro")
    assert scores["decider", "macro_f1"]["value"] == pytest.approx(expected)
    assert scores["decider", "accuracy"]["rows"] == scores["run", "accuracy"]["rows"] == 41
    assert "counted as wrong" in outcome.err and "40 rows also in the training data of decider" in outcome.err


def test_metrics_of_ones_own(project, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl.txt.jsonl", [{"prompt": "abc", "answer": "cxx", "extra": "12"}] * 2)
    _, scores, _ = evaluate(
        project, tmp_path / "out", "run", "--input", path, "--metrics", "mine:of_a_sample", "mine:of_texts"
    )
    assert [own["value"] for own in scores.values()] == [5, 1]
    stagelm("evaluate", "run", "--input", path, "--metrics=mine:failing", cwd=project).refused(
        "jsonl:1", "ZeroDivision"
    )
    stagelm("evaluate", "run", "--input", path, "--metrics=final_number", cwd=project).refused(
        "no row that final_number"
    )


def test_plain_text_gets_its_loss(project, tmp_path):
    (tmp_path / "plain.txt").write_text("abc cba\n" * 20)
    _, scores, _ = evaluate(project, tmp_path, "run", "--input", tmp_path / "plain.txt")
    tested = stagelm("test", "run", "--data.test", tmp_path / "plain.txt", cwd=project).ok().out
    assert list(scores) == [("run", "loss")] and f"test/loss: {scores['run', 'loss']['value']:.4f}" in tested


@pytest.mark.slow
def test_a_metric_of_generated_answers_picks_the_best_checkpoint_under_any_strategy(tmp_path):
    project = staged_project(tmp_path).parent
    (project / "mine.py").write_text(METRIC)
    fit = ["fit", "--config=config.yaml", "--best_checkpoint.monitor=valid/chrf", "--trainer.max_epochs=2"]
    fit += ["--score_answers.metrics=[accuracy, mine:of_a_sample]", "--data.stages=[{train: first.jsonl, lr: 3.0e-2}]"]
    fit += ["--trainer.callbacks+={class_path: BestCheckpoint, init_args: {monitor: valid/chrf, mode: max}}"]
    fit += ["--trainer.callbacks.min_examples=5"]
    stagelm(*fit, cwd=project).ok()
    stagelm(*fit, "--run_dir=fsdp", "--trainer.devices=2", "--trainer.strategy=fsdp", cwd=project, ranks=2).ok()
    alone, sharded = curves(project / "run"), curves(project / "fsdp")
    for tag in ("valid/chrf", "valid/answer_accuracy", "valid/mine:of_a_sample"):
        assert len(alone[tag]) == 2 and alone[tag] == sharded[tag]
    step, best = max(reversed(alone["valid/chrf"]), key=lambda point: point[1])
    assert best > 0 and checkpoint(project / "run", "stage1-best")["global_step"] == step
