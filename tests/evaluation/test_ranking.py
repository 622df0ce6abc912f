"""Which of several models is best; and the share of an answer that repeats."""

import pytest
from scipy import stats

from stagelm.evaluation.comparison import Comparison, Entry
from stagelm.evaluation.metrics import named
from stagelm.evaluation.scores import Counted
from stagelm.generation.answers import Answer


def entry(name, wrong, loss=1.0):
    answers = [Answer("", "a", "b" if row in wrong else "a", loss=loss + row % 3, labels=1) for row in range(100)]
    return Entry(name, {(row, 0, ""): answer for row, answer in enumerate(answers)})


def ranking(entries, *metrics):
    return Comparison("file", entries, list(map(named, metrics)), 0).ranking


def test_the_best_is_compared_with_each_other_model():
    entries = [entry("base", range(60)), entry("close", range(2, 14)), entry("best", range(10))]
    found = ranking(entries, "loss", "exact_match")
    assert (found.best, found.metric) == ("best", "exact_match")
    close, base = stats.binomtest(4, 6).pvalue, stats.binomtest(50, 50).pvalue  # the largest of three, and the least
    assert found.gaps == [("close", pytest.approx(0.02), close), ("base", pytest.approx(0.5), pytest.approx(3 * base))]
    assert "over close is 0.0200, which is within noise" in str(found) and "0.5000, which is more than noise" in str(
        found
    )


def test_a_lower_loss_wins_and_one_model_has_no_rank():
    assert ranking([entry("high", (), 2), entry("low", (), 1)], "loss").best == "low"
    assert "ties with it" in str(ranking([entry("one", ()), entry("other", ())], "exact_match"))
    assert ranking([entry("alone", ())], "loss") is None


@pytest.mark.parametrize(
    ("text", "share"),
    [("one two three four five", 0), ("", 0), ("go on " * 6, 7 / 9), ("好的" * 6, 7 / 9), ("!" * 13, 0.9)],
)
def test_repetition(text, share):
    assert Counted.of(named("repetition"), [Answer("", "expected", text)]).value() == pytest.approx(share)
