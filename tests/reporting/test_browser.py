"""The page in Chromium, which is found on PATH."""

import os
import shutil
from dataclasses import replace

import pytest

from support.reports import MACHINE, RANKS, Case, Outcome, all_formats, night

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The least contrast of any text with what is behind it, as WCAG defines it.
CONTRAST = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(v => v / 255)
        .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
        .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
    const behind = e => {
        const colour = getComputedStyle(e).backgroundColor;
        return colour == "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : colour;
    };
    return Math.min(...[...document.querySelectorAll("h1, h2, p, b, span, th, pre, summary")].map(e => {
        const ratio = light(getComputedStyle(e).color) / light(behind(e));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.fixture(scope="module")
def browser():
    def missing(what):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"the browser test needs {what}")

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        missing("chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, which must load nothing else and log nothing."""
    events, pages = [], []

    def open_page(html, width=1200, scheme="light"):
        (path := tmp_path / "page.html").write_text(html, "utf-8")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 700}, color_scheme=scheme))
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert events == []


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    """Of 80 results, the last has begun to fail, on a model of 93 layers and 8 ranks."""
    store = tmp_path_factory.mktemp("regression") / "store.db"
    sound = [Outcome(contract=f"contract_{i // 8}", kernel=f"kernel_{i % 8}") for i in range(79)]
    night(store, "1", *sound, Outcome([Case(700), Case(5)], "kda_input", "planted", units=RANKS))
    broken = Outcome([Case(700, "fail", 3e-3), Case(6)], "kda_input", "planted", units=RANKS)
    night(
        store, "2", *sound, broken, machine=replace(MACHINE, versions=MACHINE.versions | {"triton": "3.7.0"})
    )
    return all_formats(store)[1]["html"]


def overflows(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (760, "light"), (360, "dark")])
def test_the_first_screen_tells_the_regression(visit, regression, width, scheme):
    page = visit(regression, width, scheme)
    assert page.inner_text("h1") == "Failed: a new failure of kda_input on planted"
    for selector, text in ((".new-failure", "kda_input on planted"), (".version", "triton 3.6.0 → 3.7.0")):
        box = page.locator(selector).bounding_box()
        assert text in page.inner_text(selector) and box["y"] + box["height"] < 700
    assert page.locator(".result:not(.head):visible").count() == 12
    assert page.locator(".result:not(.head)").count() == 80
    assert page.locator("td.x").bounding_box()["width"] >= 6
    assert page.evaluate(CONTRAST) >= 4.5
    is_dark = page.evaluate("getComputedStyle(document.body).backgroundColor") != "rgb(255, 255, 255)"
    assert is_dark == (scheme == "dark")
    assert not overflows(page)


def test_a_failure_has_its_maps_and_its_command(visit, regression):
    page = visit(regression)
    page.click(".new-failure a")
    assert "planted" in page.inner_text(":target")
    page.click("#failures .command")
    assert page.evaluate("getSelection().toString()").strip().endswith("--case bank-700-m1-seed0")
    whole, wrong = (page.locator(each).bounding_box() for each in (".wrong svg", ".wrong path.w3"))
    assert (wrong["x"] - whole["x"]) / whole["width"] == pytest.approx(31 / 32, abs=0.01)
    layers = page.locator("#coverage .card").first
    assert [layers.locator(f"td{look}").count() for look in ("", ".u", ".n")] == [744, 741, 2]
    assert layers.locator("td.x").get_attribute("title").startswith("layer 87 rank 4: failed")
    row = page.locator(".result", has_text="planted").locator(".trend").first
    assert row.locator("text.fail").bounding_box()["y"] < row.locator(".limit").evaluate(
        "line => line.getBoundingClientRect().y"
    )


def test_hostile_text_stays_text(visit, hostile):
    page = visit(hostile["html"], 360)
    assert page.locator("script, img, [onload], [onerror], [src], [href]:not([href^='#'])").count() == 0
    assert "<script>" in page.title() and "<script>" in page.inner_text("#failures li")
    assert "<script>" in page.locator("td.x").get_attribute("title")
    assert not overflows(page)
