import json

import pytest
from datasets import Dataset
from support.data import write_jsonl

from stagelm.datamodules import read_conversations


def test_every_field_is_kept_and_bad_parts_are_named(tmp_path):
    message = {"from": "human", "value": "q", "mood": {"calm": True}}
    rows = [{"id": 1, "conversations": [message, "oops", {"from": "narrator"}]}, {"conversations": None}, 5]
    path = write_jsonl(tmp_path / "c.jsonl", [*rows, {"prompt": "q", "answer": "a"}])
    with pytest.warns(UserWarning) as warned:
        first, empty, pair = read_conversations(path)
    assert first == {"id": 1, "messages": [message | {"role": "user", "content": "q"}]}
    assert empty == {"messages": []}
    assert pair["messages"] == [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    places = [str(warning.message).removeprefix(path).split(": ")[:3:2] for warning in warned]
    assert places == [[":1", "message 2"], [":1", "message 3"], [":3", "the row is a number, not an object"]]


def test_it_is_lazy(tmp_path, recwarn):
    rows = read_conversations(tmp_path / "later.jsonl")
    write_jsonl(tmp_path / "later.jsonl", [{"messages": []}, "bad"])
    assert next(rows) == {"messages": []} and not recwarn


def test_a_flattened_mixed_file_loads_as_a_dataset(tmp_path):
    early = {"id": 1, "n": 1, "messages": [{"role": "user", "content": "q"}]}
    parts, calls = [{"type": "text", "text": "é"}], [{"function": {"name": "f", "arguments": {"x": 1}}}]
    late = [
        {"role": "user", "content": parts, "weight": 0},
        {"role": "assistant", "content": None, "tool_calls": calls},
    ]
    path = write_jsonl(tmp_path / "c.jsonl", [early] * 1500 + [{"id": "x", "n": 2, "tools": [{}], "messages": late}])
    options = {"gen_kwargs": {"path": path, "flatten": True}, "cache_dir": tmp_path / "cache"}
    dataset = Dataset.from_generator(read_conversations, **options)
    assert [(row["id"], row["n"], row["tools"]) for row in (dataset[0], dataset[-1])] == [
        ("1", 1, ""),
        ("x", 2, "[{}]"),
    ]
    user, assistant = dataset[-1]["messages"]
    assert (json.loads(user["content"]), user["weight"], json.loads(assistant["tool_calls"])) == (parts, "0", calls)
