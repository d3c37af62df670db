"""The pages in a real browser."""

import shutil
from dataclasses import replace

import pytest

from calib.text import printable
from tests.pages import results
from tests.pages.results import HOSTILE

pytestmark = pytest.mark.slow

LONG = "/编码器/layers.11/" + "attention" * 30


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def opened_alone(browser, path):
    """The page, which must load with no other request and no complaint."""
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.goto(path.as_uri())

    assert (requests, complaints) == ([path.as_uri()], [])
    return page


@pytest.mark.parametrize(
    ("result", "name"),
    [
        (results.report(layers=1), HOSTILE),
        (results.report(LONG, layers=200), LONG),
        (results.sweep(), HOSTILE),
    ],
    ids=["one layer", "200 layers", "sweep"],
)
def test_a_page_stands_alone_and_fits_the_window(browser, result, name, tmp_path):
    result.save(path := tmp_path / "r.html")
    page = opened_alone(browser, path)
    assert page.locator("script, img, a, iframe").count() == 0
    assert page.locator("h1").text_content() == printable(name)
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        boxes = [chart.bounding_box() for chart in page.locator("svg").all()]
        assert len(boxes) == 4
        assert all(box["width"] > 250 and box["height"] > 100 for box in boxes)


@pytest.mark.parametrize("name", [HOSTILE, LONG], ids=["markup", "long"])
def test_samples_are_embedded_and_fit_the_window(browser, name, tmp_path):
    replace(results.report("net"), gallery=results.gallery(name)).save(path := tmp_path / "r.html")
    page = opened_alone(browser, path)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 11
    assert page.locator("mark").all_text_contents()[:2] == ["Take", "Bake"]
    detection = page.locator(".calib-card").nth(1)
    assert detection.locator(".calib-outline.calib-marked").count() == 1
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        left, right = (image.bounding_box() for image in detection.locator("img").all())
        assert left["width"] > 240
        assert (left["y"] == right["y"]) == (width == 1280)  # Side by side where there is room.
        dog = detection.locator(".calib-outline").first.bounding_box()
        assert dog["x"] - left["x"] == pytest.approx(left["width"] / 4, abs=1)
        assert dog["y"] - left["y"] == pytest.approx(left["height"] / 2, abs=1)
        assert dog["width"] == pytest.approx(left["width"] / 2, abs=1)


def test_a_notebook_around_the_view_looks_as_before(browser):
    looks = """() => [...document.querySelectorAll('#own *')].map(element => {
        const style = getComputedStyle(element);
        return [...style].map(name => style.getPropertyValue(name)).join();
    })"""
    own = "<h1>a</h1><p>b</p><table><tr><td>c</table><svg><text>d</text></svg>"
    notebook = f'<div id="own" style="width: 300px">{own}</div>'
    page = browser.new_page(offline=True)
    page.set_content(notebook)
    before = page.evaluate(looks)
    page.set_content(notebook + results.report()._repr_html_())
    assert page.evaluate(looks) == before
