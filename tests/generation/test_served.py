"""A served model in `generate` and `evaluate`, and its answers as training data."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
from support.command import stagelm as command
from support.data import TINY, read_jsonl, write_jsonl
from support.encoders import save_encoder
from support.openai_server import completion, failure, running

import stagelm
from stagelm import StagelmError
from stagelm.generation import Sampling, ServedModel
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source

KEY = "sk-not-to-be-seen"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with running() as server:
        yield server


@pytest.fixture
def generate(server, tmp_path):
    def run(rows, *flags):
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": row} if isinstance(row, str) else row for row in rows])
        outcome = command("generate", "openai:big", "--base_url", server.url, "--input=in.jsonl", *flags, cwd=tmp_path)
        (tmp_path / "out.jsonl").write_text(outcome.out)
        return outcome

    return run


def test_requests_run_side_by_side_and_rows_keep_their_order(server, generate):
    together = threading.Barrier(4, timeout=20)
    server.reply = lambda text, _: (together.wait(), completion(text.upper()))[1]
    outcome = generate(list("abcdefgh"), "--batch_size=4", "--system=Shout.").ok()
    added = {"finish_reason": "stop", "labelled_by": "openai:big"}
    assert read_jsonl(outcome.out) == [{"prompt": text, "response": text.upper()} | added for text in "abcdefgh"]
    assert "used 24 prompt tokens and 16 completion tokens, in 8 requests" in outcome.err
    assert {(r["key"], r["temperature"], r["messages"][0]["content"]) for r in server.requests} == {
        (f"Bearer {KEY}", 0, "Shout.")
    }


def test_a_second_run_asks_only_for_what_is_missing(server, generate):
    server.reply = lambda text, _: (
        failure(500) if text == "b" else completion(text, "length" if text == "c" else "stop")
    )
    generate(list("abc")).refused("1 row of 3", "in.jsonl:2: the server said 500")
    server.prompts.clear()
    server.reply = lambda text, _: completion(text)
    assert "reused 1 answer" in generate(list("dabc"), "--max_new_tokens=2000").ok().err
    assert sorted(server.prompts) == list("bcd")
    for change in (["--no-reuse"], ["--system=Other."], ["--temperature=1"]):
        assert "1 request." in generate(["a"], *change).ok().err
    server.created += 1  # the name stands for another model now
    assert "1 request." in generate(["a"]).ok().err


def test_twins_get_other_samples_whatever_their_place(server):
    server.reply = lambda _, request: completion(str(request["seed"]))
    first, second = (ServedModel("big", server.url).generate(list(texts), Sampling(1)) for texts in ("aab", "baa"))
    assert first[0] != first[1] and second == [first[2], *first[:2]] and len(server.requests) == 3


def test_it_waits_out_a_429_a_500_and_a_timeout(server):
    replies = iter([failure(429), failure(500), None, completion("at last")])
    server.reply = lambda *_: next(replies) or (time.sleep(1), failure(500))[1]
    assert ServedModel("big", server.url, timeout=0.5).generate(["a"])[0].text == "at last"


def test_a_setting_that_a_model_lacks_is_left_out(server):
    def reply(text, request):
        lacking = [name for name in ("max_tokens", "temperature") if name in request]
        return failure(400, param=lacking[0], code="unsupported_parameter") if lacking else completion("yes")

    server.reply = reply
    assert ServedModel("big", server.url).generate(["a"], max_new_tokens=7)[0].text == "yes"
    assert server.requests[-1]["max_completion_tokens"] == 7


@pytest.mark.parametrize(("status", "words"), [(401, "OPENAI_API_KEY"), (404, "/v1"), (307, "/v1"), (503, "in a row")])
def test_a_server_that_fails_for_all_stops_it_soon_and_the_key_is_nowhere(server, generate, status, words):
    server.reply = lambda *_: failure(status, f"Bad key {KEY}")
    outcome = generate(list(map(str, range(200)))).refused(words)
    cached = b"".join(path.read_bytes() for path in Path(os.environ["STAGELM_CACHE"], "answers").iterdir())
    assert KEY not in outcome.err + outcome.out and KEY.encode() not in cached and len(set(server.prompts)) < 100


def test_nothing_is_sent_to_a_server_that_is_not_named(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    asking = ["generate", "openai:big", "--prompt=a"]
    command(*asking, cwd=tmp_path).refused("--base_url")
    assert (
        KEY not in command(*asking, "--base_url", server.url.replace("//", f"//me:{KEY}@"), cwd=tmp_path).refused().err
    )
    command(*asking, "--base_url", server.url, "--dtype=int8", cwd=tmp_path).refused("--dtype does not apply")
    assert not server.requests


def test_only_whole_answers_become_training_rows_and_the_card_says_whose_they_are(server, generate, tmp_path):
    bad = {"cut": completion("half", "length"), "no": completion(None, refusal="No."), "blank": completion(" ")}
    server.reply = lambda text, _: bad.get(text) or completion(text.upper())
    rows = ["a", *bad, {"text": "b"}, {"messages": [{"role": "user", "content": "c"}]}, {"prompt": "d", "answer": "e"}]
    written = read_jsonl(generate([*rows, {"prompt": "f", "response": "g"}]).ok().out)
    assert [(row["response"], row["finish_reason"]) for row in written[1:4]] == [
        (None, reason) for reason in ("length", "refused", "empty")
    ]
    read = list(Source(tmp_path / "out.jsonl").samples())
    assert [row.texts() for row in read if not isinstance(row, Notice)] == [
        ["a", "A"],
        ["b", "B"],
        ["c", "C"],
        ["d", "e"],
        ["f", "g"],
    ]
    assert [row.action for row in read[1:4]] == ["filtered"] * 3
    data = {"train": str(tmp_path / "out.jsonl"), "epochs": 1}
    run = stagelm.fit("tiny", model=TINY, data=data, run_dir=tmp_path / "run", verdict={"rows": 0})
    assert "`openai:big` labelled 3 rows of `out.jsonl`" in (run.model / "README.md").read_text()


def test_labels_make_a_table_and_the_teacher_stands_beside_its_student(server, generate, tmp_path):
    server.reply = lambda text, _: completion(json.dumps({"label": text[0]}))
    rows = [{"text": f"{letter} {i}"} for i in range(4) for letter in "abz"]
    written = read_jsonl(generate(rows, "--labels", "a", "b").ok().out)
    assert [(row["label"], row["finish_reason"]) for row in written[:3]] == [
        ("a", "stop"),
        ("b", "stop"),
        (None, "invalid"),
    ]
    assert server.requests[0]["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"] == ["a", "b"]
    settings = {"model.base": save_encoder(tmp_path / "base"), "data.train": str(tmp_path / "out.jsonl")}
    run = stagelm.fit(["classifier", settings], run_dir=tmp_path / "run", verdict={"rows": 0})
    assert "labelled 8 rows" in (run.model / "README.md").read_text()
    test = [{"text": text, "label": "a"} for text in ("a 7", "a 8", "b 7", "z 7")]
    scores = stagelm.evaluate(["openai:big", run], test, base_url=server.url, output=tmp_path / "scores").scores
    assert {s["metric"]: s["value"] for s in scores if s["model"] == "openai:big"}["accuracy"] == 0.5


def test_a_score_is_never_that_of_a_server_that_was_down(server):
    rows = [{"prompt": text, "answer": "A"} for text in "abc"]
    server.reply = lambda text, _: failure(500) if text == "b" else completion(text.upper())
    with pytest.raises(StagelmError, match="no answer to 1 row"):
        stagelm.evaluate("openai:big", rows, base_url=server.url)
    server.reply = lambda text, _: completion("A")
    [score] = stagelm.evaluate("openai:big", rows, base_url=server.url, metrics="exact_match").scores
    assert score["value"] == pytest.approx(2 / 3)
