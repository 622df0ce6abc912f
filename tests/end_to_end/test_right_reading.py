"""With no setting changed, a file teaches what it means; or the run stops, with a hint that works."""

import json
import random
from pathlib import Path

import pytest
import yaml
from support.command import stagelm
from support.data import TINY, history, read_jsonl, write_config, write_jsonl
from support.encoders import save_encoder
from support.examples import inspected, save_tokenizer
from support.hints import hints_in, with_hint
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from stagelm import StagelmError
from stagelm.decisions import Predictor
from stagelm.generation import loop

CASES = Path(__file__).parents[1] / "cases"
END = "<|im_end|>"
QUICK = ["--sample_answers.count=0", "--trainer.precision=32-true", "--trainer.logger=false", "--run_dir=run"]
SMALL = [f"--model.{name}={value}" for name, value in TINY.items()]
PASSAGE = "The Orla ferry sails on every day of the week."


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("reading") / "chatml")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    base = save_encoder(tmp_path_factory.mktemp("encoder"))
    return ["fit", "--config=classifier", f"--model.base={base}", "--data.epochs=1", *QUICK]


def label_rows(folder):
    return json.loads((folder / "run/model/stagelm.json").read_text())["decider"]["label_rows"]


def fit_toy(folder, rows, *flags, **data):
    write_config(folder / "c.yaml", TINY, {"train": write_jsonl(folder / "t.jsonl", rows), "epochs": 1} | data)
    return stagelm("fit", "--config=c.yaml", *QUICK, *flags, cwd=folder)


# Lengths

PROBLEMS = [
    {"question": f"Ansa has {i} crates of fish, and sells some at the pier. " * 3 + "How many?", "answer": "Few. " * 30}
    for i in range(12)
]


def test_max_length_follows_from_the_data_and_is_stored(tmp_path):
    fit = ["fit", "--config=tiny", *SMALL, "--data.train", write_jsonl(tmp_path / "t.jsonl", PROBLEMS), *QUICK]
    err = stagelm(*fit, "--trainer.max_steps=1", cwd=tmp_path).ok().err
    assert not (tmp_path / "run/skipped.jsonl").read_text() and "Ansa has" in err
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"]["init_args"]["max_length"] == 512
    assert "Resuming from" in stagelm(*fit, "--trainer.max_steps=2", cwd=tmp_path).ok().err


def test_under_the_users_limit_no_row_loses_its_question(tmp_path):
    refusal = fit_toy(tmp_path, PROBLEMS, max_length=128).refused("t.jsonl:1", "max_length 128")
    fit_toy(tmp_path, PROBLEMS, *hints_in(refusal)[0], max_length=128).ok()
    assert not (tmp_path / "run/skipped.jsonl").read_text()


def test_the_long_part_is_cut_and_the_question_stays(chatml, tmp_path):
    long = "Begin. " + "More words. " * 50
    rows = [
        {"instruction": "Sum it up.", "input": long, "output": "a"},
        {"context": long, "question": "Why?", "answer": "a"},
    ]
    first, second = inspected(write_jsonl(tmp_path / "t.jsonl", rows), chatml, "--max_length=80").texts
    assert "Sum it up.\n\nBegin. More" in first and "Begin. More" in second and f"\n\nWhy?{END}" in second


def test_generate_keeps_the_instruction_of_a_long_input(tmp_path, monkeypatch):
    fit_toy(tmp_path, [{"prompt": "q", "answer": "a"}], max_length=64, holdout=0).ok()
    prompts, complete = [], loop.complete
    monkeypatch.setattr(
        loop, "complete", lambda m, asked, *a, **k: prompts.extend(asked) or complete(m, asked, *a, **k)
    )
    write_jsonl(tmp_path / "in.jsonl", [{"instruction": "Sum it up.", "input": "word " * 99}])
    stagelm("generate", "run", "--input=in.jsonl", "--max_new_tokens=2", cwd=tmp_path).ok()
    stagelm("generate", "run", "--prompt", "Sum it up.\n\n" + "word " * 99, "--max_new_tokens=2", cwd=tmp_path).ok()
    decode = AutoTokenizer.from_pretrained(tmp_path / "run/model").decode
    assert ["Sum it up.\n\nword" in decode(request.prompt) for request in prompts] == [True, True]


# Held-out rows and overlap


def test_small_data_is_all_trained_on(tmp_path):
    fit_toy(tmp_path, [{"prompt": f"Who keeps light {i}?", "answer": f"Keeper {i}"} for i in range(40)]).ok()
    assert history(tmp_path / "run")[0]["examples"] == 40


