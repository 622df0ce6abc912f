"""A Decider on an encoder, against Transformers on one text at a time and against scikit-learn."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from support import sabotage
from support.command import stagelm
from support.data import checkpoint, history, largest_difference, read_jsonl, write_jsonl
from support.encoders import ENCODERS, save_encoder
from support.training import fit
from transformers import AutoModel, AutoTokenizer

from stagelm import StagelmError
from stagelm.callbacks import SaveResult
from stagelm.datamodules import DecisionData
from stagelm.decisions import Predictor
from stagelm.lightning_modules import Decider
from stagelm.models.adapters.encoder import _Rows

LETTERS = {"1": "abc", "2": "klm", "3": "xyz", "4": "pqr"}


def rows(count, labels="123", seed=0):
    draw = random.Random(seed)
    chosen = [labels[i % len(labels)] for i in range(count)]
    return [{"text": " ".join(draw.choices(LETTERS[own], k=draw.randint(3, 25))), "label": own} for own in chosen]


def plain_vector(model, tokenizer, text, pool=lambda states: states.mean(0)):
    states = model(input_ids=tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0]
    return torch.nn.functional.normalize(pool(states), dim=0)


def plain_probabilities(run, texts, **options):
    model, tokenizer = AutoModel.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    head = load_file(run / "model/readout.safetensors")
    vectors = torch.stack([plain_vector(model, tokenizer, text, **options) for text in texts])
    return ((vectors @ head["weight"].T + head["bias"]) / head["temperature"]).softmax(-1).detach().numpy()


def probabilities(run, texts):
    return np.array([list(own["label"]["probabilities"].values()) for own in Predictor(run).decide(texts)])


def trained_on(folder, base, train=None, lr=1e-3, data=None, **options):
    data = DecisionData(train or rows(24), epochs=1, lr=lr, holdout=0, **data or {})
    return fit(folder, data, SaveResult(), model=Decider(base, **{"lora_rank": 0} | options))


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=70), min_size=1, max_size=20))
def test_packing_keeps_each_text_whole_and_leaves_no_room_for_another(texts):
    packed = _Rows.of([np.array(text) for text in texts], True, torch.device("cpu"))
    for owner, text in enumerate(texts):
        is_own = packed.owners == owner
        assert packed.tokens[is_own].tolist() == text and packed.positions[is_own].tolist() == list(range(len(text)))
        [row] = is_own.any(1).nonzero()[:, 0].tolist()
        assert ((packed.owners[:row] == len(texts)).sum(1) < len(text)).all()


@pytest.mark.parametrize("family", ENCODERS)
def test_loss_gradients_and_answers_are_those_of_each_text_alone(family, tmp_path, caplog):
    caplog.set_level("INFO")
    train = rows(24) if family != "convbert" else [row | {"text": row["text"][:5]} for row in rows(24)]
    module, _, trainer = trained_on(tmp_path, save_encoder(tmp_path / "base", family), train)
    assert ("padded rows" in caplog.text) == (family == "convbert")
    [batch], texts = list(trainer.datamodule.loaders_of(1)[0]), [row["text"] for row in train]
    vectors = torch.stack([plain_vector(module.network, module.tokenizer, text) for text in texts])
    scores, labels = vectors @ module.readout.weight.T + module.readout.bias, torch.arange(24) % 3
    losses = module(batch).loss, torch.nn.functional.cross_entropy(scores, labels, reduction="sum")
    got, wanted = (
        torch.cat([loss[None], *(g.flatten() for g in torch.autograd.grad(loss, list(module.parameters())))])
        for loss in losses
    )
    assert (got - wanted).norm() < 1e-4 * wanted.norm()
    assert probabilities(tmp_path, texts) == pytest.approx(plain_probabilities(tmp_path, texts), abs=1e-5)


def test_the_head_begins_as_a_logistic_regression_on_the_frozen_base(tmp_path):
    module, _, _ = trained_on(tmp_path, save_encoder(tmp_path / "base"), lr=0.0)
    texts, labels = zip(*(row.values() for row in rows(24)), strict=True)
    features = [[*plain_vector(module.network, module.tokenizer, text).tolist(), 1] for text in texts]
    reference = LogisticRegression(C=4, fit_intercept=False, tol=1e-8, max_iter=1000).fit(features, labels)
    assert probabilities(tmp_path, texts) == pytest.approx(reference.predict_proba(features), abs=1e-3)


def test_the_head_begins_with_rows_of_every_label_and_keeps_to_its_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("stagelm.decisions.encoder_layout._TOKENS_FOR_THE_HEAD", 100)
    data = DecisionData(stages=[{"train": rows(24, "12")}, {"train": rows(12, "3")}], epochs=1, lr=0.0, holdout=0)
    module, _, _ = fit(
        tmp_path, data, SaveResult(), model=Decider(save_encoder(tmp_path / "base"), lora_targets="attn")
    )
    assert probabilities(tmp_path, ["a b c " * 4, "k l m " * 4, "x y z " * 4]).argmax(1).tolist() == [0, 1, 2]
    with pytest.raises(StagelmError, match="other labels than the data"):
        fit(tmp_path, DecisionData(rows(12, "124"), holdout=0), model=module)


PROMPTS = {"prompts": {"query": "q: ", "other": "o: "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    ("name", "declared", "options", "prefix", "pool"),
    [
        (
            "base",
            {"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}},
            {},
            "",
            lambda x: x[0],
        ),
        ("base", {"pooling": {"pooling_mode": "max"}, **PROMPTS}, {}, "q: ", lambda x: x.amax(0)),
        ("base", {"pooling": {"include_prompt": False}, **PROMPTS}, {}, "q: ", lambda x: x[3:].mean(0)),
        ("base", {"pooling": {"pooling_mode": "lasttoken"}}, {"pooling": "cls", "prefix": "z "}, "z ", lambda x: x[0]),
        ("e5-small-v2", {}, {}, "query: ", lambda x: x.mean(0)),
    ],
)
def test_pooling_and_prefix_are_those_declared_or_set(name, declared, options, prefix, pool, tmp_path):
    trained_on(tmp_path, save_encoder(tmp_path / name, **declared), **options)
    texts = ["a b c", "x y z k l"]
    expected = plain_probabilities(tmp_path, [prefix + text for text in texts], pool=pool)
    assert probabilities(tmp_path, texts) == pytest.approx(expected, abs=1e-5)


def test_a_long_text_is_read_whole_and_markers_in_it_stay_text(tmp_path):
    module, _, _ = trained_on(tmp_path, save_encoder(tmp_path / "base", max_seq_length=12))
    words = [*"abcabcabca", *"xyzxyzxyzx", *"kl"]
    windows = [module.tokenizer(" ".join(words[i : i + 10]), return_tensors="pt").input_ids for i in (0, 10, 20)]
    vector = torch.cat([module.network(window).last_hidden_state[0] for window in windows]).mean(0)
    expected = (module.readout.weight @ (vector / vector.norm()) + module.readout.bias).softmax(-1)
    assert probabilities(tmp_path, [" ".join(words)])[0] == pytest.approx(expected.tolist(), abs=1e-5)
    assert module.layout.tokens("a [SEP] b").tolist().count(module.tokenizer.sep_token_id) == 1
    with pytest.raises(StagelmError, match="limit of 131,072"):
        Predictor(tmp_path).decide(["a " * 200_000])


def test_several_labels_take_one_pass_and_a_binary_loss_each(tmp_path):
    train = [
        {"text": f"{a['text']} {b['text']}"[:60], "label": {a["label"]: 1, "9": "25%"}}
        for a, b in zip(rows(24), rows(24, seed=1), strict=True)
    ]
    module, _, trainer = trained_on(tmp_path, save_encoder(tmp_path / "base"), train, data={"multi_label": True})
    [batch] = trainer.datamodule.loaders_of(1)[0]
    vectors = torch.stack([plain_vector(module.network, module.tokenizer, row["text"]) for row in train])
    logits = vectors @ module.readout.weight.T + module.readout.bias
    targets = torch.tensor([[*(float(i % 3 == own) for own in range(3)), 0.25] for i in range(24)])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    outcome = module(batch)
    assert len(batch.examples) == 24 and outcome.count == 96 and outcome.loss.item() == pytest.approx(expected.item())
    [answers] = Predictor(tmp_path).decide([train[0]["text"]])
    assert [answers[label]["noul"] for label in "1239"] == pytest.approx(logits[0].sigmoid().tolist(), abs=1e-5)


def run(project, name, *flags, strategy=None):
    devices = ["--trainer.strategy", strategy, "--trainer.devices=2"] if strategy else []
    usual = ["--config=classifier", "--model.base=base", "--trainer.precision=32-true", "--data.train=train.jsonl"]
    usual += ["--data.batch_size=16", "--data.epochs=2", "--data.lr=1e-3", "--verdict.rows=0", "--run_dir", name]
    return stagelm("fit", *usual, *devices, *flags, cwd=project, ranks=2 if strategy else 1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    save_encoder(folder / "base")
    for name, own in {"train": rows(154), "test": rows(30, seed=1), "all": rows(40, "1234", seed=2)}.items():
        write_jsonl(folder / f"{name}.jsonl", own)
    assert "test/accuracy: 100.00%" in run(folder, "run", "--data.test=test.jsonl").ok().out
    return folder


@pytest.mark.parametrize(
    ("saver", "resumer", "within"),
    [("ddp", "fsdp", 1e-3), pytest.param("fsdp", None, 1e-3, marks=pytest.mark.slow), (None, None, 0)],
)
def test_the_strategies_agree_and_resume(project, saver, resumer, within):
    name = f"from-{saver}"
    assert run(project, name, sabotage.flag("AtStep", step=13, action="SIGTERM"), strategy=saver).code == 143
    run(project, name, strategy=resumer).ok()
    states = [checkpoint(project / own)["state_dict"] for own in ("run", name)]
    # A bias of the keys adds the same to every score, so its gradient is rounding alone, which Adam follows.
    assert largest_difference(*({n: w for n, w in state.items() if "key.bias" not in n} for state in states)) <= within
    assert history(project / name) == [pytest.approx(record, abs=1e-4) for record in history(project / "run")]


def test_lora_is_tested_exported_and_trained_further_in_full(project):
    said = run(project, "lora", "--model.lora_rank=4", "--data.test=test.jsonl", "--data.holdout=0.05").ok().out
    assert stagelm("test", "lora", cwd=project).ok().out in said
    stagelm("export", "lora", "--format=merged", "--output=merged/model", cwd=project).ok()
    stagelm("export", "lora", "--ckpt_path=stage1-best", "--output=best", cwd=project).ok()
    run(project, "full", "--model.base=lora", "--data.lr=0").ok()
    expected = plain_probabilities(project / "merged", ["a b x"])
    for name in ("lora", "merged", "best", "full"):
        assert probabilities(project / name, ["a b x"]) == pytest.approx(expected, abs=1e-5)


def test_new_labels_are_added_to_those_of_the_base(project):
    write_jsonl(project / "new.jsonl", rows(60, "4") + rows(9, "123"))
    outcome = run(project, "more", "--model.base=run", "--data.train=new.jsonl", "--data.test=all.jsonl").ok()
    assert "gain 1 new one: 4" in outcome.err
    assert "test/accuracy: 100.00%" in outcome.out
    run(project, "other", "--model.base=run", "--data.multi_label=true").refused("data.multi_label to be false")


def test_an_added_stage_cannot_bring_a_label_and_can_be_taken_out_again(project):
    def staged(*names):
        return run(project, "staged", "--data.train=null", f"--data.stages={[{'train': name} for name in names]}")

    staged("train.jsonl").ok()
    staged("train.jsonl", "all.jsonl").refused('new label "4"', "model.base")
    assert "stages after it were added" in staged("train.jsonl", "test.jsonl").ok().err


def test_decide_abstains_at_the_thresholds_that_evaluate_shows(project):
    shown = stagelm("evaluate", "run", "--input=all.jsonl", cwd=project).ok().out  # with a label that it lacks
    [(_, _, _, threshold)] = [line.split() for line in shown.splitlines() if " 80.0% " in line]
    decided = stagelm("decide", "run", "--input=all.jsonl", "--min_confidence", threshold, cwd=project).ok().out
    answers = [row["answers"]["label"] for row in read_jsonl(decided)]
    assert all((own["choice"] is None) == own["abstained"] == (own["confidence"] < float(threshold)) for own in answers)
    assert 32 <= sum(not own["abstained"] for own in answers) < 40
    stagelm("decide", "run", "--text=a", "--min_confidence=80", cwd=project).refused("from 0 to 1")


def test_what_an_encoder_cannot_do_is_refused_with_the_way_to_do_it(project):
    write_jsonl(project / "asked.jsonl", [{"state": "a", "questions": {"q": {"type": "noul", "label": True}}}])
    run(project, "asked", "--data.train=asked.jsonl").refused("questions of its own", "SmolLM2")
    run(project, "asked", "--model.readout=token").refused("readout does not apply")
    for base in ("base", "run"):
        flags = ["--model.base", base, "--data.train=train.jsonl", "--data.prompt_key=text", "--data.answer_key=label"]
        stagelm("fit", "--config=lora", *flags, cwd=project).refused("recipe classifier")
