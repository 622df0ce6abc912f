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
from stagelm.evaluation import defaults, metrics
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


SPELLED = [
    "one hundred and two thousand and one",
    "two hundred and one thousand and two",
    "one thousand two hundred and one",
]


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        (['{"a": 1}'] * 3, "exact_match json field_f1"),
        (['```json\n{"a": 1}\n```'], "exact_match field_f1"),
        (["3", "x\n#### 4"], "exact_match final_number"),
        (["She has 3 + 4 = 7 of them.\n#### 7"], "final_number"),
        (["$4.50", "4,20 €", "12 kg", "2 million"] * 3, "exact_match final_number"),
        (["yes", "no"] * 5, "exact_match accuracy macro_f1"),
        (["1 star", "5 stars", "LABEL_12", "It is good."] * 3, "exact_match accuracy macro_f1"),
        (["17:45", "9:30"] * 5, "exact_match"),
        (["5 pm", "9am"] * 5, "exact_match"),
        (["May 3", "4 June 2024"] * 5, "exact_match"),
        (["00123", "04109"] * 5, "exact_match"),
        (["2024-03-05", "05.03.2024", "3/5/24"] * 5, "exact_match chrf"),
        (["ORD-1042", "a3f9c2"] * 5, "exact_match chrf"),
        (["a b", "c"], "exact_match chrf"),
        (["the bay of Tarn", "Ansa Vell"], "exact_match chrf"),
        (["find . -name x -type f | xargs rm", "select name from users where id = 5"], "exact_match chrf"),
        (["I_TURN_LEFT I_RUN I_WALK I_JUMP I_LOOK I_RUN"], "exact_match chrf"),
        (["red, green, blue, black, white, pink"], "exact_match chrf"),
        (SPELLED, "exact_match chrf"),
        (["We leave at nine sharp.", "Yes, on the upper deck."] * 2, "chrf repetition"),
        (["Multi-view learning improves unsupervised sentence representation learning"], "chrf repetition"),
        (["#### Summary\nThe ferry leaves at 9 and is back by noon on every day."], "chrf repetition"),
        (["渡し船は毎朝九時に出発します。"], "chrf repetition"),
    ],
)
def test_defaults_follow_the_answers(expected, names):
    assert defaults.metrics_for(expected) == names.split()


@pytest.mark.parametrize(
    ("given", "value"),
    [
        ('```json\n{"a": 1}\n```', 1),
        ('Not {"a": 2, "b": 3}, but:\n```\n{"a": 1}\n```\nAnything else?', 1),
        ('```json\n{"a": 1}', 1),
        ('As [1] says of {name, "it" is {"a": 1}.', 1),
        ('It is {"a": 1, "b": "} ```"}.', 2 / 3),
        ('{"b": oops, "c": {"a": 1}}', 0),
        ('{"b": {"a": 1}', 0),
    ],
)
def test_fields_are_found_in_a_fence_or_a_sentence_but_that_is_no_valid_json(given, value):
    assert counted("field_f1", [(given, '{"a": 1}')]).value() == pytest.approx(value)
    assert counted("json", [(given, '{"a": 1}')]).value() == 0


@pytest.mark.parametrize("name", ["exact_match", "accuracy", "macro_f1", "chrf", "final_number", "field_f1"])
def test_the_best_reference_counts(name):
    answer = Answer("", "none", "[2]", references=("[1]", "[2]", "[3]"))
    assert Counted.of(metrics.named(name), [answer]).value() == 1


def test_chrf_of_several_references_is_sacrebleus():
    given, first, second = ([text for text, _ in sentences(seed)] for seed in (1, 2, 3))
    answers = [Answer("", a, text, references=(b,)) for text, a, b in zip(given, first, second, strict=True)]
    expected = corpus_chrf(given, [first, second]).score / 100
    assert Counted.of(metrics.named("chrf"), answers).value() == pytest.approx(expected)


def test_an_unknown_metric_is_named_with_the_nearest():
    with pytest.raises(StagelmError, match="Did you mean field_f1"):
        metrics.named("fieldf1")
