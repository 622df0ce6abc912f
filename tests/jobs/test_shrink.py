"""`shrink` gives an ordinary run that is smaller and holds its score, or says that there is none."""

import json
import random
import shutil
from unittest.mock import Mock

import pytest
from support.browser import browser, click_point
from support.command import stagelm as command
from support.data import write_jsonl
from support.encoders import save_encoder
from transformers import AutoModelForCausalLM

import stagelm
from stagelm import StagelmError
from stagelm.decisions import Predictor
from stagelm.jobs.shrink.classifiers import ClassifierTeaching
from stagelm.jobs.shrink.language_models import LanguageTeaching
from stagelm.jobs.shrink.rows import Rows

LETTERS = {"a": "abcd", "k": "klmn", "x": "wxyz"}


def rows(count, seed):
    draw = random.Random(seed)
    return [{"ticket": " ".join(draw.choices(LETTERS[own], k=12)), "team": own} for own in "akx" * (count // 3)]


@pytest.fixture(autouse=True)
def _few_epochs(monkeypatch):
    monkeypatch.setattr(ClassifierTeaching, "most_epochs", 2)
    monkeypatch.setattr(LanguageTeaching, "most_epochs", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrink")
    data = {"train": write_jsonl(folder / "train.jsonl", rows(120, 0)), "text_key": "ticket", "label_key": "team"}
    model, data = {"base": save_encoder(folder / "base")}, data | {"epochs": 1, "holdout": 0.25}
    stagelm.fit("classifier", model=model, data=data, run_dir=folder / "run", verdict={"rows": 0})
    return folder


def test_a_classifier_becomes_an_ordinary_smaller_run(folder, monkeypatch):
    (folder / "more.txt").write_text("a b a\nk l k\n")
    flags = ["shrink", "run", "--output=small", "--max_drop=0.05", "--unlabelled=more.txt"]
    table = command(*flags, cwd=folder).ok().out
    original, *_, best = json.loads((folder / "small/candidates.json").read_text())
    assert (best["layers"], best["holds"], best["rows"]) == (1, True, 30) and "yes, the smallest" in table
    assert best["parameters"] < original["parameters"]
    assert command(*flags, cwd=folder).ok().out == table
    small = shutil.copytree(folder / "small", folder / "elsewhere/small")
    [score] = stagelm.evaluate(small, [*rows(60, 1), *rows(3, 0)], metrics="accuracy").scores
    assert score["value"] > 0.75 and score["in_training_data"] == 3
    assert stagelm.validate(small).metrics["valid/accuracy"] == pytest.approx(best["score"])
    with browser() as opened:
        page = opened(folder / "small/report.html")
        click_point(page, "accuracy by parameters", ".point")
        assert page.inner_text("#count") == "1 to 1 of 1 model" and not page.problems


def test_the_student_of_a_run_without_held_out_rows_is_calibrated_on_those_given(folder, tmp_path):
    data = {"train": rows(30, 0), "text_key": "ticket", "label_key": "team", "multi_label": True}
    settings = {"run_dir": tmp_path / "run", "verdict": {"rows": 0}, "calibration_folds": 0}
    run = stagelm.fit("classifier", model={"base": str(folder / "base")}, data=data, **settings)
    small = stagelm.shrink(run, output=tmp_path / "small", valid=rows(30, 1), max_drop=0.99)
    assert Predictor(small).decide(["a b"])[0]["a"]["out_of_scope"] is not None
    assert "pruned from ./run" in (small.model / "README.md").read_text()


def test_a_run_on_all_its_rows_is_trained_again_and_a_stopped_search_goes_on(folder, tmp_path, monkeypatch):
    data = {"train": rows(102, 0), "text_key": "ticket", "label_key": "team", "epochs": 1}
    settings = {"run_dir": tmp_path / "run", "verdict": {"rows": 0}, "calibration_folds": 2}
    run = stagelm.fit("classifier", model={"base": str(folder / "base")}, data=data, **settings)
    weights = (run.model / "model.safetensors").read_bytes()
    with pytest.raises(StagelmError, match="training it again"):
        stagelm.shrink(run, output=tmp_path / "small", budget=0)
    assert not (tmp_path / "small").exists()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ClassifierTeaching, "_finish", Mock(side_effect=KeyboardInterrupt))
        stagelm.shrink(run, output=tmp_path / "small", max_drop=0.99)
    small = stagelm.shrink(run, output=tmp_path / "small", max_drop=0.99)
    teacher, *_, best = small.candidates
    assert teacher.name == "the run trained again" and 20 <= best.rows <= 21 and best.holds
    assert stagelm.validate(small).metrics["valid/accuracy"] == pytest.approx(best.score)
    assert (run.model / "model.safetensors").read_bytes() == weights
    assert stagelm.shrink(run, output=tmp_path / "small", max_drop=0.99).candidates == small.candidates


@pytest.mark.parametrize(
    ("trained", "held_out", "anew"),
    [(1140, 60, True), (200, 0, True), (90, 5, False), (400, 100, False), (9000, 200, False)],
)
def test_few_held_out_rows_are_not_chosen_on_where_more_can_be_had(trained, held_out, anew):
    assert Rows([None] * trained, [None] * held_out, []).must_be_split_anew is anew


def test_what_it_cannot_do_is_refused_at_once(folder):
    for settings, words in [
        ({"budget": 0}, "budget is too small"),
        ({"valid": rows(120, 0)[:15]}, "--valid FILE"),
        ({"max_drop": 2}, "one point is 0.01"),
        ({"output": folder / "base"}, "exists already"),
    ]:
        with pytest.raises(StagelmError, match=words):
            stagelm.shrink(folder / "run", **{"output": folder / "none"} | settings)


def test_a_language_model_loses_width_but_keeps_the_layers_that_it_needs(trained, tmp_path):
    settings = {"valid": trained / "test.jsonl", "unlabelled": [{"prompt": "abc"}], "max_drop": 0.05}
    small = stagelm.shrink(trained / "run", output=tmp_path / "small", **settings)
    shapes = [(one.layers, one.mlp_width, one.holds) for one in small.candidates]
    assert shapes == [(2, 96, True), (2, 64, True), (1, 64, False)]
    assert AutoModelForCausalLM.from_pretrained(small.model).num_parameters() == small.candidates[1].parameters


def test_if_nothing_smaller_holds_there_is_no_run(folder, tmp_path, monkeypatch):
    def trained_on_wrong_labels(self, pruned, work, *_):
        data = {"train": [row | {"team": "kxa"["akx".index(row["team"])]} for row in rows(60, 0)]}
        data |= {"text_key": "ticket", "label_key": "team", "epochs": 1, "holdout": 0}
        settings = {"run_dir": work / "run", "verdict": {"rows": 0}, "calibration_folds": 0}
        return stagelm.fit("classifier", model={"base": str(folder / "base")}, data=data, **settings)

    monkeypatch.setattr(ClassifierTeaching, "train", trained_on_wrong_labels)
    with pytest.raises(StagelmError, match="No smaller model that was tried holds the run's"):
        stagelm.shrink(folder / "run", output=tmp_path / "small")
    assert (tmp_path / "small/report.html").exists() and not (tmp_path / "small/model").exists()
