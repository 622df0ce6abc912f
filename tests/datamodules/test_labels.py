"""The ways to write a table's labels; holding rows out by class; and calibration."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.encoders import save_encoder
from support.families import save_family
from support.training import fit

from stagelm import StagelmError
from stagelm.callbacks import SaveResult
from stagelm.datamodules import DecisionData
from stagelm.decisions import Predictor
from stagelm.decisions.calibration import Scored, Validation, metrics_of
from stagelm.decisions.columns import Columns
from stagelm.decisions.labels import read_cell, read_weight
from stagelm.decisions.records import parse_record
from stagelm.errors import BadRowError
from stagelm.lightning_modules import Decider


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


def learned(folder, base, text, **options):
    """The labels, and each row's target."""
    (folder / "t.csv").write_text(text)
    data = DecisionData(folder / "t.csv", epochs=1, holdout=0, **options)
    module, recorder, _ = fit(folder, data, model=Decider(base), limit_val_batches=1.0 if "valid" in options else 0)
    examples = sorted(recorder.steps[0][2], key=lambda example: example.line)
    return module.layout.table.keys, [tuple(example.target or ()) or example.label for example in examples]


@pytest.mark.parametrize(
    "text",
    [
        'text,label\na,"Billing,Post"\nb,Post\nc,\n',
        "text;label\na;Post | Billing\nb;['Post']\nc;[]\n",
        "id,text,Billing,Post,note\n7,a,1,1,late\n8,b,0,1,\n9,c,0,0,\n",
        "Text;Billing;Post\na;x;X\nb;;x\nc;;\n",
        "text,Post,Billing\na,TRUE,yes\nb,1.0,no\nc,False,0.0\n",
    ],
)
def test_several_labels_are_read_alike_however_they_are_written(text, base, tmp_path):
    assert learned(tmp_path, base, text, multi_label=True) == (("Billing", "Post"), [(1, 1), (0, 1), (0, 0)])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("""text;label\na;{"x": 3, "y": 1}\nb;y\n""", {}),
        ("""text;label\na;{'x': '75%', 'y': '25 %'}\nb;{'x': 0, 'y': 1}\n""", {}),
        ("text;label\na;x: 0,75, y: 0,25\nb;y: 1\n", {}),
        ("text,label\na,x=0.75|y=0.25\nb,y\n", {}),
        ("text;label\na;{x: 7.5e-01, y: 0.25}\nb;y\n", {}),
        ("text;x;y\na;0,75;0,25\nb;0;1\n", {}),
        ("text,X,y\na,9,3\nb,,12\n", {"label_columns": ["x", "y"]}),
    ],
)
def test_soft_labels_are_read_alike_however_they_are_written(text, options, base, tmp_path):
    assert learned(tmp_path, base, text, **options) == (("x", "y"), [(0.75, 0.25), 1])


def test_a_colon_and_a_number_alone_make_no_weight(base, tmp_path):
    assert learned(tmp_path, base, "text,label\na,level:1\nb,level:2\n") == (("level:1", "level:2"), [0, 1])
    assert learned(tmp_path, base, "text,label\na,p:1|t:0\nb,p:2\n", multi_label=True)[0] == ("p:1", "p:2", "t:0")


def test_votes_may_be_tied_and_other_files_are_read_by_the_labels_of_training(base, tmp_path):
    assert learned(tmp_path, base, "text,x,y\na,1,1\nb,0,2\n", label_columns=["x", "y"])[1] == [(0.5, 0.5), 1]
    learned(tmp_path, base, "text,label\na,x\nb,y\n", valid=[{"text": "c", "label": "x: 70%, y: 30%"}])
    with pytest.raises(StagelmError, match='none for "y"'):
        learned(tmp_path, base, "text,x,y\na,1,1\nb,0,1\n", multi_label=True, valid=[{"text": "c", "x": 1}])


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("text,x,y\na,1,1\nb,0,1\n", {}, "(?s)x, y look like labels.*data.multi_label"),
        ("text,x,y\na,1,1\nb,0,1\n", {"label_columns": ["x", "y"]}, "look like labels"),
        ("text;label\na;x: 0.7, y: 0.3\nb;x, y: 0.3\n", {}, 't.csv:3: its label "x, y: 0.3" is not among'),
        ("text,x,y\na,1,0\n", {"label_columns": ["x", "z"]}, 'names "z", but no training file'),
        ("text,x,y\na,1,0\nb,0,7\n", {"label_columns": ["x", "y"], "multi_label": True}, "t.csv:3: .*above 1"),
        ("text,x,y\na,1,0\nb,0,maybe\n", {"label_columns": ["x", "y"]}, 't.csv:3: its weight for "y" is "maybe"'),
    ],
)
def test_labels_that_are_ambiguous_or_wrong_are_named(text, options, cause, base, tmp_path):
    with pytest.raises(StagelmError, match=cause):
        learned(tmp_path, base, text, **options)


