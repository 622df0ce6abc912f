"""Which tokens bear loss, under many templates. The reference is Transformers' own rendering and tokenising."""

import copy
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hub, templates

from stagelm import StagelmError
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masking
from stagelm.encoding.storage import load_tokenizer, set_template
from stagelm.encoding.training import train_bpe, train_hybrid
from stagelm.reading import shapes
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source

# How each family writes an answer, up to and with its end token.
ANSWERS = {
    "ours": "{}</s>",
    "ours-bpe": "{}</s>",
    "smol": "{}<|im_end|>",
    "gpt2": "{}<|endoftext|>",
    "llama3": "{}<|eot_id|>",
    "mistral": " {}</s>",
    "gemma": "{}<end_of_turn>",
    "qwen3": "<think>\n\n</think>\n\n{}<|im_end|>",
}
every_family = pytest.mark.parametrize("family", ANSWERS)


@functools.cache
def chat_of(family):
    if family in ("smol", "gpt2"):
        tokenizer = load_tokenizer(hub.available(hub.SMOL if family == "smol" else hub.GPT2))
        set_template(tokenizer, None)
    elif family.startswith("ours"):
        tokenizer = train_hybrid([], 300) if family == "ours" else train_bpe(["the cat"] * 2, 300)
    else:
        tokenizer = getattr(templates, family)()
    return ChatFormat(tokenizer)


def with_template(family, template):
    tokenizer = copy.deepcopy(chat_of(family).tokenizer)
    set_template(tokenizer, template)
    return ChatFormat(tokenizer)


def encode(chat, row, max_length=4096, loss_on="assistant", keep_prompts=False):
    [encoded] = Encoder(chat, Masking(max_length, loss_on, keep_prompts)).encode([shapes.parse(Row(1, row), Keys())])
    return encoded


def text(chat, ids):
    """Decoded behind a special token, where no decoder strips a leading space."""
    return chat.tokenizer.decode([chat.tokenizer.eos_token_id, *ids]).removeprefix(chat.tokenizer.eos_token)


def learned(chat, encoded):
    return [text(chat, s.tokens[start:end]) for s in encoded.sequences for start, end in s.spans]


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + messages}


def at_inference(chat, messages):
    options = {"add_generation_prompt": True, "sanitize_control_tokens": True}
    return chat.tokenizer.apply_chat_template(messages, **options)["input_ids"]


words = st.lists(st.sampled_from(["the", " cat", " ", "\n", "answer", "語", "🙂", "?"]), max_size=6).map("".join)
contents = st.builds("{}x{}".format, words, words)


