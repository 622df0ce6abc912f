"""Decision records, their layout and the readouts, against plain references."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.data import write_jsonl
from support.families import save_family
from support.training import fit
from transformers import AutoTokenizer

from stagelm import StagelmError
from stagelm.batch import Batch
from stagelm.callbacks import SaveResult
from stagelm.datamodules import DecisionData
from stagelm.decisions import Predictor, delimiters
from stagelm.decisions.columns import Columns
from stagelm.decisions.layout import Layout, cheaper_order
from stagelm.decisions.records import parse_record
from stagelm.encoding.training import train_bpe
from stagelm.errors import BadRowError
from stagelm.lightning_modules import Decider
from stagelm.models.adapters.base import TextOnlyAdapter

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"billing": "Money", "post": None, "it": 1},
        "label": "post",
    },
    "urgent": {"type": "boolean", "criteria": {"true": "Today"}, "label": False, "target": {"false": 3, "true": 1}},
    "mood": {"type": "score", "instructions": {"ask": "Mood?"}, "criteria": ["low", "mid", "high", "top"], "label": 2},
}


def records(count=3):
    return [{"state": {"ticket": i, "text": "My parcel is late. " * 2}, "questions": QUESTIONS} for i in range(count)]


def parse(row):
    return parse_record(row, Columns(), None, labelled=True)


def make_layout(order="state_first", readout="pointer", texts=()):
    tokenizer = train_bpe(list(texts), 400, whitespace_only=True)
    delimiters.choose(tokenizer)
    layout = Layout(tokenizer, TextOnlyAdapter(), readout)
    layout.order = order
    return tokenizer, layout


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"label": "nobody"}, 'its label "nobody" is not among the options: billing, post, it'),
        ({"label": None}, 'it has no "label"'),
        ({"type": "rank"}, 'its type is "rank"'),
        ({"criteria": ["a", "b"]}, "a choice needs"),
        ({"type": "score", "criteria": ["one"]}, "two or more levels"),
        ({"type": "score", "criteria": ["a", "b"], "label": 2}, 'its label "2" is not among'),
        ({"type": "score", "criteria": ["a", "b"], "label": True}, 'its label "true" is not among'),
        ({"type": "noul", "criteria": {"maybe": "x"}}, 'but not "maybe"'),
        ({"target": {"post": -1}}, "not a number of 0 or more"),
        ({"target": {"post": 0}}, "no option any weight"),
        ({"target": {"other": 1}}, 'its target "other" is not among'),
    ],
)
def test_a_bad_question_is_named_with_its_cause(change, cause):
    with pytest.raises(BadRowError, match=f'question "team": .*{cause}'):
        parse({"state": "s", "questions": {"team": QUESTIONS["team"] | change}})


def test_the_two_orders_as_text():
    row = {"state": {"n": 1}, "questions": {"team": QUESTIONS["team"]}}
    options = "".join(f"<|option|> {text}<|end_of_option|>" for text in ("billing: Money", "post", "it: 1"))
    state, question = '<|state|> {"n": 1}', f"<|question|> Who?{options}"
    for order, text in (("state_first", state + question), ("question_first", question + state)):
        tokenizer, layout = make_layout(order)
        [example] = layout.examples(layout.encode(parse(row)))
        assert tokenizer.decode(example.tokens).removeprefix("<s>") == f"{text}<|decide|>"


_HOSTILE = st.lists(
    st.sampled_from(["<|state|>", "<|option|>", "<|end_of_option|>", "<|decide|>", "</s>", "a", " ", "é"])
)


@given(
    st.lists(_HOSTILE.map("".join), min_size=4, max_size=8),
    st.integers(0, 9),
    st.sampled_from(["state_first", "question_first"]),
)
def test_users_text_makes_no_delimiter_and_shuffled_options_keep_their_ends(texts, seed, order):
    tokenizer, layout = make_layout(order, texts=["<|decide|> <|option|>"] * 3)  # its merges can spell these two
    criteria = {f"k{i}": text for i, text in enumerate(texts[2:])}
    question = {"type": "choice", "instructions": texts[1], "criteria": criteria, "label": "k0"}
    [example] = layout.examples(layout.encode(parse({"state": texts[0], "questions": {"q": question}})), seed)
    tokens = example.tokens.tolist()
    assert [tokens.count(mark) for mark in (*layout.marks, tokenizer.eos_token_id)] == [
        1,
        1,
        len(criteria),
        len(criteria),
        1,
        0,
    ]
    for (key, text), end in zip(criteria.items(), example.options, strict=True):
        start = max(i for i in range(end) if tokens[i] == layout.marks.option)
        assert tokenizer.decode(tokens[start + 1 : end + 1]) == f" {key}{': ' if text else ''}{text}<|end_of_option|>"


def test_the_cheaper_order_has_fewer_nodes():
    _, layout = make_layout()
    shared_question = [{"state": f"{i} said", "questions": {"team": QUESTIONS["team"]}} for i in range(8)]
    long_states = [{"state": f"{i} " * 99, "questions": QUESTIONS} for i in range(8)]
    for rows, expected in ((shared_question, "question_first"), (long_states, "state_first")):
        encoded, sizes = [layout.encode(parse(row)) for row in rows], {}
        for layout.order in ("state_first", "question_first"):
            sizes[layout.order] = Batch.from_examples(
                [e for record in encoded for e in layout.examples(record, 5)]
            ).size
        assert cheaper_order([encoded]) == min(sizes, key=sizes.get) == expected


@pytest.mark.parametrize(
    "unused", [[f"<unused{i}>" for i in range(9)], [f"<|reserved_special_token_{i}|>" for i in range(9)], []]
)
def test_delimiters_are_unused_tokens_or_new_ones_and_are_checked_on_load(unused, tmp_path):
    tokenizer = train_bpe([], 265)
    tokenizer.add_tokens(unused)
    assert len(delimiters.choose(tokenizer)) == (0 if unused else 5)
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    first = 267 if "<|reserved_special_token_0|>" in unused else 265
    assert list(delimiters.read(loaded)) == list(range(first, first + 5)) and not delimiters.choose(loaded)
    for token, cause in (("<gone>", "lacks <gone>"), (loaded.init_kwargs["decision_delimiters"][1], "five different")):
        loaded.init_kwargs["decision_delimiters"][0] = token
        with pytest.raises(StagelmError, match=cause):
            delimiters.read(loaded)


def plain_scores(model, example):
    """From one unpadded row, through the model's own forward pass."""
    output = model.network(torch.from_numpy(example.tokens)[None], output_hidden_states=True)
    if model.readout.kind == "token":
        return output.logits[0, -1, example.options]
    hidden = output.hidden_states[-1][0]
    hidden = (hidden - hidden.mean(-1, keepdim=True)) / (hidden.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()
    return model.readout.key(hidden[example.options]) @ model.readout.query(hidden[-1]) / math.sqrt(256)


@pytest.mark.parametrize("order", ["state_first", "question_first"])
@pytest.mark.parametrize(
    ("family", "readout"), [("llama", "pointer"), ("qwen3", "token"), ("bloom", "pointer"), ("mistral", "token")]
)
def test_training_and_use_give_the_scores_of_each_question_alone(family, readout, order, tmp_path):
    train = write_jsonl(tmp_path / "t.jsonl", records())
    model = Decider(save_family(tmp_path / "base", family), readout=readout, order=order)
    model, recorder, _ = fit(tmp_path, DecisionData(train, train, epochs=2, lr=0.02), SaveResult(), model=model)
    examples, weights = recorder.steps[0][2], [weight for weight in model.eval().parameters() if weight.requires_grad]
    targets = [torch.tensor(example.target or example.label) for example in examples]
    expected = sum(
        torch.nn.functional.cross_entropy(plain_scores(model, e), t) for e, t in zip(examples, targets, strict=True)
    )
    losses = (model(Batch.from_examples(examples)).loss, expected)
    got, wanted = (
        torch.cat([loss[None], *(g.flatten() for g in torch.autograd.grad(loss, weights))]) for loss in losses
    )
    assert (got - wanted).norm() < 1e-4 * wanted.norm()

    in_order = [e for row in records() for e in model.layout.examples(model.layout.encode(parse(row)))]
    plain = [(plain_scores(model, e) / model.readout.temperature).softmax(-1).tolist() for e in in_order]
    predictor = Predictor(tmp_path)
    for _ in range(3):  # as a tree, then filling the prefix cache, then from it
        for answers, (team, urgent, mood) in zip(
            predictor.decide(records()), np.array(plain, object).reshape(3, 3), strict=True
        ):
            assert list(answers["team"]["probabilities"].values()) == pytest.approx(team, abs=1e-4)
            assert answers["team"]["choice"] == list(QUESTIONS["team"]["criteria"])[np.argmax(team)]
            assert answers["team"]["confidence"] == pytest.approx(max(team), abs=1e-4)
            assert answers["urgent"] == {
                "type": "noul",
                "noul": pytest.approx(urgent[1], abs=1e-4),
                "out_of_scope": None,
            }
            assert answers["mood"]["score"] == pytest.approx(np.dot(mood, range(4)), abs=1e-3)
    assert bool(predictor.decider._prefixes and predictor.decider._prefixes._kept) == (family != "mistral")


def test_the_pointer_takes_thousands_of_new_options_and_letters_run_out(tmp_path):
    train = write_jsonl(tmp_path / "t.jsonl", records())
    base = save_family(tmp_path / "base", "llama", max_position_embeddings=20_000, num_hidden_layers=1)
    many = {"state": "s", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(2000)))}}}
    for readout in ("pointer", "token"):
        fit(
            tmp_path / readout,
            DecisionData(train, holdout=0, epochs=1),
            SaveResult(),
            model=Decider(base, readout=readout),
        )
    probabilities = Predictor(tmp_path / "pointer").decide([many])[0]["q"]["probabilities"]
    assert len(probabilities) == 2000 and sum(probabilities.values()) == pytest.approx(1)
    with pytest.raises(StagelmError, match=r"records\[0\]: it has 2,000 options, but the tokenizer has letters for 52"):
        Predictor(tmp_path / "token").decide([many])


