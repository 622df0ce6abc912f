import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagelm import StagelmError
from stagelm.encoding.decoding import decode
from stagelm.encoding.training import train_bpe, train_hybrid
from stagelm.generation import stop_texts
from stagelm.generation.stop_texts import GrowingText, as_texts, before_stop, unescaped

CORPUS = ["ab ab a b\nab é ba"] * 5
TOKENIZERS = [train_hybrid(CORPUS, 300), train_bpe(CORPUS, 300), train_bpe(CORPUS, 300, add_prefix_space=True)]
LETTERS = "ab \né日😀\ufffd"


@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=["hybrid", "bpe", "prefix space"])
@given(
    text=st.text(LETTERS, min_size=8, max_size=30), stop=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)
)
def test_it_stops_at_the_first_token_that_completes_a_text_and_takes_nothing_back(tokenizer, text, stop):
    tokens, growing, shown = tokenizer.encode(text, add_special_tokens=False), GrowingText(tokenizer, stop), ""
    for count in range(1, len(tokens) + 1):
        written = decode(tokenizer, tokens[:count])
        assert growing.grow(tokens[:count]) == any(end in written for end in stop)
        assert before_stop(written, stop).startswith(shown)
        if growing.has_stopped:
            break
        assert growing.certain().startswith(shown) and (stop or growing.certain() == written)
        shown = growing.certain()


def test_the_work_for_a_token_does_not_grow_with_the_answer(monkeypatch):
    sizes = []
    monkeypatch.setattr(stop_texts, "decode", lambda tokenizer, ids: sizes.append(len(ids)) or decode(tokenizer, ids))
    tokens, growing = TOKENIZERS[0].encode("ab 日" * 200, add_special_tokens=False), GrowingText(TOKENIZERS[0], ["x"])
    assert not any(growing.grow(tokens[:count]) for count in range(1, len(tokens))) and max(sizes) <= 4


def test_typed_escapes_and_an_empty_text():
    assert unescaped([r"a\n\t", r"\\n", r"\boxed"]) == ("a\n\t", r"\n", r"\boxed")
    with pytest.raises(StagelmError, match="empty"):
        as_texts("")