@given(
    st.dictionaries(st.text("ab_ 1", min_size=1).map(lambda name: f"n{name}1"), st.integers(0, 100), min_size=1),
    st.sampled_from([",", ", ", ";", " | "]),
    st.sampled_from(["{}%".format, lambda n: str(n / 100), lambda n: str(n / 100).replace(".", ",")]),
)
def test_weights_in_a_cell_come_back(percents, separator, spelled):
    cell = separator.join(f"{name}: {spelled(percent)}" for name, percent in percents.items())
    assert read_cell(cell, "label", True, lambda _: False) == {
        name: percent / 100 for name, percent in percents.items()
    }


def test_a_target_may_be_text_but_not_ambiguous():
    for target in ({"true": "0.8", "false": "20%"}, "true: 0.8, false: 0.2", '{"true": 4, "false": 1}'):
        record = parse_record(
            {"state": "s", "questions": {"q": {"type": "noul", "target": target}}}, Columns(), None, True
        )
        assert record.asked[0].target == (0.2, 0.8)
    for weight in ("1,000", "nan", "inf", "-1", [1]):
        with pytest.raises(BadRowError):
            read_weight(weight, "it")


def test_each_class_gives_its_share_of_the_held_out_rows_and_keeps_one(base, tmp_path):
    sizes = {"many": 120, "some": 60, "few": 20} | {f"one{i}": 1 for i in range(20)}
    data = DecisionData(
        [{"text": f"{k} {i}", "label": k} for k in sizes for i in range(sizes[k])], holdout=0.0905, epochs=1
    )
    module, _, _ = fit(tmp_path, data, model=Decider(base), max_steps=1)
    held = Counter(module.layout.table.keys[e.label] for batch in data.loaders_of(1)[1][0] for e in batch.examples)
    assert held == {"many": 12, "some": 6, "few": 2}


def drawn(count, widths, sharpness):
    """Labels that follow the scores' own probabilities, with the scores then made too sharp."""
    torch.manual_seed(0)
    parts = []
    for width in widths:
        scores = 2 * torch.randn(count, width)
        labels = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        parts.append(Scored(scores * sharpness, torch.nn.functional.one_hot(labels, width), labels))
    return parts


def test_the_temperature_undoes_overconfidence():
    scored = Validation(drawn(4000, [2, 7], 3))
    best = scored.best_temperature()
    assert best == pytest.approx(3, rel=0.05)
    assert metrics_of(scored.outcomes(best))["nll"] < min(
        metrics_of(scored.outcomes(best * factor))["nll"] for factor in (0.99, 1.01)
    )
    assert (
        metrics_of(scored.outcomes(best))["calibration_error"]
        < 0.02
        < 0.1
        < metrics_of(scored.outcomes(1))["calibration_error"]
    )


def test_the_metrics_equal_their_definitions():
    parts = drawn(150, [2, 5], 1)
    rows = [((s / 1.5).softmax(-1).tolist(), int(y)) for p in parts for s, y in zip(p.scores, p.labels, strict=True)]
    verdicts = [(max(p), p.index(max(p)) == y) for p, y in rows]
    bins = [[(c, right) for c, right in verdicts if int(c * 15) == i] for i in range(15)]
    passed = [[right for c, right in verdicts if c >= threshold] for threshold, _ in verdicts]
    expected = {
        "accuracy": np.mean([right for _, right in verdicts]),
        "nll": np.mean([-math.log(p[y]) for p, y in rows]),
        "brier": np.mean([sum((q - (i == y)) ** 2 for i, q in enumerate(p)) for p, y in rows]),
        "calibration_error": sum(abs(sum(c - right for c, right in members)) for members in bins) / 300,
        **{f"coverage_at_{n}": max(len(p) for p in passed if p.count(False) <= n / 100 * len(p)) / 300 for n in (1, 5)},
    }
    assert metrics_of(Validation(parts).outcomes(1.5)) == pytest.approx(expected | {"loss": expected["nll"]}, abs=1e-5)


def test_a_temperature_is_refitted_only_on_evidence():
    assert Validation(drawn(3, [7], 3)).refitted(1.3, 3) is None
    assert Validation(drawn(60, [7], 1)).refitted(1, 60) is None
    assert Validation(drawn(60, [7], 3)).refitted(1, 60) == pytest.approx(3, rel=0.3)
    labels = torch.zeros(250, dtype=torch.long)
    flawless = Validation([Scored(torch.tensor([[2.0, 0]] * 250), torch.eye(2)[labels], labels)])
    assert torch.tensor(2 / flawless.refitted(1, 250)).sigmoid() == pytest.approx(249 / 250)


def test_a_decoder_that_is_trained_further_keeps_its_labels_and_its_temperature(tmp_path, caplog):
    first = DecisionData([{"text": f"t{i}", "label": "bc"[i % 2]} for i in range(220)], holdout=0.95, epochs=1)
    earlier, _, _ = fit(tmp_path / "first", first, SaveResult(), model=Decider(save_family(tmp_path / "base", "llama")))
    new = [{"text": f"t{i}", "label": "abc"[i % 3]} for i in range(8)]
    later, _, _ = fit(
        tmp_path, DecisionData(new, new[:3], epochs=1), SaveResult(), model=Decider(str(tmp_path / "first"))
    )
    assert list(Predictor(tmp_path).decide(["t"])[0]["label"]["probabilities"]) == ["b", "c", "a"]
    assert later.readout.temperature == earlier.readout.temperature != 1
    assert "3 validation rows are too few" in caplog.text
