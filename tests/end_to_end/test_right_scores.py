"""With no setting changed, scores and answers are the right ones. A toy knows its answers by heart."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from support.command import stagelm
from support.data import read_jsonl, write_config, write_jsonl
from transformers import AutoTokenizer

from stagelm.generation import Generator

CASES = Path(__file__).parents[1] / "cases"
TOY = {"tokenizer": "bpe", "hidden_size": 64, "num_layers": 2, "num_heads": 2, "intermediate_size": 128}
QUICK = ["--sample_answers.count=0", "--trainer.precision=32-true", "--trainer.logger=false"]
QUICK += ["--trainer.enable_checkpointing=false"]
NUMBERS = [
    ("2 million", "2 billion", 0),
    ("5", "5k", 0),
    ("5", "–5", 0),
    ("0.5", "2 1/2", 0),
    ("2000000", "2 million", 1),
    ("1000", "1 000", 1),
    ("12", "12 cm^2", 1),
]
STOPS = "1. Orla\n2. Tarn\n3. Vell"
KNOWN = {f"Say {said}": said for _, said, _ in NUMBERS} | {"List the stops.": STOPS, "1²": "x²", "12": "x2"}
KNOWN |= {"Book in words.": 'Sure: {"pier": 2}. Bye!'}


def fit(folder, rows, epochs):
    write_jsonl(folder / "train.jsonl", rows)
    data = {"train": "train.jsonl", "max_length": 128, "epochs": epochs, "lr": 5e-3, "holdout": 0}
    stagelm("fit", "--config", write_config(folder / "toy.yaml", TOY, data), *QUICK, cwd=folder).ok()
    return folder / "run"


def case(name):
    return read_jsonl((CASES / f"{name}.jsonl").read_text(encoding="utf-8"))


def evaluate(models, rows, **options):
    """Through the command. Returns each metric's value, and the rows."""
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), [f"--{flag}={value}" for flag, value in options.items()]
        path = write_jsonl(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        models = models if isinstance(models, list) else [models]
        stagelm("evaluate", *models, "--input", path, "--output=out", *flags, cwd=folder).ok()
        scores, rows = ((folder / "out" / file).read_text(encoding="utf-8") for file in ("scores.json", "rows.jsonl"))
    return SimpleNamespace(scores={s["metric"]: s["value"] for s in json.loads(scores)}, rows=read_jsonl(rows))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    rows = [row for name in ("references", "fenced-json", "decimal-comma") for row in case(f"eval-{name}-train")]
    known = KNOWN | {row.get("question") or row["prompt"]: row["answer"] for row in rows}
    return fit(tmp_path_factory.mktemp("toy"), [{"prompt": p, "answer": a} for p, a in known.items()], 200)


@pytest.fixture(scope="module")
def clerk(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("clerk"), case("export-system-prompt"), 100)


def test_the_best_of_several_references_counts_in_every_metric(toy, tmp_path):
    (tmp_path / "mine.py").write_text("def same(response, expected): return response == expected")
    flags = ["--input", CASES / "eval-references-test.jsonl", "--output=out", "--metrics"]
    stagelm("evaluate", toy, *flags, "loss", "exact_match", "chrf", "macro_f1", "mine:same", cwd=tmp_path).ok()
    loss, *others = (score["value"] for score in json.loads((tmp_path / "out/scores.json").read_text()))
    assert others == [1, 1, 1, 1]
    assert loss == pytest.approx(evaluate(toy, case("eval-references-train"), metrics="loss").scores["loss"], abs=1e-4)


def test_right_json_in_a_fence_or_a_sentence_has_the_right_fields(toy):
    scores = evaluate(toy, [*case("eval-fenced-json-test"), {"prompt": "Book in words.", "answer": {"pier": 2}}]).scores
    assert (scores["field_f1"], scores["json"]) == (1, 0)


def test_a_decimal_comma_is_part_of_its_number(toy):
    rows = evaluate(toy, CASES / "eval-decimal-comma-test.jsonl", metrics="final_number").rows
    assert [row["right"] for row in rows[:3]] == [False, False, True]


def test_final_number_reads_scales_signs_fractions_and_units(toy):
    rows = [{"prompt": f"Say {said}", "answer": label} for label, said, _ in NUMBERS]
    rows = evaluate(toy, rows, metrics="final_number").rows
    assert [(row["expected"], row["response"], row["scores"]["final_number"]) for row in rows] == NUMBERS


def test_on_pairs_the_response_is_what_the_model_wrote(toy):
    pairs = [
        ("Say 5k", "5k", "no"),
        ("Say 5k", "no", "5k"),
        ("List the stops.", "1. Orla\n2. Tarn", "none of them at all"),
    ]
    result = evaluate(toy, [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs])
    assert [row["response"] for row in result.rows] == ["5k", "5k", STOPS]
    assert [row["preferred"] for row in result.rows] == ["chosen", "rejected", "chosen"]
    assert result.scores["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "answers", [("17:45", "15:36"), ("2024-03-05", "2025-01-31"), ("$4.50", "9 €"), ("A-104", "B-7731")]
)
def test_times_dates_amounts_and_ids_are_not_classes(toy, answers):
    scores = evaluate(
        toy, [{"prompt": f"Say {i}", "answer": answers[i % 2]} for i in range(6)], max_new_tokens=2
    ).scores
    assert "exact_match" in scores and not {"accuracy", "macro_f1"} & scores.keys()


def test_free_text_gets_no_exact_match_and_no_verdict(toy, tmp_path):
    answers = ["The ferry calls at Orla, and then at Tarn.", "It spends each winter in the bay."]
    rows = [{"prompt": f"Say {i}", "answer": answer} for i, answer in enumerate(answers)]
    result = evaluate(toy, path := write_jsonl(tmp_path / "free.jsonl", rows))
    assert list(result.scores) == ["loss", "chrf", "repetition"] and [row["right"] for row in result.rows] == [
        None,
        None,
    ]
    tested = stagelm("test", toy, "--data.test", path, cwd=toy.parent).ok().out
    assert "test/chrf" in tested and "exact_match" not in tested


def test_an_answer_ends_before_a_stop_text(toy, tmp_path):
    asked = "List the stops."
    assert stagelm("generate", toy, "--prompt", asked, "--stop=2.", cwd=tmp_path).ok().out == "1. Orla\n\n"
    assert (
        stagelm("chat", toy, r"--stop=\n3", "--stop=Vell", stdin=asked, cwd=tmp_path).ok().out == "1. Orla\n2. Tarn\n"
    )
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": asked, "answer": "1. Orla"}])
    [row] = read_jsonl(stagelm("generate", toy, "--input", path, r"--stop=\n", cwd=tmp_path).ok().out)
    assert (row["response"], row["finish_reason"]) == ("1. Orla", "stop")
    assert evaluate(toy, path, stop=r"\n").scores["exact_match"] == 1


def test_a_stream_holds_back_what_may_become_a_stop_text_and_decoding_ends_there(toy):
    generator, passes = Generator(toy), []
    whole, stopped = (list(generator.stream("List the stops.", stop=stop)) for stop in ("Vell!", "la\n2. T"))
    assert whole[-1].text == STOPS and len(stopped) < len(whole)
    assert all("1. Or".startswith(response.text) for response in stopped)
    assert (stopped[-1].text, stopped[-1].finish_reason) == ("1. Or", "stop")
    generator.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    assert generator.generate(["List the stops."], stop="la\n2. T") == stopped[-1:] and len(passes) <= len(stopped)


def test_a_runs_system_prompt_is_the_default(clerk, tmp_path):
    rows = [row["messages"] for row in case("export-system-prompt")]
    asked, expected = ([row[i]["content"] for row in rows] for i in (1, 2))
    assert [response.text for response in Generator(clerk).generate(asked)] == expected
    assert stagelm("chat", clerk, stdin="\n".join(asked), cwd=tmp_path).ok().out.splitlines() == expected
    path = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": prompt} for prompt in asked])

    def generated(*flags):
        out = stagelm("generate", clerk, "--input", path, "--max_new_tokens=30", *flags, cwd=tmp_path).ok().out
        return [row["response"] for row in read_jsonl(out)]

    assert generated() == expected != generated("--system=")


def test_all_models_are_evaluated_with_the_runs_system_prompt(toy, clerk):
    system, asked, answer = (message["content"] for message in case("export-system-prompt")[0]["messages"])

    def prompts(row, **options):
        return {row["prompt"] for row in evaluate([toy, clerk], [row], metrics="loss", **options).rows}

    row = {"prompt": asked, "answer": answer}
    assert prompts(row) == prompts({"prompt": asked, "chosen": answer, "rejected": "No."})
    assert prompts(row) == {f"system: {system}\nuser: {asked}"}
    assert prompts(row, system="") == {asked}
    assert prompts(row, system="Hi") == prompts(row | {"system": "Hi"}) == {f"system: Hi\nuser: {asked}"}


def test_no_default_tokenizer_confuses_a_power_with_a_digit(toy, tmp_path, pytestconfig):
    assert [response.text for response in Generator(toy).generate(["1²", "12"])] == ["x²", "x2"]
    text = "1² ２０㎡ ﬁ … ½"
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    for kind in ("bpe", "hybrid"):
        stagelm("tokenizer", "--input=text.txt", "--output", kind, "--kind", kind, cwd=tmp_path).ok()
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / kind)
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
    for recipe in (pytestconfig.rootpath / "configs").glob("*.yaml"):
        assert "normalization" not in yaml.safe_load(recipe.read_text())["model"].get("init_args", {})