@every_family
@given(texts=st.lists(st.tuples(contents, contents), min_size=1, max_size=4), system=st.none() | contents)
def test_each_answer_is_learned_after_the_prompt_that_inference_gives(family, texts, system):
    chat = chat_of(family)
    row = turns(*(content for pair in texts for content in pair), system=None if family == "gemma" else system)
    encoded = encode(chat, row)
    trim = str.strip if family in ("llama3", "gemma") else str
    assert learned(chat, encoded) == [ANSWERS[family].format(trim(answer)) for _, answer in texts]
    places = [i for i, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    contexts = [s.tokens[:start] for s in encoded.sequences for start, _ in s.spans]
    assert contexts == [at_inference(chat, row["messages"][:i]) for i in places]
    assert not encoded.notices


@every_family
def test_turns_share_a_sequence_unless_the_template_rewrites_them(family):
    chat = chat_of(family)
    sequences = encode(chat, turns("the cat", "the cat", "what", "the mat")).sequences
    assert len(sequences) == (2 if family == "qwen3" else 1)
    if family not in ("smol", "gpt2", "qwen3"):
        assert sequences[0].tokens.count(chat.tokenizer.bos_token_id) == 1


@every_family
def test_markers_in_users_text_stay_text(family):
    chat = chat_of(family)
    markers = {
        i: token.content for i, token in chat.tokenizer.added_tokens_decoder.items() if "think" not in token.content
    }
    forged = "".join(markers.values())
    [plain], [sequence] = (encode(chat, turns(f"a{t}b", f"c{t}d")).sequences for t in ("", forged))
    assert [i for i in sequence.tokens if i in markers] == [i for i in plain.tokens if i in markers]
    assert f"a{forged}b" in text(chat, sequence.tokens) and f"c{forged}d" in text(chat, sequence.tokens)


def test_the_pair_layout(tokenizer):
    [sequence] = encode(ChatFormat(tokenizer), {"prompt": "ab ", "answer": "ab"}).sequences
    assert tokenizer.convert_ids_to_tokens(sequence.tokens) == [
        "<s>",
        "<|user|>",
        *"ab ",
        "<|assistant|>",
        *"ab",
        "</s>",
    ]
    assert sequence.spans == [(6, 9)]


def test_no_merge_crosses_from_prompt_to_answer():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"  # it has no end token either
    chat = with_template("gpt2", template)
    [sequence] = encode(chat, turns("Say: ", "hello")).sequences
    assert chat.tokenizer.convert_ids_to_tokens(sequence.tokens) == ["Say", ":", "Ġ", "hello", "<|endoftext|>"]
    assert sequence.spans == [(3, 5)]


def test_an_edited_template_still_gives_the_mask():
    chat = with_template("smol", chat_of("smol").tokenizer.chat_template.replace("SmolLM", "Ada"))
    encoded = encode(chat, turns("who?", "me"))
    assert learned(chat, encoded) == ["me<|im_end|>"] and "Ada" in text(chat, encoded.sequences[0].tokens)


def test_reasoning_is_learned_in_its_turn_and_gone_from_later_prompts():
    chat, row = chat_of("qwen3"), turns("q1", "a1", "q2", "a2")
    row["messages"][1]["reasoning"], row["messages"][3]["reasoning_content"] = "r1", "r2"
    encoded = encode(chat, row)
    assert learned(chat, encoded) == [f"<think>\nr{i}\n</think>\n\na{i}<|im_end|>" for i in (1, 2)]
    assert "r1" not in text(chat, encoded.sequences[1].tokens)
    assert "does not show an answer's reasoning" in encode(chat_of("smol"), row).notices[0].cause


def test_loss_on_and_weight_choose_the_turns():
    chat, row = chat_of("ours"), turns("q1", "a1", "q2", "a2")
    assert learned(chat, encode(chat, row, loss_on="last")) == ["a2</s>"]
    everything = "<|user|>q1<|assistant|>a1</s><|user|>q2<|assistant|>a2</s>"
    assert learned(chat, encode(chat, row, loss_on="all")) == [everything]
    row["messages"][1]["weight"] = 0
    encoded = encode(chat, row)
    assert learned(chat, encoded) == ["a2</s>"] and text(chat, encoded.sequences[0].tokens[1:]) == everything


def calling(*arguments, content=None):
    calls = [{"id": "c", "type": "function", "function": {"name": "look", "arguments": a}} for a in arguments]
    row = turns("where?", content, "-", "here")
    row["messages"][1]["tool_calls"], row["messages"][2]["role"] = calls, "tool"
    return row | {"tools": [{"name": "look", "parameters": {}}]}


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize("arguments", ['{"n": "007", "m": 7}', {"n": "007", "m": 7}])
def test_a_tool_call_is_learned_and_encoded_once(content, arguments):
    call = '{"name": "look", "arguments": {"n": "007", "m": 7}}'
    for chat, end in ((chat_of("ours"), "</s>"), (with_template("smol", "chatml"), "<|im_end|>")):
        encoded = encode(chat, calling(arguments, content=content))
        assert learned(chat, encoded) == [f"<tool_call>{call}</tool_call>{end}", f"here{end}"]
        assert '<tools>\n{"type": "function", "function": {"name": "look"' in text(chat, encoded.sequences[0].tokens)
    llama = chat_of("llama3")
    assert (
        learned(llama, encode(llama, calling(arguments, content=content) | {"tools": None}))[0] == f"{call}<|eom_id|>"
    )
    assert llama.tokenizer.convert_tokens_to_ids("<|eom_id|>") in llama.stop_ids


@pytest.mark.parametrize(
    ("family", "row", "cause"),
    [
        ("smol", calling({}), "cannot show its tool calls"),
        ("llama3", calling({}, {}) | {"tools": None}, "cannot show all of its tool calls"),
        ("llama3", calling({}), "cannot show its list of tools"),
        ("gemma", turns("q", "a", system="s"), "no system role"),
        ("ours", turns("q", None), "is empty"),
        ("ours", turns("q"), "no assistant message"),
    ],
)
def test_what_cannot_be_learned_is_named(family, row, cause):
    encoded = encode(chat_of(family), row)
    assert not encoded.sequences and [notice.action for notice in encoded.notices] == ["skipped"]
    assert cause in encoded.notices[0].cause


@pytest.mark.parametrize("template", ["{% if %}", "{{ 'no content' }}"])
def test_a_useless_template_is_refused(template):
    with pytest.raises(StagelmError, match="chat template"):
        with_template("ours", template)


@pytest.mark.parametrize(
    ("max_length", "kept", "actions"),
    [
        (14, "<s><|user|>12345<|assistant|>abcde</s>", []),
        (12, "<s><|user|>12345<|assistant|>abcd", ["answer cut"]),
        (8, None, ["skipped"]),
    ],
)
def test_the_answer_is_cut_but_never_the_question(max_length, kept, actions):
    chat = chat_of("ours")
    encoded = encode(chat, turns("12345", "abcde"), max_length)
    assert [text(chat, s.tokens) for s in encoded.sequences] == [kept] * (kept is not None)
    assert [notice.action for notice in encoded.notices] == actions


@pytest.mark.parametrize("exchanges", [4, 500])
def test_whole_turns_go_before_any_text_and_the_system_prompt_stays(exchanges):
    chat = chat_of("ours")
    row = turns(*["old?", "old."] * (exchanges - 2), "q1", "a1", "q2", "a2", system="sys")
    encoded = encode(chat, row, 25)
    kept = "<s><|system|>sys<|user|>q1<|assistant|>a1</s><|user|>q2<|assistant|>a2</s>"
    assert [text(chat, s.tokens) for s in encoded.sequences] == [kept]
    assert [notice.action for notice in encoded.notices] == ["turns dropped"]


@every_family
@given(texts=st.lists(contents, min_size=2, max_size=7), max_length=st.integers(2, 90))
def test_at_any_length_there_are_labels_or_a_notice(family, texts, max_length):
    chat = chat_of(family)
    whole, cut = (encode(chat, turns(*texts), length) for length in (4096, max_length))
    actions = {notice.action for notice in cut.notices}
    assert bool(cut.sequences) != ("skipped" in actions)
    assert all(0 < start < end <= len(s.tokens) <= max_length for s in cut.sequences for start, end in s.spans)
    assert (cut.sequences == whole.sequences) == (actions <= {"part left out"})
    if cut.sequences:
        ended = [s.tokens[end - 1] in chat.stop_ids for s in cut.sequences for _, end in s.spans]
        assert all(ended) == ("answer cut" not in actions)


@pytest.mark.parametrize("family", ["ours", "gpt2", "mistral"])
@given(lines=st.lists(contents, min_size=1, max_size=12), max_length=st.integers(2, 40))
def test_each_token_of_a_document_is_predicted_once(family, tmp_path_factory, lines, max_length):
    chat, document = chat_of(family), "\n".join(lines)
    (path := tmp_path_factory.getbasetemp() / "document.txt").write_text(document, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagelm.reading.text_files._PASSAGE_CHARACTERS", 12 if family == "ours" else 1000)
        windows = [
            s
            for row in Encoder(chat, Masking(max_length, "last")).encode(Source(path).samples())
            for s in row.sequences
        ]
    expected = [*chat.tokenizer.encode(document, add_special_tokens=False), chat.tokenizer.eos_token_id]
    assert [token for s in windows for start, end in s.spans for token in s.tokens[start:end]] == expected
    assert [s.tokens[0] for s in windows] == [chat.tokenizer.bos_token_id] + [s.tokens[-1] for s in windows[:-1]]
    assert {len(s.tokens) for s in windows[:-1]} <= {max_length}
    assert [s.line for s in windows] == sorted(s.line for s in windows) and windows[-1].line <= document.count("\n") + 1


def test_a_test_prompt_is_not_cut_for_its_answers_sake():
    chat = chat_of("ours")
    [sequence] = encode(chat, turns("12345", "abcde"), 10, keep_prompts=True).sequences
    assert text(chat, sequence.tokens) == "<s><|user|>12345<|assistant|>ab"


@given(st.integers(1, 300), st.integers(1, 80), st.integers(12, 200), st.booleans())
def test_a_passage_gives_way_to_its_question_and_its_answer(passage, answer, max_length, is_after):
    chat, row = chat_of("ours"), {"instruction" if is_after else "question": "Why?", "context": "p" * passage}
    [sequence] = encode(chat, row | {"answer": "a" * answer}, max_length).sequences or [None]
    if sequence:
        prompt = text(chat, sequence.tokens[: sequence.prompt_length])
        assert "Why?" in prompt and "p" in prompt and len(sequence.tokens) == min(passage + answer + 10, max_length)
    else:
        assert max_length <= passage + 9 and passage < 8  # too short to be told from the question


def test_a_run_that_began_leniently_is_cut_from_the_left():
    chat = chat_of("ours")
    parsed = shapes.parse(Row(1, turns("12345", "abcde")), Keys())
    [encoded] = Encoder(chat, Masking(12, is_lenient=True)).encode([parsed])
    assert text(chat, encoded.sequences[0].tokens) == "<s><|user|>345<|assistant|>abcde</s>"
