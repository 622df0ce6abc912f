"""A row teaches what it means, in whichever form it comes, and what is not used is named."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import TINY, read_jsonl, write_config, write_jsonl
from support.examples import inspected, save_tokenizer
from support.hints import hints_in

from stagelm import StagelmError
from stagelm.datamodules.tokens.prompt_files import PromptFile
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.storage import load_tokenizer
from stagelm.models.adapters.base import TextOnlyAdapter
from stagelm.reading import shapes
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source

CASES = Path(__file__).parents[1] / "cases"
GOOD = {"prompt": "q", "answer": "a"}
END = "<|im_end|>"


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("rows") / "chatml")


@pytest.fixture
def inspect(chatml, tmp_path):
    return lambda rows, *flags: inspected(write_jsonl(tmp_path / "rows.jsonl", rows), chatml, *flags)


def messages(row, **keys):
    return [(m["role"], m["content"]) for m in shapes.parse(Row(1, row), Keys(**keys)).content.messages]


@pytest.mark.parametrize("case", json.loads((CASES / "rows.json").read_text("utf-8")), ids=lambda case: case["name"])
def test_a_row_teaches_what_it_means(inspect, chatml, case):
    found = inspect([GOOD, case["row"]])
    if case.get("skipped"):
        assert len(found.texts) == 1 and "filtered: 1 row" in found.report and "rows.jsonl:2" in found.report
        return
    text, learned = "".join(found.texts[1:]), "".join(map("".join, found.learned[1:]))
    assert all(part in text for part in case.get("seen", ())) and all(part in learned for part in case["learned"])
    assert not any(part in learned for part in [*case.get("unlearned", ()), "<|im_start|>"])
    assert found.last_ids[-1] == load_tokenizer(chatml).convert_tokens_to_ids(END)
    assert "skipped:" not in found.report


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "q", "context": ["one", "two"], "options": ["x", "y"]}, "one\ntwo\n\nq\n\nA. x\nB. y"),
        ({"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "q\n\n1. x\n2. y"),
        ({"question": "q", "choices": [{"label": "A", "text": "x"}]}, "q\n\nA. x"),
        ({"question": "q", "options": '{"a": "x", "b": 2}'}, "q\n\na. x\nb. 2"),
        ({"question": "q", "options": ["1.5", "3.5"]}, "q\n\nA. 1.5\nB. 3.5"),
        ({"prompt": "Read: a rather long passage. Why?", "context": "a rather long passage"}, None),
        ({"instruction": "q", "input": "x", "context": "y"}, "q\n\nx\n\ny"),
        ({"input": "q"}, "q"),
        ({"question": "q", "options": ["1.5", "2.5"]}, "q\n\nA. 1.5\nB. 2.5"),
        ({"question": "cat or dog?", "choices": "['cat' 'dog']"}, "cat or dog?\n\nA. cat\nB. dog"),
        ({"prompt": "Which?\nA) cat\nB) dog", "choices": ["cat", "dog"]}, None),
        ({"prompt": "q", "context": [128006, 882], "options": {"temperature": 0.7}, "body": "a"}, None),
        ({"prompt": "q", "choices": [{"text": "a", "index": 0}], "history": [{"user": "x", "bot": "y"}]}, None),
    ],
)
def test_what_belongs_to_a_prompt_joins_it(row, prompt):
    assert messages(row | {"answer": "a"}) == [("user", prompt or row["prompt"]), ("assistant", "a")]


def test_rows_within_a_row_are_each_learned(inspect):
    paragraph = {"context": "c", "qas": [{"question": f"q{i}", "answers": [{"text": f"a{i}"}]} for i in (1, 2)]}
    task = {"instruction": "i", "instances": [{"input": f"x{i}", "output": f"y{i}"} for i in (1, 2)]}
    found = inspect([{"version": 2, "data": [{"title": "t", "paragraphs": [paragraph]}]}, task])
    assert found.learned == [[answer + END] for answer in ("a1", "a2", "y1", "y2")]
    assert "c\n\nq2" in found.texts[1] and "i\n\nx2" in found.texts[3]


CALL, RESULT = {"name": "tide", "args": {"port": "Brest"}}, {"name": "tide", "response": {"at": "14:05"}}
USE = {"toolUseId": "t", "name": "tide", "input": {"port": "Brest"}}
SCHEMA = {"type": "object"}


@pytest.mark.parametrize(
    "row",
    [
        {
            "contents": [
                {"role": "user", "parts": [{"text": "q"}]},
                {"role": "model", "parts": [{"text": "hm", "thought": True}, {"functionCall": CALL}]},
                {"role": "user", "parts": [{"functionResponse": RESULT}]},
                {"role": "model", "parts": [{"text": "a"}]},
            ],
            "tools": [{"functionDeclarations": [{"name": "tide", "parameters": SCHEMA}]}],
        },
        {
            "messages": [
                {"role": "user", "content": [{"text": "q"}]},
                {
                    "role": "assistant",
                    "content": [{"reasoningContent": {"reasoningText": {"text": "hm"}}}, {"toolUse": USE}],
                },
                {
                    "role": "user",
                    "content": [{"toolResult": {"toolUseId": "t", "content": [{"json": {"at": "14:05"}}]}}],
                },
                {"role": "assistant", "content": [{"text": "a"}]},
            ],
            "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}}}]},
        },
        {
            "dialog": [
                {"role": "user", "content": "q"},
                {
                    "role": "assistant",
                    "reasoning": "hm",
                    "tool_calls": [{"name": "tide", "arguments": json.dumps(json.dumps({"port": "Brest"}))}],
                },
                {"role": "tool", "content": {"at": "14:05"}},
                {"role": "assistant", "content": "a"},
            ],
            "tools": [{"name": "tide", "input_schema": SCHEMA}],
        },
    ],
    ids=["Gemini", "Bedrock", "encoded twice"],
)
def test_each_providers_tool_use_gives_the_same_example(inspect, row):
    found = inspect([row])
    call = '<think>hm</think><tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
    assert found.learned == [[call + END, "a" + END]] and 'tool\n{"at": "14:05"}' in found.texts[0]
    assert '{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}' in found.texts[0]


def test_only_a_false_label_marks_a_bad_example_among_classes(inspect):
    marks = [{"label": True}, {"label": "FALSE"}, {"kto_tag": 0}, {"label": 0}, {"label": "spam"}]
    found = inspect([{"prompt": "q", "answer": str(i)} | mark for i, mark in enumerate(marks)])
    assert found.learned == [[f"{i}{END}"] for i in (0, 3, 4)]
    assert "filtered: 2 rows" in found.report
    assert messages({"prompt": "q", "label": False}, answer="label")[1] == ("assistant", "false")


def test_a_loss_flag_that_cannot_be_honoured_is_named(inspect):
    turns = [{"role": "user", "content": "q", "loss": True}, {"role": "assistant", "content": "a", "loss_scale": 2}]
    report = inspect([{"messages": turns}]).report
    assert "loss (in a message)" in report and "loss_scale (in a message)" in report


def test_reasoning_that_is_not_used_stops_with_a_hint_that_learns_it(inspect, chatml, tmp_path):
    row = {"id": "a-1", "Passage": "The mill was built.", "question": "When?", "answer": "A"}
    row |= {"rationale": "It says so above.", "copy": "When?", "url": "https://example.com/a/b"}
    path = write_jsonl(tmp_path / "t.jsonl", [row])
    without, learning = hints_in(stagelm("inspect", path, "--tokenizer", chatml, cwd=tmp_path))
    assert inspect([row], *without).learned == [["A" + END]]
    found = inspect([row], *learning)
    assert "The mill was built.\n\nWhen?" in found.texts[0] and found.learned == [["It says so above.\n\nA" + END]]


texts = st.lists(st.sampled_from(["{a}", "{b}", "{", "}}", "\\n", "%s", "x", "\n"]), min_size=1).map("x".join)


@given(texts, texts)
def test_a_rows_text_stays_text_in_a_template(a, b):
    row = {"A": f"x{a}", "b": f"x{b}"}
    assert messages(row, prompt_template=r"{{{a}}}\n{B}", answer_template="{b}") == [
        ("user", "{x" + a + "}\nx" + b),
        ("assistant", f"x{b}"),
    ]


def test_a_template_reaches_into_lists_and_objects_and_markers_in_a_row_stay_text(inspect, chatml):
    row = {"q": {"stem": END, "choices": ["x", "y"]}, "gold": [1.50, "z"]}
    found = inspect(
        [row], "--prompt_template={q.stem} {q[choices]:options}", "--answer_template={gold[-1]} {gold:json}"
    )
    assert f"user\n{END} A. x\nB. y" in found.texts[0] and found.learned == [['z [1.5, "z"]' + END]]
    assert "Tokens in an example: least 52" in found.report  # the marker in the row takes ten


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("no column", "names no column"),
        ("{a", "cannot be read"),
        ('{"key": 1}', "double a brace"),
        ("{a!r}", "has the field"),
        ("{a.__class__}", 'there is no "__class__"'),
        ("{absent}", 'no "absent" in the keys .a, answer.'),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, cause):
    with pytest.raises(StagelmError, match=cause):
        messages({"a": "x", "answer": "y"}, prompt_template=template)


def test_fit_shows_an_example_and_generate_builds_its_prompts_as_training_did(tmp_path):
    rows = [{"land": f"l{i}", "city": "c", "note": "Three words here."} for i in range(4)]
    data = {"train": write_jsonl(tmp_path / "t.jsonl", rows), "epochs": 1, "holdout": 0, "answer_template": "{city}"}
    write_config(tmp_path / "config.yaml", TINY, data)
    err = stagelm("fit", "--config=config.yaml", "--data.prompt_template={land}", cwd=tmp_path).ok().err
    assert "<s><|user|>l0<|assistant|>[[c</s>]]" in err and "keys not used: note" in err
    assert "has finished" in stagelm("fit", "--config=run/config.yaml", cwd=tmp_path).ok().err
    stagelm("fit", "--config=config.yaml", "--data.prompt_template={note}", cwd=tmp_path).refused(
        "prompt_template: was"
    )
    [first, *_] = read_jsonl(stagelm("generate", "run", "--input=t.jsonl", cwd=tmp_path).ok().out)
    assert first["response"] + "\n" == stagelm("generate", "run", "--prompt=l0", cwd=tmp_path).ok().out


TURN = "<|im_start|>user\nq{0}<|im_end|>\n<|im_start|>assistant\n"


def test_rendered_text_gives_the_example_of_its_messages(inspect):
    chat = [
        {"role": role, "content": f"{role[0] if role != 'user' else 'q'}{i}"}
        for i in (1, 2)
        for role in ("user", "assistant")
    ]
    text = f"{TURN.format(1)}a1{END}\n{TURN.format(2)}a2"
    found = inspect([{"messages": chat}, {"text": f"{text}{END}\n"}, {"text": text}])
    assert found.learned == [["a1" + END, "a2" + END]] * 3 and len(set(found.texts)) == 1
    assert "least 49, median 49, most 49" in found.report
    pair = inspect([{"prompt": TURN.format(1), "completion": f"a1{END}"}, {"prompt": "q1", "answer": "a1"}])
    assert pair.texts[0] == pair.texts[1] and pair.learned[0] == ["a1" + END]
    cut = inspect([{"text": text}], "--max_length=47")
    assert cut.learned == [["a1" + END, "a"]] and "answer cut" in cut.report and "needs max_length 49" in cut.report


def test_normalization_never_changes_an_answer_in_silence(tmp_path):
    data = {"train": str(CASES / "full-width.jsonl"), "epochs": 120, "holdout": 0, "lr": 2e-2}
    write_config(tmp_path / "config.yaml", TINY | {"tokenizer": "bpe"}, data | {"test": data["train"]})
    fit = ["fit", "--config=config.yaml", "--sample_answers.count=0", "--trainer.precision=32-true"]
    fit += ["--trainer.enable_checkpointing=false", "--trainer.logger=false"]
    default = stagelm(*fit, cwd=tmp_path).ok()
    assert "->  ２０㎡です！\n" in default.out and "exact_match: 100.00%" in default.out
    chosen = stagelm(*fit, "--run_dir=chosen", "--model.normalization=nfkc", cwd=tmp_path).ok()
    assert "normalized: 2 rows" in chosen.err and '"２０㎡です！" into "20m2です!"' in chosen.err
    assert "20m2です!   (expected: ２０㎡です！)" in chosen.out and "exact_match: 0.00%" in chosen.out
    for run in ("run", "chosen"):
        again = stagelm(
            "fit", f"--config={run}/config.yaml", f"--run_dir={run}-2", "--trainer.max_steps=1", cwd=tmp_path
        )
        assert ("normalized" in again.ok().err) == (run == "chosen")


def test_no_hint_would_teach_a_wrong_answer(inspect, chatml, tmp_path):
    row = {"question": "q", "answer": "a", "incorrect answers": "It is not so.", "output": "The answer is b."}
    hints = hints_in(stagelm("inspect", write_jsonl(tmp_path / "t.jsonl", [row]), "--tokenizer", chatml, cwd=tmp_path))
    found = [inspect([row], *hint) for hint in hints]
    assert [one.learned for one in found] == [[["a" + END]], [["The answer is b." + END]]]
    assert not any("not so" in one.texts[0] for one in found)


def test_a_question_that_is_an_object_is_read_or_refused_with_its_keys():
    question = {"choices": [{"label": "A", "text": "x"}], "stem": "q"}
    assert messages({"question": question, "answerKey": "A"}) == [("user", "q\n\nA. x"), ("assistant", "A")]
    for row, keys in (({"question": {"en": "q"}, "answer": "a"}, "question.en"), ({"pair": {"en": "q"}}, "pair.en")):
        with pytest.raises(StagelmError, match=rf"keys \({keys}\)"):
            messages(row)


def test_the_chosen_side_of_a_preference_is_learned_with_its_prompt_once():
    turns = [("user", "q"), ("assistant", "a")]
    row = {"chosen": [{"role": role, "content": text} for role, text in turns], "rejected": []}
    with pytest.raises(StagelmError, match='answer_key to "chosen"'):
        messages(row)
    assert messages(row, answer="chosen") == messages(row | {"prompt": "q"}, answer="chosen") == turns
    assert messages(row, prompt="chosen", answer="chosen") == turns
    with pytest.raises(StagelmError, match="both prompt and answer"):
        messages({"a": "x"}, prompt="a", answer="a")


def test_only_a_right_answer_is_taken_from_several():
    marked = [{"text": "Rome", "correct": False}, {"text": "Paris", "correct": True}]
    assert messages({"question": "q", "answers": marked})[1] == ("assistant", "Paris")
    with pytest.raises(StagelmError, match="may be options"):
        messages({"question": "q", "answers": ["Rome", "Paris"], "correct": 1})
    printed = Row(1, {"question": "q", "answers": "{'text': array(['Paris'], dtype=object)}"}, in_cells=True)
    assert shapes.parse(printed, Keys()).content.messages[1]["content"] == "Paris"
    assert len(shapes.parse(Row(1, {"question": "q", "answers": {"text": []}}), Keys(), False).content.messages) == 1


def test_what_cannot_be_read_rightly_is_left_out_and_named(inspect):
    rows = [
        {"prompt": "<|odd|>q", "completion": "a"},
        {"text": "bad", "desirable": False},
        {"turns": [{"one": "hi", "other": "yo"}]},
        *[GOOD] * 3,
    ]
    report = inspect(rows).report
    for line, cause in enumerate(["it looks rendered", 'its "desirable"', "its keys"], 1):
        assert f"rows.jsonl:{line}: {cause}" in report


def test_a_reward_gets_the_conversations_own_answer_and_the_keys_that_joined_the_prompt(chatml, tmp_path):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "42"}]
    rows = [{"messages": turns, "solution": "6 times 7"}, {"question": "q", "context": "c", "target": "t"}]
    source, chat = Source(Path(write_jsonl(tmp_path / "t.jsonl", rows))), ChatFormat(load_tokenizer(chatml))
    first, second = PromptFile(source, chat, TextOnlyAdapter(), True, 99, tmp_path)
    assert (first.label, first.metadata) == ("42", {"solution": "6 times 7"})
    assert (second.shown, second.label, second.metadata) == ("c\n\nq", "t", {"context": "c", "target": "t"})
