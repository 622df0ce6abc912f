import json
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import write_jsonl
from transformers import AutoTokenizer

from stagelm import StagelmError
from stagelm.encoding.decoding import decode
from stagelm.encoding.storage import fingerprint, from_texts, to_texts
from stagelm.encoding.training import SMALLEST_VOCABULARY, train_bpe, train_hybrid

CORPUS = ["I_TURN_LEFT I_TURN_LEFT jump twice", "日本語の文章です。日本", "  indented café 🙂"] * 3


@pytest.fixture(scope="module", params=["bpe", "whitespace", "hybrid"])
def reloaded(request, tmp_path_factory):
    if request.param == "hybrid":
        tokenizer = train_hybrid(CORPUS, 270)
    else:
        tokenizer = train_bpe(CORPUS, 400, whitespace_only=request.param == "whitespace")
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return AutoTokenizer.from_pretrained(folder)


def pieces(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@given(text=st.text(st.characters(exclude_categories=["Cs"], max_codepoint=0x1F9FF)))
@example(text="  two leading spaces, 未知の漢字 👩‍👩‍👧 <0x80> ▁ a . b n't\r\n\t\x00\ufffd")
def test_normalised_text_round_trips(reloaded, text):
    if normalizer := reloaded.backend_tokenizer.normalizer:
        text = normalizer.normalize_str(text)
    ids = pieces(reloaded, text)
    assert reloaded.unk_token_id not in ids
    assert reloaded.decode(ids) == decode(reloaded, ids) == text


def test_special_tokens_come_first_and_frame_a_chat(reloaded):
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
    assert reloaded.convert_ids_to_tokens(range(9)) == names
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": " ho"}]
    ids = reloaded.apply_chat_template(messages)["input_ids"]
    assert ids == [0, 6, *pieces(reloaded, "hi"), 7, *pieces(reloaded, " ho"), 2]


def test_a_cut_never_shows_half_a_character(reloaded):
    text = "a未知🙂b鬱"
    ids = pieces(reloaded, text)
    shown = [decode(reloaded, ids[:end]) for end in range(len(ids) + 1)]
    assert set(shown) == {text[:end] for end in range(len(text) + 1)}


def test_a_tokenizer_survives_a_checkpoint(reloaded):
    assert fingerprint(from_texts(to_texts(reloaded))) == fingerprint(reloaded)


@pytest.mark.parametrize("form", ["nfkc", "nfc", "none"])
def test_bpe_normalises_as_asked(form):
    tokenizer, text = train_bpe(CORPUS, 300, normalization=form), "ﬁ e\u0301"
    assert tokenizer.decode(pieces(tokenizer, text)) == (
        text if form == "none" else unicodedata.normalize(form.upper(), text)
    )


def test_only_whitespace_splitting_joins_across_punctuation():
    assert len(pieces(train_bpe(CORPUS, 400, whitespace_only=True), "I_TURN_LEFT I_TURN_LEFT")) == 2
    assert len(pieces(train_bpe(CORPUS, 400), "I_TURN_LEFT")) == 5


def test_bpe_keeps_its_limits():
    def learned(**options):
        return [
            t for t, i in train_bpe(["abcdefgh"] * 3 + ["xy"], 400, **options).vocab.items() if i >= SMALLEST_VOCABULARY
        ]

    assert max(map(len, learned(max_token_length=4))) == 4
    assert "xy" in learned(min_frequency=1) and "xy" not in learned()
    assert len(train_bpe(CORPUS, 270)) == 270
    with pytest.raises(StagelmError, match="vocab_size must be at least 265"):
        train_bpe(CORPUS, 100)


def test_frequent_text_cannot_earn_a_special_id():
    tokenizer = train_bpe(["</s>"] * 50, 400, whitespace_only=True)
    assert tokenizer.eos_token_id not in tokenizer.encode("</s>", split_special_tokens=True)


def test_hybrid_gives_tokens_to_the_most_frequent_characters():
    tokenizer = train_hybrid(["語語語 日日 本 e\u0301e\u0301e\u0301e\u0301"], SMALLEST_VOCABULARY + 3)
    assert [len(pieces(tokenizer, char)) for char in ("a", "é", "語", "日", "本", "🙂")] == [1, 1, 1, 1, 3, 4]


def test_the_command_reads_a_folder_in_order_and_reports(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/b.txt").write_text("zebra\n" * 50)
    (tmp_path / "in/a.txt").write_text("apple apricot\nskipped\n" * 5)
    flags = ["--stride", 2, "--max_lines", 5, "--max_chars", 5]
    outcome = stagelm("tokenizer", "--input", "in", "--output", "out", *flags, cwd=tmp_path).ok()
    assert "9 scanned, 5 used, 5 cut" in outcome.out and "Characters a token: 5.00" in outcome.out
    vocabulary = json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["vocab"]
    assert "apple" in vocabulary and not {"ze", "ra", "sk", "ed", "ot"} & vocabulary.keys()
    stagelm("tokenizer", "--input", "in", "--output", "out", cwd=tmp_path).refused("out exists already")


def test_the_command_learns_the_text_of_jsonl_not_its_syntax(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "猫", "answer": "犬", "note": "鳥"}] * 2 + [7])
    outcome = stagelm("tokenizer", "--input", "a.jsonl", "--output", "out", "--kind", "hybrid", cwd=tmp_path).ok()
    assert "a.jsonl:3: skipped" in outcome.err
    assert {"猫", "犬", "鳥"} & AutoTokenizer.from_pretrained(tmp_path / "out").vocab.keys() == {"猫", "犬"}


@pytest.mark.parametrize(
    ("name", "message"), [("gone.txt", "no file gone.txt"), (".", "no *.txt"), ("e.md", "no usable")]
)
def test_the_command_names_missing_input(tmp_path, name, message):
    (tmp_path / "e.md").write_text("\n")
    stagelm("tokenizer", "--input", name, "--output", "out", cwd=tmp_path).refused(message)
    assert not (tmp_path / "out").exists()
