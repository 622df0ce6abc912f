"""The reports, in a real browser."""

import csv
from dataclasses import replace

import pytest
from support.browser import HOSTILE, browser, click_point, downloaded
from support.data import read_jsonl, write_jsonl
from support.encoders import save_encoder
from support.tables import labelled

import stagelm
from stagelm import Run
from stagelm.evaluation import curves, metrics, outputs
from stagelm.evaluation.comparison import Comparison, Entry
from stagelm.evaluation.results import formatted
from stagelm.generation.answers import Answer

ROWS = 2000
LONG = " ".join(f"w{i}" for i in range(700))


def entry(name, is_wrong, is_a_decider=False):
    answers = {}
    for i in range(ROWS):
        expected = f"class {i % 20} of twenty"
        given = HOSTILE if i == 0 else "class 99 of twenty" if is_wrong(i) else expected
        prompt = HOSTILE if i == 0 else "=1+1" if i == 1 else f"Prompt number {i}."
        confidence = (0.5 if is_wrong(i) else 0.6 + i % 4 / 10) if is_a_decider else None
        answers[i + 1, 0, ""] = Answer(prompt, expected, given, confidence=confidence)
    answers[4, 0, ""] = replace(answers[4, 0, ""], references=("the third class",))
    sides = {"chosen": answers[5, 0, ""].expected, "rejected": "a rude answer"}
    answers[5, 0, ""] = replace(answers[5, 0, ""], sides=sides, preferred="chosen")
    answers[6, 0, ""] = replace(answers[6, 0, ""], expected=f"at 17:45 {LONG}", generated=f"at 15:36 {LONG}")
    return Entry(name, answers, is_a_decider, trained_on={(3, 0, "")})


def compared(*entries):
    return Comparison(HOSTILE, entries, [metrics.named("accuracy")], 0)


@pytest.fixture(scope="module")
def opened():
    with browser() as opened:
        yield opened


@pytest.fixture(scope="module")
def report(tmp_path_factory, trained, opened):
    folder, run = tmp_path_factory.mktemp("report"), Run(trained / "run")
    entries = (
        entry(HOSTILE, lambda i: i % 2),
        entry("tuned", lambda i: i % 10 == 2, True),
        entry("worse", lambda i: i % 4),
    )
    drawn = replace(curves.read(run.tensorboard, lambda: run.history, 5), stages=[(3, 2)])
    outputs.write(folder, [compared(*entries)], {"tuned": drawn})
    return opened(folder / "report.html")


@pytest.fixture
def page(report):
    report.evaluate("go({}, {})")
    yield report
    assert report.problems == []


def test_it_stands_alone_and_keeps_users_text_as_text(page):
    assert len(page.asked) == 1 and page.locator("img, .chart a").count() == 0
    assert page.title() == f"Evaluation of {HOSTILE}, tuned, worse" and page.evaluate("window.ran") is None
    assert page.locator("#rows tbody td").nth(1).inner_text() == HOSTILE
    assert page.locator("#intervals .ytick").first.text_content() == f"{HOSTILE[:11]}…{HOSTILE[-14:]} "
    with downloaded(page).open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.reader(file))
    assert len(lines) == ROWS + 1 and [line[1] for line in lines[1:3]] == [HOSTILE, "'=1+1"]


def test_it_opens_with_the_outcome(page):
    said = f"tuned is the best by accuracy, with 89.90%: 39.95 points ahead of {HOSTILE}, which is more than noise."
    assert page.inner_text("h1") == said and "worse is worse than the baseline" in page.inner_text("#details")
    assert "89.90%\t88.50% to 91.15%" in page.inner_text("#scores")


def test_a_gap_that_is_noise_is_called_so_and_small_values_keep_their_digits():
    one, other = entry("one", lambda i: i % 10 == 2), entry("other", lambda i: i % 10 == 7 or i == 8)
    assert compared(one, other).outcome()[0] == (
        "No model is clearly the best by accuracy: with 89.90%, "
        "one is 0.05 points ahead of other, which is within noise."
    )
    assert compared(one).outcome()[0] == "one scores 89.90% by accuracy, on 2,000 rows."
    assert [formatted("loss", value) for value in (0, 3.2e-5, 0.0123)] == ["0.0000", "3.2e-05", "0.0123"]


