"""Each refusal's hint is followed as printed, and what the model would then learn is checked."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import write_jsonl
from support.encoders import save_encoder
from support.examples import inspected, save_tokenizer
from support.hints import hints_in, texts_and_labels, with_hint

from stagelm import StagelmError
from stagelm.decisions.columns import Columns
from stagelm.decisions.labels import canonical
from stagelm.decisions.reader import read_rows
from stagelm.reading import implicit_prompts
from stagelm.reading.in_memory import RowsInMemory
from stagelm.reading.reader import as_flags
from stagelm.reading.sources import Source

END = "<|im_end|>"
TEXT, OTHER = "The ferry sails at nine.", "Dogs may come on board."
PAIR = {"prompt": "q", "answer": "a"}


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("hints") / "chatml")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return ["inspect", "--json", "--config=classifier", f"--model.base={save_encoder(tmp_path_factory.mktemp('base'))}"]


def saved(folder, content, name="t.csv"):
    if not isinstance(content, str):
        return write_jsonl(folder / "t.jsonl", content)
    (folder / name).write_text(content)
    return folder / name


def first_exchange(path, chatml, *flags):
    found = inspected(path, chatml, *flags)
    prompt = found.texts[0].rpartition("user\n")[2].partition(END)[0]
    return prompt, *(
        learned[-1].removesuffix(END) for learned in found.learned[: 2 if "preference" in found.report else 1]
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"id": "a-1", "dialogue": TEXT, "summary": OTHER, "topic": "a ferry trip"}], (TEXT, OTHER)),
        ([{"translation": {"en": TEXT, "de": "Die Fähre geht um neun."}}], (TEXT, "Die Fähre geht um neun.")),
        (
            [{"question": TEXT, "query": "SELECT 9 FROM boats", "query_toks": ["SELECT", "9"]}],
            (TEXT, "SELECT 9 FROM boats"),
        ),
        ([{"question": "q", "answer": ["nine", "9"]}], ("q", "nine")),
        ([{"question": "q", "answer": "a", "explanation": TEXT, "incorrect answers": OTHER}], ("q", "a")),
        ([{"question": "q", "A": "u", "B": "v", "answer": "B"}], ("q\n\nA. u\nB. v", "B")),
        (
            [{"ctx": TEXT, "endings": ["x", "y"], "label": label} for label in ("1", "0")],
            (f"{TEXT}\n\nA. x\nB. y", "B"),
        ),
        ([{"sentence": TEXT, "option1": "u", "option2": "v", "answer": "2"}], (f"{TEXT}\n\nA. u\nB. v", "B")),
        ([{"question": "q", "choices": ["2", "1", "3"], "answer": 1}], ("q\n\nA. 2\nB. 1\nC. 3", "B")),
        (
            [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}], "why": TEXT}],
            ("q", "a"),
        ),
        ([{"question": "q", "opt1": "u", "opt2": "v", "answer": "B"}], ("q\n\nA. u\nB. v", "B")),
        ([{"question": "q", "possible_answers": ["u", "v"], "answer": "B"}], ("q\n\nA. u\nB. v", "B")),
        ([{"question": "q", "answers": ["u", "v"], "right": n} for n in (1, 0)], ("q\n\nA. u\nB. v", "B")),
        ([{"question": "Print?", "code": f"f({n})", "answer": str(n)} for n in (1, 2)], ("f(1)\n\nPrint?", "1")),
        ([PAIR | {"metadata": {"context": TEXT}}], (f"{TEXT}\n\nq", "a")),
        ([PAIR | {"snippet": text} for text in (TEXT, "N/A", "N/A")], (f"{TEXT}\n\nq", "a")),
        ([{"instruction": "q", "source": text, "output": "a"} for text in (TEXT, OTHER)], (f"q\n\n{TEXT}", "a")),
        ([{f"id{i}": {"original_text": TEXT, "summary": OTHER, f"k{i}": 1} for i in range(3)}], (TEXT, OTHER)),
        ([PAIR | {"details": TEXT}] + [PAIR] * 5, (f"{TEXT}\n\nq", "a")),
        ([{"text": TEXT, "code": "def one(): return the + rest"}], (TEXT, "def one(): return the + rest")),
        (
            f"questionTitle,questionText,about,answerText\nA b c?,{TEXT},Is a good man,{OTHER}\n",
            (f"A b c?\n\n{TEXT}", OTHER),
        ),
        ("dialogue,note\n" + f'"{TEXT}{chr(10) * 60}{TEXT}",{OTHER}\n' * 2, (TEXT + "\n" * 60 + TEXT, OTHER)),
        (f"Q,A,label\n{TEXT},{OTHER},0\n", (TEXT, OTHER)),
        (f"ID,section_text,dialogue\n0,{OTHER},{TEXT}\n", (TEXT, OTHER)),
        ([PAIR] * 300 + [PAIR | {"note": TEXT}], ("q", "a")),
        ([PAIR | {"label": 0}], ("q", "a")),
        (f"mr,ref\n{TEXT},{OTHER}\n", (TEXT, OTHER)),
        (f"{TEXT},w,x,y,z,C\n{OTHER},1,2,3,4,A\n", (f"{TEXT}\n\nA. w\nB. x\nC. y\nD. z", "C")),
        (f"it's $(here),summary\n{TEXT},{OTHER}\n", (TEXT, OTHER)),
    ],
)
def test_the_first_hint_reads_a_file_of_answers_rightly(chatml, tmp_path, content, expected):
    path = saved(tmp_path, content)
    hint = hints_in(stagelm("inspect", path, "--tokenizer", chatml, cwd=tmp_path))[0]
    assert first_exchange(path, chatml, *hint) == expected


def test_a_table_in_a_txt_is_not_learned_as_a_document(chatml, tmp_path):
    path = saved(tmp_path, "".join(f"Go {i}.\tVa {i} !\tCC-BY 2.0 by a writer\n" for i in range(4)), "fra.txt")
    hint = hints_in(stagelm("inspect", path, "--tokenizer", chatml, cwd=tmp_path))[0]
    assert first_exchange(path, chatml, *hint) == ("Go 0.", "Va 0 !")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"question": "q", "choices": ["x", "y"], "answer": n} for n in (2, 1)], ("q\n\nA. x\nB. y", "B")),
        ([{"question": "q", "choices": ["7", "12"], "answer": 12}], ("q\n\nA. 7\nB. 12", "12")),
        ([{"question": "q", "options": ["A)30", "B)60"], "answer": "B"}], ("q\n\nA)30\nB)60", "B")),
        ([PAIR | {"source": "an open data set", "url": "https://example.com/a", "meta": {"note": TEXT}}], ("q", "a")),
        ([{"utterances": [{"speaker": "USER", "text": "q"}, {"speaker": "SYSTEM", "text": "a"}]}], ("q", "a")),
        ([{"dialog": ["q", "a"]}], ("q", "a")),
        ([{"category": "c", "conversation": [{"human": "q", "assistant": "a"}]}], ("q", "a")),
        (
            [{"question": "q", "answers": [{"text": "w", "is_right": False}, {"text": "a", "is_right": True}]}],
            ("q", "a"),
        ),
        ([PAIR | {"answer": "w", "is_correct": False}, PAIR | {"answer": "w", "label": "bad"}, PAIR], ("q", "a")),
        ([PAIR | {"input": "nan"}], ("q", "a")),
        ([{"question": "q", "choices": "u|v", "answer": n} for n in ("1", "0")], ("q\n\nA. u\nB. v", "B")),
        ([{"prompt": "q", "response_a": "bad", "response_b": "good", "label": "B>A"}], ("q", "good", "bad")),
        ([{"prompt": "q", "response_a": "bad", "response_b": "good", "rank_a": 2, "rank_b": 1}], ("q", "good", "bad")),
        (
            [{"chosen": f"Q: {n}\nA: It is: good", "rejected": f"Q: {n}\nA: It is: bad"} for n in "xy"],
            ("Q: x\nA:", "It is: good", "It is: bad"),
        ),
        ([{"text": "<s>[INST] <<SYS>>s<</SYS>> q [/INST] a </s>"}], ("q", "a")),
        ([{"prompt": "<|user|>\nq</s>\n<|assistant|>\n", "completion": "a</s>"}], ("q", "a")),
        ([{"input": "q", "output_1": "bad", "output_2": "good", "label": 2}], ("q", "good", "bad")),
        ([{"prompt": "q", "response_a": "bad", "response_b": "good", "winner": "model_b"}], ("q", "good", "bad")),
        ([{"question": "q", "answer_0": "good", "answer_1": "bad", "score_0": 1, "score_1": -1}], ("q", "good", "bad")),
        (
            [{"chosen": "Is it late? It is early.", "rejected": "Is it late? It is."}],
            ("Is it late?", "It is early.", "It is."),
        ),
        ([{"chosen": "[INST] q [/INST] good</s>", "rejected": "[INST] q [/INST] bad</s>"}], ("q", "good", "bad")),
    ],
)
def test_what_is_clear_needs_no_hint(chatml, tmp_path, rows, expected):
    assert first_exchange(saved(tmp_path, rows), chatml) == expected


@pytest.mark.parametrize(
    ("rows", "prompt"),
    [
        ([{"knowledge": TEXT, "question": "q", "right_answer": "good", "wrong_answer": "bad"}], f"{TEXT}\n\nq"),
        (
            "".join(
                f'"{TEXT}{chr(10) * 3}{OTHER}",{a} it is,{b} it is,({n})\n'
                for a, b, n in (("bad", "good", "b"), ("one", "two", "a"))
            ),
            f"{TEXT}\n\n\n{OTHER}",
        ),
        ([{"prompt": "q", "chosen": ["good", "g"], "rejected": ["bad", "b"]}], "q"),
        ([{"prompt": "q", "response1": "good", "response2": "bad", "preference": n} for n in (-1, 1)], "q"),
        ([{"context": TEXT, "chosen": "good", "rejected": "bad"}], TEXT),
        ([{"prompt": "q", "reply 1": "good", "reply 2": "bad", "label": n} for n in (0, 1, 2)], "q"),
        ([{"post": {"id": 1, "story": TEXT}, "chosen": "good", "rejected": "bad"}], TEXT),
    ],
)
def test_the_first_hint_reads_preferences_rightly(chatml, tmp_path, rows, prompt):
    path = saved(tmp_path, rows)
    hint = hints_in(stagelm("inspect", path, "--tokenizer", chatml, "--preferences", cwd=tmp_path))[0]
    found, *answers = first_exchange(path, chatml, "--preferences", *hint)
    assert (found, [answer.split()[0] for answer in answers]) == (prompt, ["good", "bad"])


def test_a_verdict_may_be_any_grade(chatml, tmp_path):
    grades = ["apt", "off topic", "vague"] * 2
    path = saved(tmp_path, [{"prompt": f"q{i}", "response": "a", "grade_label": g} for i, g in enumerate(grades)])
    outcome = with_hint("inspect", path, "--tokenizer", chatml, "--preferences", "--json", cwd=tmp_path)
    assert [json.loads(row)["side"] for row in outcome.out.splitlines()] == ["chosen", "rejected", "rejected"] * 2


def test_a_verdict_goes_with_the_answer_of_its_own_name(chatml, tmp_path):
    rows = [{"question": "q", "gold_answer": "g", "answer_x": text, "judge_x": text == "u"} for text in "uv"]
    path = saved(tmp_path, rows)
    hint = hints_in(stagelm("inspect", path, "--tokenizer", chatml, "--preferences", cwd=tmp_path))[0]
    assert inspected(path, chatml, "--preferences", *hint).learned == [["u" + END], ["v" + END]]


def test_keys_join_columns_and_reach_into_them_for_each_kind_of_data(chatml, classifier, tmp_path):
    rows = [{"a": "x", "b": {"c": ["y"], "good": "g", "bad": "w", "class": name}} for name in ("one", "two")]
    path = saved(tmp_path, rows)
    assert first_exchange(path, chatml, "--prompt_key=[a, b.c[0]]", "--answer_key=b.good") == ("x\n\ny", "g")
    sides = ["--prompt_key=b.c[0]", "--chosen_key={a} {b.good}", "--rejected_key=b.bad"]
    assert first_exchange(path, chatml, *sides) == ("y", "x g", "w")
    outcome = stagelm(*classifier, path, "--data.text_key=[a, b.good]", "--data.label_key=b.class", cwd=tmp_path)
    assert texts_and_labels(outcome) == [("x\n\ng", "one"), ("x\n\ng", "two")]


def table(header, *labels, before=""):
    return header + "".join(f"{before}{text},{label}\n" for text, label in zip([TEXT, OTHER] * 9, labels, strict=False))


@pytest.mark.parametrize(
    ("content", "number", "expected"),
    [
        (f"ham\t{TEXT}, yes\nspam\t{OTHER}\nham\t{OTHER}\n", 0, [(f"{TEXT}, yes", "ham"), (OTHER, "spam")]),
        (
            f"3,Ferry news today,{TEXT}\n4,Dog news today,{OTHER}\n3,a b c,d e f\n",
            0,
            [(f"Ferry news today\n\n{TEXT}", "3")],
        ),
        (
            table("text,airline_sentiment,retweet,verified\n", "good,0,1", "bad,1,1"),
            0,
            [(TEXT, "good"), (OTHER, "bad")],
        ),
        (
            [{"question": "q", "answer": text, "label": n} for n, text in enumerate((TEXT, OTHER))],
            0,
            [(f"q\n\n{TEXT}", "0")],
        ),
        (table("text,label\n", "-1", "0", "1"), 0, [(TEXT, "-1"), (OTHER, "0")]),
        (table("text,label\n", "-1", "0", "1"), 1, [(OTHER, "0"), (TEXT, "1")]),
        (table("text,label\n", "NA", "EU", "APAC"), 0, [(TEXT, "NA")]),
        ([{"text": "a", "label": [1, 1]}, {"text": "b", "label": [0, 1]}], 0, [("a", "0, 1"), ("b", "1")]),
        ([{"sentence": s, "text": f"{s} Label: {n}", "label": n} for n, s in enumerate("uv")], 0, [("u", "0")]),
        (
            [{"text": TEXT, "aspect": name, "label": name[0]} for name in ("food", "wine")],
            0,
            [(f"{TEXT}\n\nfood", "f")],
        ),
        (
            "Quality,#1 ID,#1 String\n" + "".join(f"{n % 2},{n}0,{TEXT} {n}\n" for n in range(4)),
            0,
            [(f"{TEXT} 0", "0")],
        ),
        ([["It is here", "x"], ["It is there", "y"]], 0, [("It is here", "x")]),
    ],
)
def test_a_hint_reads_a_table_rightly(classifier, tmp_path, content, number, expected):
    outcome = with_hint(*classifier, saved(tmp_path, content), cwd=tmp_path, number=number)
    assert texts_and_labels(outcome)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (table("text,label\n", "1", "1.0", "true", "0", "FALSE"), ["1", "1", "1", "0", "0"]),
        (table("text,label\n", "0", "-1", "1", "2", "", "None"), ["0", "1", "2"]),
        (table("text,label\n", "yes", "Y", "TRUE", "no", "n.a.", "#DIV/0!", "--"), ["yes", "yes", "yes", "no"]),
        (table("text,label\n", "top-up", "top_up", "Top up.", "fee"), ["top-up", "top-up", "top-up", "fee"]),
        ([{"text": "a", "label": {"value": n, "confidence": 0.9}} for n in (0, 1)], ["0", "1"]),
        (table("text,label\n", "-1", "1"), ["-1", "1"]),
        (table("text,label\n", "none", "spam"), ["none", "spam"]),
        (table("text,label\n", "[1 0]", "[0 1]"), ["0", "1"]),
        (table("text,label,category\n", *["0,pay", "1,post"] * 2), ["0", "1", "0", "1"]),
        ([{"text": "a", "label": ["C#"]}, {"text": "b", "label": ["C"]}], ["C#", "C"]),
        ([{"data": [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]}], ["x", "y"]),
    ],
)
def test_a_tables_labels_need_no_hint_where_they_are_clear(classifier, tmp_path, content, expected):
    outcome = stagelm(*classifier, saved(tmp_path, content), cwd=tmp_path)
    assert [label for _, label in texts_and_labels(outcome)] == expected


def test_annotators_who_disagree_give_a_soft_label_and_a_skipped_task_none(classifier, tmp_path):
    def task(text, *choices):
        results = ([{"from_name": "team", "value": {"choices": [choice]}}] for choice in choices)
        return {"data": {"text": text}, "annotations": [{"result": result} for result in results]}

    path = saved(tmp_path, json.dumps([task("a", "x", "y", "y"), task("b"), task("c", "x")]), "export.json")
    assert texts_and_labels(stagelm(*classifier, path, cwd=tmp_path)) == [("a", "y"), ("c", "x")]


words = st.text("ab? ", min_size=1, max_size=12).map(lambda text: f"x{text}x")


@given(
    st.lists(st.tuples(words, words), min_size=2, max_size=5), st.sampled_from(["\nAnswer:", " ### Reply:", "。答："])
)
def test_two_texts_part_after_the_marker_that_all_rows_share(rows, marker):
    prompts = [f"Question: {i}{question}{marker}" for i, (question, _) in enumerate(rows)]
    pairs = [
        (f"{prompt} {start} yes", f"{prompt} {start} no") for prompt, (_, start) in zip(prompts, rows, strict=True)
    ]
    found = implicit_prompts.shared_marker(pairs)
    assert [implicit_prompts.split(*pair, found)[0] for pair in pairs] == prompts


@given(st.text(st.characters(categories=["L", "P", "S", "Zs"]), min_size=1))
def test_a_columns_name_stays_one_word_of_a_hint(name):
    assert shlex.split(as_flags({"text_key": name})) == ["--data.text_key", name]


def test_numbers_that_differ_stay_two_classes():
    assert len({canonical(label) for label in ("1", "01", "1.1", "1.10", "1,000", "10")}) == 6


NAMES = "prompt question instruction input context title text answer answers label options a b chosen rejected "
NAMES += "response_a response_b winner score_a score_b messages conversation data annotations note id 0 {x} x.y x? #"
SCALARS = st.sampled_from([None, "", "q", "A", TEXT, OTHER, "a|b", "[1 0]", "[INST] q [/INST]", 0, 1, -1, 2.5, True])
KEYS = st.sampled_from(["text", "role", "content", "label", "value", "choices", "result", "speaker"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=4
)


@given(st.lists(st.sampled_from(NAMES.split()), min_size=1, max_size=5, unique=True), st.data())
def test_any_rows_are_read_or_refused_with_a_message(names, data):
    rows = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys(names, VALUES)), min_size=1, max_size=3))
    source = Source(Path("rows"), in_memory=RowsInMemory("rows", rows))
    table = read_rows(replace(source, keys=Columns()), lambda read: read)
    for entries in (source.samples(), source.prompts(True), source.as_preferences().preferences(), table):
        try:
            assert len(list(entries)) > 0
        except StagelmError as error:
            assert str(error).startswith("rows")
