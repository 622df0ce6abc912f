"""Files of preferences, in the shapes that exist."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import read_jsonl, write_jsonl
from support.examples import inspected, save_tokenizer

from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.datamodules.tokens.sides import encode_sides
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masking
from stagelm.errors import BadRowError
from stagelm.reading.keys import PreferenceKeys
from stagelm.reading.preferences import PreferenceReader
from stagelm.reading.rows import Row


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def answer(text):
    return {"role": "assistant", "content": text}


EARLIER = turns("hi", "yes?", "sky")
ONE_TURN = {
    "explicit strings": {"prompt": "sky", "chosen": "blue", "rejected": "red"},
    "explicit messages": {"prompt": turns("sky"), "chosen": [answer("blue")], "rejected": [answer("red")]},
    "implicit messages": {"chosen": turns("sky", "blue"), "rejected": turns("sky", "red")},
    "both": {
        "prompt": "sky",
        "chosen": turns("sky", "blue"),
        "rejected": turns("sky", "red"),
        "messages": turns("sky", "blue"),
    },
    "alpaca": {"instruction": "sky", "input": "", "output": "other", "chosen": "blue", "rejected": "red"},
    "orca": {"system": "", "Question": "sky", "Chosen": "blue", "Rejected": "red"},
    "openai": {
        "input": {"messages": turns("sky"), "tools": []},
        "preferred_output": [answer("blue")],
        "non_preferred_output": [answer("red")],
    },
    "swift": {"messages": turns("sky", "blue"), "rejected_response": "red"},
    "swift, as a pair": {"query": "sky", "response": "blue", "rejected_response": "red"},
}
HUMAN = "\n\nHuman: hi\n\nAssistant: yes?\n\nHuman: sky\n\nAssistant:"
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in EARLIER]
SEVERAL_TURNS = {
    "implicit": {"chosen": [*EARLIER, answer("blue")], "rejected": [*EARLIER, answer("red")]},
    "sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "blue"},
        "rejected": {"from": "gpt", "value": "red"},
    },
    "anthropic": {"chosen": f"{HUMAN} blue", "rejected": f"{HUMAN} red"},
    "anthropic, explicit": {"prompt": HUMAN, "chosen": " blue", "rejected": " red"},
    "alpaca": {"instruction": "sky", "history": [["hi", "yes?"]], "chosen": "blue", "rejected": "red"},
}


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("preferences") / "tokenizer")


@pytest.mark.parametrize(
    ("rows", "context"), [(ONE_TURN, turns("sky")), (SEVERAL_TURNS, EARLIER)], ids=["one", "several"]
)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_every_shape_gives_the_same_two_sides(chatml, tmp_path, rows, context, kind):
    path, rows = (
        tmp_path / f"rows.{kind}",
        [{k.lower() if kind == "csv" else k: v for k, v in r.items()} for r in rows.values()],
    )
    if kind == "csv":
        rows = [row for row in rows if "preferred_output" not in row and "rejected_response" not in row]
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    else:
        write_jsonl(path, rows)
    result = inspected(path, chatml)
    prompt = (
        "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in context) + "<|im_start|>assistant\n"
    )
    assert result.texts == [f"{prompt}{text}<|im_end|>" for text in ("blue", "red")] * len(rows), result.report
    assert result.learned == [["blue<|im_end|>"], ["red<|im_end|>"]] * len(rows)


def test_implicit_strings_are_split_between_words(chatml, tmp_path):
    result = inspected(
        write_jsonl(tmp_path / "a.jsonl", [{"chosen": "The sky is blue.", "rejected": "The sky is black."}]), chatml
    )
    assert result.learned == [[" blue.<|im_end|>"], [" black.<|im_end|>"]] and "The sky is<|im_end|>" in result.texts[0]


def test_labelled_answers_and_the_sides_that_inspect_shows(chatml, tmp_path):
    rows = [
        {"prompt": "a", "completion": "b", "label": True},
        {"prompt": turns("a"), "completion": [answer("c")], "label": False},
        {"messages": [*EARLIER, answer("d")], "label": "False"},
        {"instruction": "a", "output": "e", "kto_tag": 1},
        ONE_TURN["alpaca"],
    ]
    command = ["inspect", write_jsonl(tmp_path / "a.jsonl", rows), "--tokenizer", chatml, "--preferences"]
    shown = read_jsonl(stagelm(*command, "--json", cwd=tmp_path).ok().out)
    assert [row["side"][0] + str(sum(row["loss_mask"])) for row in shown] == ["c2", "r2", "r2", "c2", "c5", "r4"]
    out = stagelm(*command, "--examples=5", cwd=tmp_path).ok().out
    assert "a.jsonl:5 chosen" in out and "a.jsonl:5 rejected" in out


def test_pairs_that_teach_nothing_are_left_out_and_named(chatml, tmp_path):
    rows = [
        ONE_TURN["alpaca"],
        {"prompt": "a", "chosen": "same", "rejected": "same"},
        {"chosen": turns("one", "a"), "rejected": turns("other", "b")},
        {"chosen": [*EARLIER, answer("a")], "rejected": turns("hi", "no", "sky", "b")},
        {"prompt": "a", "chosen": "x" * 99 + "a", "rejected": "x" * 99 + "b"},
        {"prompt": "a", "chosen": "b", "rejected": " "},
        {"chosen": "Nothing shared", "rejected": "at all"},
    ]
    result = inspected(write_jsonl(tmp_path / "a.jsonl", rows), chatml, "--max_length=50")
    assert len(result.texts) == 2
    for line, cause in enumerate(
        [
            "are equal",
            "differ in their prompt",
            "differ in",
            "are equal once they are cut",
            '"rejected" is empty',
            "no prompt in common",
        ],
        2,
    ):
        assert cause in next(text for text in result.report.splitlines() if f"a.jsonl:{line}:" in text)


@pytest.mark.parametrize("name", ["explicit strings", "implicit messages", "openai", "alpaca", "sharegpt"])
def test_supervised_data_names_the_recipe(chatml, tmp_path, name):
    row = ONE_TURN.get(name) or SEVERAL_TURNS[name] | {"conversations": SHAREGPT[:1]}
    outcome = stagelm(
        "inspect", write_jsonl(tmp_path / "a.jsonl", [row]), "--tokenizer", chatml, "--no-preferences", cwd=tmp_path
    )
    assert "--config dpo" in outcome.out + outcome.err and outcome.code == (name != "alpaca")


TEXT = st.text("ab ", min_size=1, max_size=25).filter(str.strip)


@given(context=st.lists(TEXT, min_size=1, max_size=5), chosen=TEXT, rejected=TEXT, max_length=st.integers(8, 60))
def test_however_they_are_cut_the_sides_share_their_prompt_and_differ(tokenizer, context, chosen, rejected, max_length):
    row = {
        "prompt": turns(*context[: (len(context) - 1) // 2 * 2 + 1]),
        "chosen": f"x{chosen}",
        "rejected": f"xx{rejected}",
    }
    sides = PreferenceReader(Path(), PreferenceKeys()).parse(Row(1, row))
    [encoded] = encode_sides(Encoder(ChatFormat(tokenizer), Masking(max_length, keep_prompts=True)), [sides])
    if encoded.sample is None:
        assert encoded.notices
        return
    first, second = encoded.sequences
    assert (
        first.tokens[: first.prompt_length] == second.tokens[: second.prompt_length] and first.tokens != second.tokens
    )
    for side, text in zip(encoded.sequences, (row["chosen"], row["rejected"]), strict=True):
        assert side.spans == [(side.prompt_length, len(side.tokens))] and len(side.tokens) <= max_length
        assert f"{text}</s>".startswith(tokenizer.decode(side.tokens[side.prompt_length :]))


def test_a_row_that_lacks_the_named_conversation_is_a_bad_row():
    row = Row(1, {"question": "sky", "chosen": "blue", "rejected": "red"})
    with pytest.raises(BadRowError, match='it has no "messages"'):
        PreferenceReader(Path(), PreferenceKeys(prompt="messages")).parse(row)