def test_twins_are_held_out_together(tmp_path):
    rows = []
    for i in range(100):
        turns = [{"role": "user", "content": f"Pier {i} ?"}, {"role": "assistant", "content": "a"}]
        rows += [
            {"prompt": f"pier {i}?", "answer": "a"},
            {"question": f"PIER  {i}?", "answer": "a"},
            {"messages": turns},
        ]
    for seed in (1, 2, 3):
        err = fit_toy(tmp_path, rows, f"--seed_everything={seed}", f"--run_dir={seed}", holdout=0.07).ok().err
        assert "training data also has" not in err and history(tmp_path / str(seed))[0]["examples"] % 3 == 0
    again = stagelm("validate", "1", cwd=tmp_path).ok().out
    assert "also in the training data: 0" in again


def test_rows_that_were_trained_on_are_counted_through_the_chain_of_bases(tmp_path):
    first, second = ([{"prompt": f"{name} {i}", "answer": "a"} for i in range(4)] for name in ("first", "second"))
    test = write_jsonl(
        tmp_path / "test.jsonl", [first[0] | {"prompt": "FIRST 0"}, *second[:2], {"prompt": "new", "answer": "a"}]
    )
    fitted = fit_toy(tmp_path, first, test=test, valid=test).ok()
    assert "also has 1 validation row" in fitted.err and "also in the training data: 1," in fitted.out
    more = ["--model.base=run", "--data.train", write_jsonl(tmp_path / "2.jsonl", second), "--data.test", test]
    assert "training data: 3," in stagelm("fit", "--config=lora", *more, *QUICK, "--run_dir=top", cwd=tmp_path).ok().out
    assert "training data: 3," in stagelm("test", "top", cwd=tmp_path).ok().out
    stagelm("export", "top", "--format=merged", "--output=merged", cwd=tmp_path).ok()
    stagelm("evaluate", "top", "merged", "--input", test, "--metrics=loss", "--output=eval", cwd=tmp_path).ok()
    rows = read_jsonl((tmp_path / "eval/rows.jsonl").read_text())
    assert [row["in_training_data"] for row in rows] == [True, True, True, False, None, None, None, None]
    assert [score["in_training_data"] for score in json.loads((tmp_path / "eval/scores.json").read_text())] == [3, None]


# Columns


def test_a_passage_and_a_title_reach_the_model(chatml, tmp_path):
    rows = [{"id": 7, "title": "Ferries", "question": "When?", "passage": PASSAGE, "answer": "Daily"}]
    found = inspected(write_jsonl(tmp_path / "t.jsonl", rows), chatml)
    assert f"user\nFerries\n\n{PASSAGE}\n\nWhen?{END}" in found.texts[0] and "keys not used: id\n" in found.report


def test_prose_that_is_left_unexplained_stops_fit_and_evaluate(tmp_path):
    rows = [{"question": "When?", "timetable": PASSAGE, "answer": "Daily"}]
    refusal = fit_toy(tmp_path, rows).refused('"timetable"')
    assert f"{PASSAGE}\\n\\nWhen?" in fit_toy(tmp_path, rows, *hints_in(refusal)[0]).ok().err
    stagelm("evaluate", "run", "--input=t.jsonl", "--metrics=loss", cwd=tmp_path).ok()
    write_jsonl(tmp_path / "other.jsonl", [{"question": "When?", "notice": PASSAGE, "answer": "Daily"}])
    with_hint("evaluate", "run", "--input=other.jsonl", "--metrics=loss", "--output=eval", cwd=tmp_path)
    assert read_jsonl((tmp_path / "eval/rows.jsonl").read_text())[0]["prompt"] == f"{PASSAGE}\n\nWhen?"


def test_the_hint_for_a_list_of_sentences_keeps_them_all(chatml, tmp_path):
    path = write_jsonl(tmp_path / "t.jsonl", [{"source": ["It is one here.", "It is two here."], "target": "Both."}])
    named = ["--prompt_key=source"]
    [hint] = hints_in(stagelm("inspect", path, "--tokenizer", chatml, *named, cwd=tmp_path))
    assert "{source}" in hint and "It is one here.\nIt is two here." in inspected(path, chatml, *named, *hint).texts[0]


def test_the_index_of_an_option_is_learned_as_its_letter(chatml):
    assert inspected(CASES / "choice-index-answer.jsonl", chatml).learned == [["B" + END], ["B" + END], ["C" + END]]


