"""A real browser that has no network."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = '</script><img src=x onerror="window.ran = 1"><a href="//x.invalid">a</a><!-- {{ 7 * 7 }} &amp;'


@contextmanager
def browser():
    """Yields a function that opens a file. Its page lists its `problems`, and the addresses that it has `asked` for."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("there is no browser (put Chromium or Chrome on the PATH)")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as chromium:

        def opened(path):
            page = chromium.new_context(offline=True).new_page()
            page.problems, page.asked = [], []
            page.on("pageerror", lambda error: page.problems.append(error))
            page.on("console", lambda message: page.problems.append(message.text))
            page.on("request", lambda request: page.asked.append(request.url))
            page.goto(path.as_uri())
            return page

        yield opened


def click_point(page, chart, selector, number=0):
    """Plotly takes the mouse on a layer above what it draws."""
    point = page.locator(f".chart[aria-label^='{chart}'] {selector}").nth(number)
    point.evaluate("node => node.scrollIntoView({block: 'center'})")
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hoverlayer .hovertext")
    page.mouse.down()
    page.mouse.up()


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path()
