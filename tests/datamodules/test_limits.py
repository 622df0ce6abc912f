"""Very long rows, conversations and words give the result of the plain way, without its cost."""

import gzip
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import write_jsonl
from support.examples import inspected, save_tokenizer

from stagelm.encoding import long_texts, masking, training
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.rendering import Renderer
from stagelm.reading.conversation import Conversation

TEXT = " ".join(f"word{i * i % 97}" + "\n" * (i % 11 == 0) for i in range(900))


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits") / "words"
    training.train_bpe([TEXT], 400).save_pretrained(folder)
    return folder


@given(st.text(" \nab", max_size=60), st.integers(1, 9))
def test_slices_make_up_the_text_and_end_between_words_where_they_can(text, most):
    parts = list(long_texts.slices(text, most))
    assert "".join(parts) == text and all(len(part) <= most for part in parts)
    for part, following in pairwise(parts):
        assert following[0].isspace() or not re.search(r"\S\s", part)


@pytest.mark.parametrize("row", [{"prompt": TEXT, "answer": "a"}, {"prompt": "a", "answer": TEXT}, {"text": TEXT}])
def test_a_very_long_text_gives_the_tokens_that_it_would_give_whole(words, tmp_path, monkeypatch, row):
    path = write_jsonl(tmp_path / "rows.jsonl", [row])
    plain = inspected(path, words, "--max_length=400")
    monkeypatch.setenv("STAGELM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(long_texts, "LONG", 1000)
    monkeypatch.setattr(long_texts.slices, "__defaults__", (300,))
    sliced = inspected(path, words, "--max_length=400")
    assert (sliced.texts, sliced.learned) == (plain.texts, plain.learned)
    assert ("characters more that were not tokenised" in sliced.report) == ("text" not in row)


def test_a_row_of_20_million_characters_is_cut_before_it_is_tokenised(words, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "word1 " * 3_400_000 + "last", "answer": "a"}])
    result = inspected(path, words, "--max_length=500")
    assert result.texts[0].endswith("last<|assistant|>a</s>") and "prompt cut" in result.report
    assert int(result.report.partition(", and ")[2].split()[0].replace(",", "")) > 19_000_000


@pytest.mark.parametrize(("name", "line"), [("rows.jsonl", b"\n"), ("rows.csv", b",,\r\n"), ("rows.txt", b" \n")])
def test_hundreds_of_megabytes_of_empty_lines_are_refused_early(words, tmp_path, name, line):
    first = b"prompt,answer\na,b\n" if "csv" in name else b'{"prompt": "a", "answer": "b"}\n'
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(first) + gzip.compress(line * 1_000_000) * 200)
    outcome = stagelm("inspect", f"{name}.gz", "--tokenizer", words, cwd=tmp_path).refused("lines are empty", name)
    assert "of its first 1,100,0" in outcome.err


def chat(turns):
    messages = [{"role": "system", "content": "be brief"}]
    for i in range(turns):
        messages += [
            {"role": "user", "content": f"q{i}"},
            {"role": "assistant", "content": f"a{i}", "weight": min(i % 7, 1)},
        ]
    return messages


@pytest.mark.parametrize("template", ["chatml", "plain", "stripped_thought"])
@pytest.mark.parametrize("max_length", [700, 10_000])
def test_a_long_conversation_is_masked_as_turn_by_turn(tmp_path, monkeypatch, pytestconfig, template, max_length):
    file = pytestconfig.rootpath / f"tests/cases/templates/{template}.jinja"
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template=str(file) if file.exists() else template)
    messages = chat(40)
    messages[8]["content"] = "<think>hm</think>so"
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}])
    quick = inspected(path, tokenizer, f"--max_length={max_length}")
    monkeypatch.setenv("STAGELM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(masking, "spans_in_one_sequence", lambda *_: None)
    assert quick == inspected(path, tokenizer, f"--max_length={max_length}")


def test_ten_times_the_turns_render_ten_times_the_messages(tokenizer, monkeypatch):
    rendered, render = [], Renderer.render
    monkeypatch.setattr(
        Renderer, "render", lambda self, c, *a, **k: rendered.append(len(c.messages)) or render(self, c, *a, **k)
    )
    masker, costs = masking.Masker(ChatFormat(tokenizer), masking.Masking(100_000)), []
    for turns in (200, 2000):
        rendered.clear()
        assert len(masker.render(Conversation(chat(turns))).spans) == sum(i % 7 > 0 for i in range(turns))
        costs.append(sum(rendered))
    assert costs[1] < 12 * costs[0]


def test_turns_that_cannot_share_a_sequence_have_a_limit(tmp_path, pytestconfig):
    tokenizer = save_tokenizer(
        tmp_path / "t", template=str(pytestconfig.rootpath / "tests/cases/templates/stripped_thought.jinja")
    )
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>hm</think>a"}] * 3000
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": turns}))
    stagelm("inspect", "rows.jsonl", "--tokenizer", tokenizer, cwd=tmp_path).refused("past the limit", "loss_on")


def test_a_long_word_is_counted_in_parts_and_shorter_words_as_ever(monkeypatch):
    seen, slices = [], training.slices
    sliced = training.train_bpe([TEXT], 400).backend_tokenizer.to_str()
    monkeypatch.setattr(training, "slices", lambda text, most: [text])
    assert len(TEXT) > 4096 and sliced == training.train_bpe([TEXT], 400).backend_tokenizer.to_str()
    monkeypatch.setattr(training, "slices", lambda *arguments: seen.extend(slices(*arguments)) or seen)
    tokenizer = training.train_bpe(["ab" * 50_000], 300)
    assert max(map(len, seen)) == 4096 and tokenizer.decode(tokenizer.encode("ab" * 999)[1:]) == "ab" * 999