def test_a_word_and_its_tag_on_each_line_are_not_learned_as_a_document(chatml, tmp_path):
    (tmp_path / "ner.txt").write_text("Ansa B-PER\nsails O\nto O\nOrla B-LOC\n\nIt O\nrains O\n")
    [hint] = hints_in(stagelm("inspect", "ner.txt", "--tokenizer", chatml, cwd=tmp_path).refused("CoNLL"))
    assert inspected(tmp_path / "ner.txt", chatml, *hint).learned[0][0].startswith("Ansa B-PER\n")


def test_test_counts_the_best_of_several_references(tmp_path):
    test = write_jsonl(tmp_path / "test.jsonl", [{"question": "q", "answers": ["the post", "mail"]}])
    out = fit_toy(tmp_path, [{"prompt": "q", "answer": "mail"}], test=test, epochs=40, lr=0.02, holdout=0).ok().out
    assert "exact_match: 100.00%" in out


def test_an_expected_answer_that_max_length_cuts_is_still_scored_whole(tmp_path):
    rows = [{"prompt": "q", "answer": "mail"}]
    fit_toy(tmp_path, rows, epochs=40, lr=0.02).ok()
    assert (
        "exact_match: 100.00%"
        in stagelm("test", "run", "--data.test=t.jsonl", "--data.max_length=6", cwd=tmp_path).ok().out
    )


# Classifiers


def test_both_texts_of_a_pair_reach_the_classifier(classifier, tmp_path):
    stagelm(*classifier, "--data.train", CASES / "classifier-second-text.jsonl", cwd=tmp_path).ok()
    first, second = Predictor(tmp_path / "run").decide([{"question": "is it", "passage": p} for p in ("yes", "never")])
    assert first["label"]["probabilities"] != second["label"]["probabilities"]
    for row in ({"question": "is it"}, {"title": "is it", "description": "yes"}):
        with pytest.raises(StagelmError, match="though the model was trained on"):
            Predictor(tmp_path / "run").decide([row])


@pytest.mark.parametrize(
    ("case", "flags", "expected"),
    [
        ("multi-hot.jsonl", ["--data.multi_label=true"], {"0": 3, "1": 4, "2": 3}),
        (
            "multi-hot.jsonl",
            ["--data.multi_label=true", "--data.options=[pay,post,item]"],
            {"pay": 3, "post": 4, "item": 3},
        ),
        ("missing-label.csv", [], {"billing": 4, "shipping": 4}),
        ("label-spellings.csv", [], {"billing": 4, "shipping": 4}),
        ("joined-labels.csv", ["--data.multi_label=true"], {"billing": 5, "shipping": 5}),
    ],
)
def test_labels_are_read_as_they_are_meant(classifier, tmp_path, case, flags, expected):
    stagelm(*classifier, "--data.train", CASES / f"classifier-{case}", *flags, cwd=tmp_path).ok()
    assert label_rows(tmp_path) == expected


@pytest.mark.parametrize(
    ("case", "number", "expected"),
    [("joined-labels.csv", 0, {"billing", "shipping"}), ("labels-column.csv", 1, {"positive", "negative"})],
)
def test_labels_that_are_in_doubt_stop_the_run(classifier, tmp_path, case, number, expected):
    with_hint(*classifier, "--data.train", CASES / f"classifier-{case}", cwd=tmp_path, number=number)
    assert set(label_rows(tmp_path)) == expected


def test_label_studios_export_gives_the_text_and_the_chosen_label(classifier, tmp_path):
    err = stagelm(*classifier, "--data.train", CASES / "classifier-nested-export.json", cwd=tmp_path).ok().err
    assert set(label_rows(tmp_path)) == {"billing", "shipping"} and "charged twice for the kettle  ->  billing" in err


def test_labels_that_pandas_made_floats_are_scored_against_whole_numbers(classifier, tmp_path):
    stagelm(*classifier, "--data.train", CASES / "classifier-float-train.csv", cwd=tmp_path).ok()
    stagelm("evaluate", "run", "--input", CASES / "classifier-float-test.csv", "--output=eval", cwd=tmp_path).ok()
    rows = read_jsonl((tmp_path / "eval/rows.jsonl").read_text())
    assert len(rows) == 4 and all(row["response"] in ("0.0", "1.0") for row in rows)


def test_a_named_base_that_cannot_read_the_script_is_refused(classifier, tmp_path):
    stagelm(*classifier, "--data.train", CASES / "classifier-unknown-script.csv", cwd=tmp_path).refused("multilingual")


