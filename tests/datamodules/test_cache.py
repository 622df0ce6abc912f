import copy

import pytest
from support.data import pairs, write_jsonl

from stagelm import files
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.encoding.masking import Masking
from stagelm.encoding.storage import set_template
from stagelm.reading.keys import Keys
from stagelm.reading.sources import Source


@pytest.fixture
def load(tmp_path, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", pairs(5))

    def load(name="a.jsonl", tokenizer=tokenizer, loss_on="assistant", max_length=99, **keys):
        source = Source(tmp_path / name, Keys(**keys))
        return TokenCache(tmp_path / "cache", tokenizer).open(
            source, files.sha256(source.path), Masking(max_length, loss_on)
        )

    return load


def test_a_large_file_comes_back_whole(tmp_path, tokenizer, load):
    rows = pairs(400)
    write_jsonl(tmp_path / "big.jsonl", [row | {"prompt": row["prompt"] + "." * 900} for row in rows])
    tokenized = load("big.jsonl", max_length=1000)
    examples = [tokenized[i] for i in range(len(tokenized))]
    assert [tokenizer.decode(e.tokens[e.loss_mask]) for e in examples] == [row["answer"] + "</s>" for row in rows]
    assert [example.line for example in examples] == list(range(1, 401))


def test_the_same_content_is_tokenised_once(tmp_path, load, monkeypatch):
    first = load()
    (tmp_path / "a.jsonl").rename(tmp_path / "b.jsonl")
    monkeypatch.setattr("stagelm.datamodules.tokens.cache.Encoder", None)
    again = load("b.jsonl")
    assert again[4].tokens.tolist() == first[4].tokens.tolist() and again[4].file.endswith("b.jsonl")


def test_content_tokenizer_and_settings_each_give_other_tokens(tmp_path, tokenizer, load):
    set_template(plain := copy.deepcopy(tokenizer), "plain")
    changes = [{}, {"tokenizer": plain}, {"loss_on": "all"}, {"max_length": 8}, {"text": "prompt"}]
    examples = [load(**change)[0] for change in changes]
    write_jsonl(tmp_path / "a.jsonl", pairs(5, seed=1))
    assert len({(e.tokens.tobytes(), e.loss_mask.tobytes()) for e in [*examples, load()[0]]}) == 6


def test_a_damaged_or_unfinished_entry_is_built_again(tmp_path, load, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("stagelm.datamodules.tokens.cache._append", None)
        load()
    assert not list(tmp_path.glob("cache/tokens/*/*"))
    expected = load()[4].tokens.tolist()
    next(tmp_path.glob("cache/tokens/*/tokens.bin")).write_bytes(b"")
    assert load()[4].tokens.tolist() == expected
