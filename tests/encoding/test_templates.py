"""Templates with a thought, an odd end or arguments teach well-formed turns, and say what they strip."""

import functools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import TINY, pairs, write_config, write_jsonl
from support.examples import inspected, save_tokenizer
from transformers import AutoTokenizer

from stagelm import StagelmError
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.storage import load_tokenizer, set_template
from stagelm.reading.conversation import Conversation

CASES = Path(__file__).parents[1] / "cases/templates"
ASK = {"role": "user", "content": "Which city?"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "tide", "arguments": {"port": "Brest"}}]}
MARKERS = ["<over>", "<ask>", "<bot>", "<call>", "<last>"]


def template(answer="{{ m.content }}<over>", prompt="", tool="<ask>{{ m.content }}<over>"):
    turn = f"{{% if m.role == 'assistant' %}}<bot>{answer}{{% elif m.role == 'tool' %}}{tool}"
    turn += "{% else %}<ask>{{ m.content }}<over>{% endif %}"
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}<bot>{prompt}{{% endif %}}"


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    @functools.cache
    def saved(text):
        return save_tokenizer(tmp_path_factory.mktemp("templates") / "tokenizer", MARKERS, text, eos_token="<over>")

    return saved


@pytest.fixture
def teach(tmp_path, tokenizer_with):
    def teach(text, *messages, flags=(), **row):
        folder = tokenizer_with(text)
        return inspected(write_jsonl(tmp_path / "t.jsonl", [{"messages": [ASK, *messages], **row}]), folder, *flags)

    return teach


@pytest.mark.parametrize("case", json.loads((CASES / "cases.json").read_text()), ids=lambda case: case["name"])
def test_a_turn_is_well_formed(tmp_path, case):
    named = {"bos_token": case["bos"], "eos_token": case["eos"]}
    folder = save_tokenizer(tmp_path / "tokenizer", case["special_tokens"], str(CASES / case["template"]), **named)
    found = inspected(write_jsonl(tmp_path / "t.jsonl", [case["row"]]), folder)
    assert found.learned == [case["learned"]] and case.get("must_report", "No row is skipped") in found.report


OWN_THOUGHT = "{% if m.reasoning_content %}<mull>{{ m.reasoning_content }}</mull>{% endif %}{{ m.content }}<over>"
STRIPPING = "{{ m.content.rpartition('</think>')[2].lstrip() }}<over>"


@pytest.mark.parametrize(
    "message",
    [
        {"content": "A", "reasoning_content": "R"},
        {"content": "<think>R</think>A"},
        {"content": "R</think>A"},
    ],
)
@pytest.mark.parametrize(
    ("text", "learned"),
    [
        (template(OWN_THOUGHT), "<mull>R</mull>A"),
        (template(OWN_THOUGHT, "<mull>"), "R</mull>A"),
        (template(STRIPPING, "<think>\n"), "R\n</think>\n\nA"),
        (template("<think>{{ m.content }}<over>", "<think>"), "R</think>A"),
        (template("<think></think>{{ m.content }}<over>"), "<think>R</think>A"),
        (template(prompt="<think></think>"), "A"),
        (template("<think></think>{{ m.content }}<over>", "<think></think>"), "A"),
        (template(STRIPPING), "A"),
    ],
    ids=range(8),
)
def test_reasoning_lands_in_the_thought_or_is_reported(teach, message, text, learned):
    found = teach(text, {"role": "assistant"} | message)
    assert found.learned == [[learned + "<over>"]] and ("reasoning" in found.report) == (learned == "A")


def test_a_thought_that_never_closes_is_refused(tmp_path):
    folder = save_tokenizer(tmp_path / "t", MARKERS, template(prompt="<think>"), eos_token="<over>")
    path = write_jsonl(tmp_path / "t.jsonl", [{"prompt": "q", "answer": "<think>cut off"}])
    stagelm("inspect", path, "--tokenizer", folder, cwd=tmp_path).refused("never closes it")
    flags = ["--tokenizer", folder, "--chat_template", template(prompt="<|think_on|>")]
    stagelm("inspect", path, *flags, cwd=tmp_path).refused("never shows what closes it")


CALLING = "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}"
WRITTEN = '{"name": "tide", "arguments": {"port": "Brest"}}'


def test_a_result_bears_no_loss_and_no_empty_turn_follows_a_call(teach):
    rest = CALL, {"role": "tool", "content": "14:05"}, {"role": "assistant", "content": "A"}
    goes_on = template(CALLING + "<call>{% else %}{{ m.content }}<over>{% endif %}", tool="[{{ m.content }}]")
    goes_on = goes_on.replace("<bot>", "{% if loop.previtem.role != 'tool' %}<bot>{% endif %}", 1)
    assert teach(goes_on, *rest).learned == [[WRITTEN + "<call>", "A<over>"]]
    twice = template(CALLING + "<over><bot>{% endif %}{{ m.content }}<over>")
    assert teach(twice, *rest).learned == [[WRITTEN + "<over>", "A<over>"]]


