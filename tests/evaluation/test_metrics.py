"""Scores, intervals and tests, against sacreBLEU, scikit-learn and SciPy."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu import corpus_chrf
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from stagelm import StagelmError
from stagelm.evaluation import metrics
from stagelm.evaluation.scores import Counted, p_value
from stagelm.generation.answers import Answer


def counted(name, pairs):
    return Counted.of(metrics.named(name), [Answer("", expected, given) for given, expected in pairs])


def sentences(seed, count=60, noise=0.3):
    words = ["a", "cat", "dog", "sat", "on", "mat", "é", "日本"]
    fixed, draw = random.Random(0), random.Random(seed)
    expected = [fixed.choices(words, k=fixed.randint(1, 8)) for _ in range(count)]
    return [
        (" ".join(draw.choice(words) if draw.random() < noise else w for w in own), " ".join(own)) for own in expected
    ]


def chrf(pairs):
    given, expected = zip(*pairs, strict=True)
    return corpus_chrf(given, [expected]).score / 100


def macro_f1(pairs):
    given, expected = zip(*pairs, strict=True)
    return f1_score(expected, given, average="macro")


@given(
    st.lists(
        st.tuples(st.text("ab é\n", max_size=12), st.text("ab é\n", min_size=1, max_size=12)), min_size=1, max_size=5
    )
)
def test_chrf_is_sacrebleus(pairs):
    assert counted("chrf", pairs).value() == pytest.approx(chrf(pairs), abs=1e-12)


@given(st.lists(st.tuples(st.sampled_from("abcx"), st.sampled_from("abcd")), min_size=1, max_size=20))
def test_accuracy_and_macro_f1_are_scikit_learns(pairs):
    assert counted("accuracy", pairs).value() == pytest.approx(accuracy_score(*zip(*pairs, strict=True)))
    assert counted("macro_f1", pairs).value() == pytest.approx(macro_f1(pairs))


OBJECTS = st.dictionaries(st.sampled_from("abc"), st.sampled_from(["x", "y", 1]), min_size=1)


@given(st.lists(st.tuples(OBJECTS, OBJECTS), min_size=1, max_size=6))
def test_field_f1_is_the_micro_f1_of_keys_with_their_values(pairs):
    sets = [[{f"{key}={value}" for key, value in own.items()} for own in side] for side in zip(*pairs, strict=True)]
    binarizer = MultiLabelBinarizer().fit([*sets[0], *sets[1], {"other"}])
    expected = f1_score(*map(binarizer.transform, sets), average="micro")
    nested = [(json.dumps({"in": a}, indent=1), json.dumps({"in": b})) for a, b in pairs]
    assert counted("field_f1", nested).value() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "given", "expected", "value"),
    [
        ("field_f1", '{"a": [2, 1.0]}', '{"a": [1, 2]}', 1),
        ("field_f1", '{"a": true, "b": "1"}', '{"a": 1, "b": 1}', 0),
        ("field_f1", '{"a": 1', '{"a": 1}', 0),
        ("field_f1", "[" * 100_000, "{}", 0),
        ("json", "NaN", "{}", 0),
        ("json", ' {"a": 1}\n', "x", 1),
        ("final_number", "So it is $1,200.", "600 * 2\n#### 1200", 1),
        ("exact_match", " cafe\u0301\n", "café", 1),
    ],
    ids=range(8),
)
def test_single_rows(name, given, expected, value):
    assert counted(name, [(given, expected)]).value() == value


@pytest.mark.parametrize(("right", "rows"), [(0, 10), (7, 20), (1, 1), (400, 400)])
def test_a_share_has_wilsons_interval(right, rows):
    score = counted("exact_match", [("a" if i < right else "b", "a") for i in range(rows)]).score()
    z, share = stats.norm.ppf(0.975), right / rows
    half = z * np.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2))
    expected = [(share + z**2 / (2 * rows) + sign * half) / (1 + z**2 / rows) for sign in (-1, 1)]
    assert [score.low, score.high] == pytest.approx(expected, abs=1e-9) and score.rows == rows


@pytest.mark.parametrize(("name", "reference"), [("chrf", chrf), ("macro_f1", macro_f1)])
def test_other_intervals_are_those_of_resampling_the_reference(name, reference):
    pairs = sentences(1) if name == "chrf" else [(a.split()[0], b.split()[0]) for a, b in sentences(1)]
    draw = random.Random(5)
    resampled = [reference(draw.choices(pairs, k=len(pairs))) for _ in range(300)]
    score = counted(name, pairs).score()
    assert [score.low, score.high] == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.025)


def test_paired_tests():
    metric = metrics.named("exact_match")
    first, second = (
        counted("exact_match", [(own, "a") for own in given]).rows for given in ("aabbbbbbbbab", "abaaaaaaaaab")
    )
    assert p_value(metric, first, second) == pytest.approx(2 * stats.binom.cdf(1, 9, 0.5))
    assert p_value(metric, first, first) == 1
    few = sentences(1, count=7), sentences(2, count=7, noise=0.6)
    differences = []
    for swaps in range(2**7):
        sides = [[few[(swaps >> i & 1) ^ side][i] for i in range(7)] for side in (0, 1)]
        differences.append(abs(chrf(sides[0]) - chrf(sides[1])))
    expected = np.mean(np.array(differences) >= differences[0] - 1e-12)
    assert p_value(metrics.named("chrf"), *(counted("chrf", own).rows for own in few)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("expected", "last"),
    [
        (['{"a": 1}'] * 3, "field_f1"),
        (["3", "x\n#### 4"], "final_number"),
        (["yes", "no"] * 5, "macro_f1"),
        (["a b", "c"], "chrf"),
    ],
)
def test_defaults_follow_the_answers(expected, last):
    assert metrics.defaults_for(expected)[-1] == last


def test_an_unknown_metric_is_named_with_the_nearest():
    with pytest.raises(StagelmError, match="Did you mean field_f1"):
        metrics.named("fieldf1")