def test_curves_have_their_stages_and_the_saved_step(page):
    loss = page.locator("#curves .chart[aria-label=loss]")
    assert loss.locator(".trace.scatter").count() == 2 and loss.locator(".ytick").count() > 2
    assert loss.locator(".annotation-text").all_text_contents() == ["stage 2", "saved"]


def test_classes_charts_and_thresholds_lead_to_their_rows(page):
    assert page.locator("#classes table").first.locator("tbody tr").count() == 21
    page.click("text=class 2 of twenty → class 99 of twenty")
    assert page.inner_text("#count") == "1 to 50 of 100 rows"
    click_point(page, "How often", ".point", 13)
    assert page.inner_text("#count").endswith(" of 500 rows") and "confidence from 0.866667" in page.inner_text(
        "#narrowed"
    )
    assert "--min_confidence 0.6. It then answers 90.0% of these rows, and 99.9%" in page.inner_text("#threshold")
    click_point(page, "accuracy", ".point", 2)
    assert page.input_value("#model") == "2" and page.inner_text("#count").endswith(" of 1,501 rows")


def test_it_shows_other_references_the_side_that_is_preferred_and_what_differs(page):
    references, pair, long = (page.locator("#rows tbody tr").nth(i) for i in (3, 4, 5))
    assert "or: the third class" in references.inner_text()
    assert "rejected: a rude answer" in pair.inner_text() and "prefers the chosen answer" in pair.inner_text()
    assert [long.locator(tag).first.inner_text().strip() for tag in ("del", "ins")] == ["17:45", "15:36"]
    assert long.locator(".answer").first.inner_text() == f"at 15:36 {LONG}"


def test_the_address_holds_the_view_and_back_restores_it(page):
    for choice, count in (("wrong", "202 rows"), ("trained", "1 row"), ("fixed", "999 rows"), ("broken", "200 rows")):
        page.select_option("#show", choice)
        assert page.inner_text("#count").endswith(f" of {count}") and page.locator("#rows tbody tr").count() <= 50
    page.click("#next")
    assert page.inner_text("#count").startswith("51 to 100") and page.url.endswith("#show=broken&page=2")
    page.fill("#search", ' PROMPT "number 302." ')
    assert page.inner_text("#count") == "1 to 1 of 1 row"
    page.go_back()
    page.go_back()
    assert [page.input_value(name) for name in ("#show", "#search")] == ["fixed", ""]
    page.evaluate("go({model: 'x', file: 7, show: 'constructor', page: -3})")
    assert page.inner_text("#count") == "1 to 50 of 2,000 rows"


def test_it_fits_a_phone_and_follows_a_dark_screen(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.querySelector('.main-svg').style.background === 'rgb(13, 17, 23)'")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_findings_are_reviewed_and_the_accepted_ones_give_a_copy(opened, tmp_path):
    rows = labelled(90)
    rows[4] = {"text": f"{rows[4]['text']} <b>", "label": rows[5]["label"]}
    rows += [rows[7], {"text": HOSTILE, "label": HOSTILE}]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    stagelm.audit(tmp_path / "rows.jsonl", output=tmp_path / "audit", base=save_encoder(tmp_path / "encoder"))
    page = opened(tmp_path / "audit/report.html")
    assert page.inner_text("h1") == "In 92 rows, the audit found 1 label that is probably wrong and 1 duplicate."
    assert HOSTILE in page.inner_text("#rows") and page.locator("img, #rows a").count() == 0
    click_point(page, "By kind", ".point")
    page.check("#rows input")
    page.reload()
    assert page.inner_text("#count") == "1 to 1 of 1 finding" and page.is_checked("#rows input")
    [copy] = stagelm.audit(tmp_path / "rows.jsonl", apply=downloaded(page), output=tmp_path / "copy").copies
    rows[4]["label"] = rows[1]["label"]
    assert read_jsonl(copy.read_text()) == rows and page.problems == []