def test_the_recipe_takes_a_base_that_reads_the_script(tmp_path, monkeypatch):
    from stagelm.decisions import scripts

    path = CASES / "classifier-unknown-script.csv"
    thai = save_encoder(tmp_path / "thai", letters=set(path.read_text("utf-8")))
    monkeypatch.setattr(scripts, "MULTILINGUAL", thai)
    stagelm("fit", "--config=classifier", "--data.train", path, "--data.epochs=1", *QUICK, cwd=tmp_path).ok()
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["init_args"]["base"] == thai
    assert (
        "has finished"
        in stagelm("fit", "--config=classifier", "--data.train", path, "--data.epochs=1", *QUICK, cwd=tmp_path).ok().err
    )


def test_fasttext_lines_and_a_folder_for_each_class_are_tables(classifier, tmp_path):
    texts = {"pay": ["charged twice", "wrong total"], "post": ["lost parcel"]}
    (tmp_path / "lines.txt").write_text("".join(f"__label__{k} {text}\n" for k in texts for text in texts[k]))
    for label, text in ((name, said) for name in texts for said in texts[name]):
        (tmp_path / "classes" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "classes" / label / f"{text[:4]}.txt").write_text(text)
    for name in ("lines.txt", "classes"):
        (folder := tmp_path / f"of-{name}").mkdir()
        assert "  ->  p" in stagelm(*classifier, "--data.train", tmp_path / name, cwd=folder).ok().err
        assert label_rows(folder) == {"pay": 2, "post": 1}
        stagelm("evaluate", "run", "--input", tmp_path / name, cwd=folder).ok()


def test_a_classifier_is_not_continued_without_its_old_labels(classifier, tmp_path):
    stagelm(*classifier, "--data.train", CASES / "classifier-missing-label.csv", "--run_dir=first", cwd=tmp_path).ok()
    (tmp_path / "more.csv").write_text("text,label\nthe lid is cracked,faults\nit leaks,faults\n")
    with_hint(*classifier, "--model.base=first", "--data.train=more.csv", cwd=tmp_path)
    assert label_rows(tmp_path) == {"billing": 4, "shipping": 4, "faults": 2}


def test_fitting_a_head_never_holds_a_logit_for_each_row_and_class(classifier, tmp_path):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, Tensor) else 0)
            return result

    draw = random.Random(0)
    rows = [{"text": "".join(draw.choices("abcdefgh", k=4)), "label": str(i % 1500)} for i in range(3000)]
    with Largest() as largest:
        flags = ["--data.train", write_jsonl(tmp_path / "t.jsonl", rows), "--trainer.max_steps=1", "--data.holdout=0"]
        stagelm(*classifier, *flags, "--calibration_folds=0", cwd=tmp_path).ok()
    assert largest.size < 3000 * 1500 / 2


# Preferences


@pytest.mark.parametrize(
    ("case", "prompt", "chosen", "rejected"),
    [
        ("messages-as-json-text", "When does the Orla ferry leave?", "At nine sharp.", "Whenever."),
        (
            "implicit-prompt",
            "Question: When does the Orla ferry leave?\nAnswer:",
            "The ferry leaves at nine.",
            "The ferry leaves at midnight.",
        ),
        ("implicit-no-spaces", "質問: フェリーは何時に出ますか。回答:", "九時に出ます。", "知りません。"),
        ("whole-texts-rendered", "When does the Orla ferry leave?", "At nine.", "Whenever."),
        (
            "prompt-in-other-column",
            "A guest says the shower is cold.",
            "I am sorry, a plumber is on the way.",
            "I am busy, try later.",
        ),
    ],
)
def test_a_pair_has_its_prompt_once_and_its_answers_whole(chatml, case, prompt, chosen, rejected):
    path = CASES / f"dpo-{case}.jsonl"
    hint = hints_in(stagelm("inspect", path, "--tokenizer", chatml, cwd=CASES))[0] if "other" in case else []
    found = inspected(path, chatml, *hint)
    assert len(found.texts) == 6 and found.learned[:2] == [[chosen + END], [rejected + END]]
    assert (
        found.texts[0].removeprefix("<s>") == f"<|im_start|>user\n{prompt}{END}\n<|im_start|>assistant\n{chosen}{END}"
    )


def test_kto_needs_both_verdicts(trained, tmp_path):
    flags = ["--model.loss=kto", "--model.base", trained / "run", "--data.train", CASES / "kto-one-verdict.jsonl"]
    stagelm("fit", "--config=dpo", *flags, *QUICK, "--data.max_length=32", cwd=tmp_path).refused(
        "4 answers that are labelled true, and 0"
    )