def test_stray_rows_and_keys_are_named_and_make_no_table(tmp_path, caplog):
    caplog.set_level("INFO")
    mistyped = {"state": "s", "questions": {"q": {"type": "noul", "instruction": "Late?", "label": 1}}}
    train = write_jsonl(tmp_path / "t.jsonl", [*records(9), mistyped, {"state": "s", "question": {}}])
    fit(tmp_path, DecisionData(train, epochs=1), SaveResult(), model=Decider(save_family(tmp_path / "base", "llama")))
    assert "t.jsonl:11:" in caplog.text and "keys not used: instruction (in a question)" in caplog.text
    predictor = Predictor(tmp_path)
    for record, cause in (("text", "not trained on a table"), (None, "is null"), ("\udc80", "not valid Unicode")):
        with pytest.raises(StagelmError, match=rf"records\[0\]: .*{cause}"):
            predictor.decide([record])
    predictor.decide([records()[0] | {"images": ["a.png"]}])
    assert "does not see the key images" in caplog.text


def test_a_table_keeps_to_its_text_column(tmp_path):
    rows = [{"query": f"q{i}", "media": "mail", "label": ["Yes", "yes", 0][i % 3]} for i in range(9)]
    data = DecisionData(write_jsonl(tmp_path / "t.jsonl", rows), epochs=1)
    fit(tmp_path, data, SaveResult(), model=Decider(save_family(tmp_path / "base", "llama")))
    assert list(Predictor(tmp_path).decide(["a"])[0]["label"]["probabilities"]) == ["0", "Yes"]
    noted, plain, other = Predictor(tmp_path).decide([{"query": "a", "text": "note"}, "a", {"text": "note"}])
    assert noted == plain != other
    assert Columns().take({"input": "b", "question": "a", "label": "c"}, labelled=True)[0] == "a\n\nb"


def test_under_long_rope_a_record_does_not_depend_on_its_neighbours(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0}
    base = save_family(tmp_path / "base", "phi3", rope_parameters=rope, original_max_position_embeddings=128)
    data = DecisionData(write_jsonl(tmp_path / "t.jsonl", records()), holdout=0, epochs=1)
    fit(tmp_path, data, SaveResult(), model=Decider(base, order="question_first"))
    predictor, rows = Predictor(tmp_path), [{"state": "x" * n, "questions": {"q": QUESTIONS["team"]}} for n in (5, 150)]
    alone = [predictor.decide([row])[0]["q"]["confidence"] for row in rows]
    for _ in range(2):
        assert [answers["q"]["confidence"] for answers in predictor.decide(rows)] == pytest.approx(alone, abs=1e-4)
