import json

from support.command import stagelm
from support.data import TINY, history, pairs, read_jsonl, write_config, write_jsonl
from transformers import AutoTokenizer

ROWS = [
    {"prompt": "same start 1", "answer": "bell\a\x1b[31m"},
    {"prompt": "same start 2", "answer": "b"},
    {"prompt": "no answer"},
    {"Question": "same start 2", "answer": "b"},
    {"text": "plain"},
    {"prompt": "x", "context": "x" * 99, "answer": "c"},
]


def test_the_report(tmp_path):
    write_jsonl(tmp_path / "t.jsonl", ROWS)
    write_jsonl(tmp_path / "v.jsonl", [{"prompt": "new", "answer": "b"}, ROWS[1]])
    out = (
        stagelm("inspect", "t.jsonl", "--tokenizer=hybrid", "--max_length=40", "--valid=v.jsonl", cwd=tmp_path).ok().out
    )
    for expected in (
        "t.jsonl:1\n<s><|user|>same start 1<|assistant|>[[bell\\x07\\x1b[31m</s>]]\n",
        "5 rows (3 prompt/answer, 1 question/answer, 1 text)",
        "least 7, median 17, most 40",
        't.jsonl:3: it has no "answer"',
        "t.jsonl:6: 67 tokens of its longest text",
        "Duplicates: 1 row, the first at t.jsonl:4",
        f"Common prefixes save {(13 + 16 + 2 + 1) / (25 + 16 + 16 + 6 + 39):.0%}",
        "Overlap: 1 of 2 rows also in training, the first at v.jsonl:2",
    ):
        assert expected in out
    assert "\x1b" not in out


def test_json_is_alone_on_stdout(trained, tmp_path):
    write_jsonl(tmp_path / "t.jsonl", ROWS)
    outcome = stagelm("inspect", "t.jsonl", "--tokenizer", trained / "run", "--json", cwd=tmp_path).ok()
    rows = read_jsonl(outcome.out)
    assert [row["line"] for row in rows] == [1, 2, 4, 5, 6] and "Duplicates" in outcome.err
    tokens = AutoTokenizer.from_pretrained(trained / "run/model").encode("plain</s>")
    assert rows[3] == {"line": 5, "tokens": tokens, "loss_mask": [0, 1, 1, 1, 1, 1, 1]}


def test_one_run_reads_text_and_then_learns_to_chat_with_the_users_template(tmp_path):
    (tmp_path / "books").mkdir()
    for name in "ab":
        (tmp_path / f"books/{name}.txt").write_text(name * 99)
    (tmp_path / "chats.json").write_text(json.dumps(pairs(10)))
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}{{ m.content }}={% endfor %}")
    stages = [{"train": "books", "max_length": 26}, {"train": "*.json", "max_length": 64}]
    write_config(
        tmp_path / "c.yaml", TINY, {"stages": stages, "epochs": 1, "holdout": 0, "chat_template": "mine.jinja"}
    )
    stagelm("fit", "--config", tmp_path / "c.yaml", cwd=tmp_path / "books").ok()
    counts = [(record["examples"], record["loss_tokens"]) for record in history(tmp_path / "run")]
    assert counts == [(8, 200), (10, sum(len(row["answer"]) + 1 for row in pairs(10)))]
    saved = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert saved.apply_chat_template([{"role": "user", "content": "q"}], tokenize=False) == "q="


def test_a_run_in_the_configs_folder_has_no_say_in_what_other_data_shows(tmp_path):
    write_jsonl(tmp_path / "short.jsonl", pairs(4))
    write_jsonl(tmp_path / "long.jsonl", [{"prompt": "q", "answer": "a" * 300}])
    write_config(tmp_path / "c.yaml", TINY, {"train": "short.jsonl", "epochs": 1})
    stagelm("fit", "--config=c.yaml", cwd=tmp_path).ok()
    assert "No row is skipped or cut" in stagelm("inspect", "long.jsonl", "--config=c.yaml", cwd=tmp_path).ok().out