def test_the_end_token_is_not_doubled_between_the_turns_of_a_rollout(tmp_path):
    for end in ("{{ '<last>' if loop.last else '<over>' }}", "{{ '' if loop.last else '<last>' }}", "<over>"):
        folder = save_tokenizer(tmp_path / "t", MARKERS, template("{{ m.content }}" + end), eos_token="<last>")
        chat = ChatFormat(load_tokenizer(folder))
        assert chat.tokenizer.decode(chat.between_answers([ASK])) == "<ask>Which city?<over><bot>"


def test_what_a_template_strips_from_any_message_is_reported(teach):
    dropping = template("{{ m.content.replace('<b>', '') }}<over>").replace(
        "in messages", "in messages if m.role != 'system'"
    )
    answer = {"role": "assistant", "content": "a <b> b" * 9}
    assert "all of an answer's text" in teach(dropping, answer).report
    with pytest.raises(AssertionError, match="cannot show all of its system prompt"):
        teach(dropping, {"role": "system", "content": "late"}, answer)


SWITCHED = template(OWN_THOUGHT, "<mull>{% if not enable_thinking %}</mull>{% endif %}")
REASONED = {"role": "assistant", "content": "A", "reasoning_content": "R"}


def test_arguments_apply_to_a_run_or_a_row(teach):
    on, off = "--chat_template_kwargs={enable_thinking: true}", {"enable_thinking": False, "mood": "calm"}
    assert "set chat_template_kwargs to {enable_thinking: true}" in teach(SWITCHED, REASONED).report
    assert teach(SWITCHED, REASONED, flags=[on]).learned == [["R</mull>A<over>"]]
    assert teach(SWITCHED, REASONED, chat_template_kwargs={"enable_thinking": True}).learned == [["R</mull>A<over>"]]
    by_row = teach(SWITCHED, REASONED, flags=[on], chat_template_kwargs=off)
    assert by_row.learned == [["A<over>"]] and "takes no mood" in by_row.report


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.lists(st.sampled_from(["{{ 1 }}", "%}", '"', "\\", "\n", "é🙂"])).map("".join),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "}}"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("templates") / "t", MARKERS))


@given(values)
def test_an_argument_stays_what_it_is(plain, value):
    set_template(plain, "{{ given | tojson }}", {"given": value})
    assert json.loads(plain.apply_chat_template([ASK], tokenize=False)) == value


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"enable_thinkng": True}, "Did you mean enable_thinking"),
        ({"messages": []}, "takes no messages"),
        ({"enable_thinking": "a<over>"}, "special token <over>"),
    ],
)
def test_an_argument_that_cannot_be_meant_is_refused(plain, kwargs, cause):
    with pytest.raises(StagelmError, match=cause):
        set_template(plain, SWITCHED, kwargs)


def test_a_runs_arguments_are_stored_with_its_result_and_survive_a_resume(tmp_path):
    text = "{{ strftime_now('%d %b %Y') }} {{ effort }}{% for m in messages %}<|user|>{{ m.content }}</s>{% endfor %}"
    text += "{% if add_generation_prompt %}<|user|>{% endif %}"
    data = {"train": write_jsonl(tmp_path / "t.jsonl", pairs(4)), "epochs": 2, "holdout": 0, "chat_template": text}
    write_config(
        tmp_path / "c.yaml", TINY, data | {"chat_template_kwargs": {"strftime_now": "2020-02-29", "effort": "low"}}
    )
    stagelm("fit", "--config=c.yaml", "--trainer.max_steps=1", cwd=tmp_path).ok()
    stagelm("fit", "--config=c.yaml", "--data.chat_template_kwargs.effort=high", cwd=tmp_path).refused(
        "chat_template_kwargs: was"
    )
    assert "after step 1" in stagelm("fit", "--config=c.yaml", cwd=tmp_path).ok().err
    tokenizer, expected = (
        AutoTokenizer.from_pretrained(tmp_path / "run/model"),
        "29 Feb 2020 low<|user|>Which city?</s><|user|>",
    )
    assert tokenizer.apply_chat_template([ASK], add_generation_prompt=True, tokenize=False) == expected
    assert ChatFormat(tokenizer).prompt_text(Conversation([ASK])) == expected
    assert " high<" in tokenizer.apply_chat_template([ASK], tokenize=False, effort="high")
