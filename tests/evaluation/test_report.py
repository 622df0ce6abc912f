"""The report, in a real browser."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from stagelm import Run
from stagelm.evaluation import curves, metrics, outputs
from stagelm.evaluation.comparison import Comparison, Entry
from stagelm.generation.answers import Answer

HOSTILE = '</script><img src=x onerror="window.ran = 1"><!-- {{ 7 * 7 }} &amp;'
ROWS = 10_000


def entry(name, is_wrong, is_a_decider=False):
    answers = {}
    for i in range(ROWS):
        expected = f"class {i % 7} of seven"
        given = HOSTILE if i == 0 else "class 9 of seven" if is_wrong(i) else expected
        prompt = HOSTILE if i == 0 else f"Prompt number {i}."
        answers[i + 1, 0, ""] = Answer(prompt, expected, given, confidence=0.5 + i % 5 / 10 if is_a_decider else None)
    answers[4, 0, ""] = replace(answers[4, 0, ""], references=("the third class",))
    sides = {"chosen": answers[5, 0, ""].expected, "rejected": "a rude answer"}
    answers[5, 0, ""] = replace(answers[5, 0, ""], sides=sides, preferred="chosen")
    return Entry(name, answers, is_a_decider, trained_on={(3, 0, "")})


@pytest.fixture(scope="module")
def page(tmp_path_factory, trained):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("there is no browser (put Chromium or Chrome on the PATH)")
    folder, entries = (
        tmp_path_factory.mktemp("report"),
        [entry(HOSTILE, lambda i: i % 2), entry("tuned", lambda i: i % 100 == 2, True)],
    )
    run = Run(trained / "run")
    drawn = {"tuned": curves.read(run.tensorboard, lambda: run.history)}
    outputs.write(folder, [Comparison(HOSTILE, entries, [metrics.named("accuracy")], 0)], drawn)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser) as chromium:
        page = chromium.new_context(offline=True).new_page()
        page.problems, page.asked = [], []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("console", lambda message: page.problems.append(message.text))
        page.on("request", lambda request: page.asked.append(request.url))
        page.goto((folder / "report.html").as_uri())
        yield page


def test_it_stands_alone_and_keeps_users_text_as_text(page):
    assert page.problems == [] and len(page.asked) == 1 and page.locator("img").count() == 0
    assert page.title() == f"Evaluation of {HOSTILE}, tuned" and page.evaluate("window.ran") is None
    assert page.locator("#rows tbody td").nth(1).inner_text() == HOSTILE


def test_it_has_scores_curves_and_classes(page):
    assert "0.9899\t0.9877 to 0.9917" in page.inner_text("#scores") and "better (p < 0.001)" in page.inner_text(
        "#scores"
    )
    assert page.locator("#curves svg[aria-label=loss] polyline").count() == 3
    assert "class 2 of seven\tclass 9 of seven\t15" in page.inner_text("#classes")
    assert page.locator("#classes rect").count() == 15


def test_it_shows_other_references_and_the_side_that_is_preferred(page):
    references, pair = (page.locator("#rows tbody tr").nth(i).inner_text() for i in (3, 4))
    assert "or: the third class" in references
    assert "rejected: a rude answer" in pair and "prefers the chosen answer" in pair


def test_rows_are_filtered_searched_and_diffed_a_page_at_a_time(page):
    for choice, count in (("wrong", "101"), ("fixed", "5,000"), ("trained", "1"), ("all", "10,000"), ("broken", "100")):
        page.select_option("#filter", choice)
        assert page.inner_text("#count").endswith(f" of {count} rows") and page.locator("#rows tbody tr").count() <= 50
    page.click("#next")
    assert page.inner_text("#count").startswith("51 to 100") and page.is_disabled("#next")
    page.fill("#search", "NUMBER 302.")
    assert page.inner_text("#count") == "1 to 1 of 1 rows"
    assert [page.inner_text(f"#rows {tag}").strip() for tag in ("del", "ins")] == ["1", "9"]
