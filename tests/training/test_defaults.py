"""The settings that follow from the base and the data."""

import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import largest_difference, pairs, result_weights, write_jsonl
from support.projects import lora_project

from stagelm import Run
from stagelm.jobs import trainer
from stagelm.training import defaults
from stagelm.training.defaults import Profile, Schedule

TINY = ["fit", "--config=tiny", "--data.train=rows.jsonl", "--trainer.precision=32-true", "--verdict.rows=0"]


def test_a_narrower_base_learns_faster_and_all_weights_slower():
    data = Profile(1000, 50_000)
    rates = [defaults.for_decoder(data, width, 30, 1).lr for width in (576, 2000, 4096)]
    assert rates == [1.3e-3, 5e-4, 2.9e-4] and defaults.for_decoder(data, 2000, 30, None).lr == 5e-5


def test_the_epochs_follow_from_the_answers_and_the_depth():
    kinds = [{"is_rewording": True}, {}, {"is_regular": True}]
    deep, shallow = ([defaults.for_decoder(Profile(200, 1, **kind), 768, n, 1) for kind in kinds] for n in (30, 6))
    assert [schedule.epochs for schedule in deep + shallow] == [1, 2, 12, 2, 4, 12]
    assert (deep[0].lr, shallow[0].lr) == (1.1e-3, 2.1e-3)


def test_a_summary_is_told_from_a_translation_and_from_code():
    prompt = ["The council voted on Monday to close the older bridge until its repairs have ended."]
    answers = [
        "The council will close the bridge.",
        "Der Rat sperrt die alte Brücke.",
        "close(bridge, until=repairs[-1])",
    ]
    assert [defaults.are_rewordings(prompt, [answer]) for answer in answers] == [True, False, False]
    assert not defaults.are_rewordings([], [])


def test_preferences_move_a_trained_adapter_gently():
    new, trained = (defaults.for_preferences(Profile(1000, 50_000), 576, 1, has).lr for has in (False, True))
    assert (new, trained) == (1.3e-3, 2.6e-4)


def test_answers_of_one_form_are_told_from_free_text(pytestconfig):
    draw = random.Random(0)
    orders = [
        json.dumps({"intent": draw.choice(["book", "rate"]), "slots": {"count": draw.randrange(99)}}) for _ in range(99)
    ]
    prose = (pytestconfig.rootpath / "docs/data.md").read_text().splitlines()
    assert defaults.are_regular(orders) and not defaults.are_regular(prose) and not defaults.are_regular([])


@given(st.integers(1, 10**8), st.integers(1, 2000), st.none() | st.integers(1, 200), st.none() | st.integers(1, 9))
def test_any_data_gets_a_model_that_can_be_built(rows, length, half_width, heads):
    data, width = Profile(rows, rows * length), half_width and 2 * half_width * (heads or 1)
    shape = defaults.new_model_shape(data, width, None, heads, None)
    assert shape["hidden_size"] % (2 * shape["num_heads"]) == 0 and min(shape.values()) >= 1
    assert (shape["hidden_size"], shape["num_heads"]) == (width or shape["hidden_size"], heads or shape["num_heads"])
    larger = defaults.new_model_shape(Profile(10 * rows, 10 * rows * length), width, None, heads, None)
    assert larger["hidden_size"] >= shape["hidden_size"]


def test_they_are_said_and_stored_and_a_resumed_run_keeps_them(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "rows.jsonl", pairs(20))
    monkeypatch.setattr(defaults, "for_new_model", lambda *_: Schedule(2, 3e-3, 8))
    said = stagelm(*TINY, "--run_dir=whole", cwd=tmp_path).ok().err
    stagelm(*TINY, "--run_dir=stopped", "--trainer.max_steps=4", cwd=tmp_path).ok()
    [line] = (line for line in said.splitlines() if line.startswith("Suited to"))
    config = Run(tmp_path / "whole").config
    for name in ("data.epochs", "data.lr", "data.batch_size", "model.hidden_size", "model.vocab_size"):
        assert f"{name} {config[name]}" in line
    assert (config["data.epochs"], config["data.lr"], config["data.batch_size"]) == (2, 3e-3, 8)
    monkeypatch.setattr(defaults, "for_new_model", lambda *_: Schedule(9, 0.5, 3))
    monkeypatch.setattr(defaults, "_HEAD_SIZE", 8)
    stagelm(*TINY, "--run_dir=stopped", cwd=tmp_path).ok()
    stagelm("fit", "--config=whole/config.yaml", "--run_dir=again", cwd=tmp_path).ok()
    for name in ("stopped", "again"):
        assert largest_difference(result_weights(tmp_path / name), result_weights(tmp_path / "whole")) == 0


def test_common_words_become_tokens_and_digits_stay_apart(tmp_path):
    from stagelm.encoding.storage import load_tokenizer

    sums = [{"prompt": f"{a}+{b}", "answer": str(a + b)} for a in range(10, 30) for b in range(10, 30)]
    words = [{"prompt": f"jump twice {i}", "answer": "jump jump"} for i in range(200)]
    for name, rows, text, most in (("sums", sums, "12+25", 5), ("words", words, "jump jump", 2)):
        write_jsonl(tmp_path / "rows.jsonl", rows)
        stagelm(*TINY, f"--run_dir={name}", "--trainer.max_steps=1", cwd=tmp_path).ok()
        assert len(load_tokenizer(tmp_path / name / "model").tokenize(text)) == most


def test_a_base_is_held_in_int8_where_that_is_faster_unless_a_precision_is_asked_for(tmp_path, monkeypatch):
    flags = ["fit", "--config=lora", "--model.base=runs/tiny", "--data.train=train.jsonl", "--trainer.max_steps=1"]

    def dtype(name, *more):
        stagelm(*flags, f"--run_dir={name}", *more, cwd=tmp_path).ok()
        return Run(tmp_path / name).config["model.dtype"]

    lora_project(tmp_path)
    assert dtype("narrow") == "auto"
    monkeypatch.setattr(trainer, "_NARROWEST_IN_INT8", 1)
    monkeypatch.setattr(trainer.int8, "input_type", lambda _: torch.int8)
    assert dtype("fast") == "int8" and dtype("narrow") == "auto"
    assert dtype("asked", "--trainer.precision=32-true") == dtype("full", "--model.lora_rank=0") == "auto"
    monkeypatch.setattr(trainer.int8, "input_type", lambda _: None)
    assert dtype("slow") == "auto" and dtype("fast") == "int8"


@pytest.mark.parametrize(("old", "new"), [("scan-fast", "scan"), ("shakespeare-long", "shakespeare")])
def test_a_renamed_recipe_names_its_successor(tmp_path, old, new):
    stagelm("fit", f"--config={old}", cwd=tmp_path).refused(f"is now called {new}.")
