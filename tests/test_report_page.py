"""The HTML page, in headless Chromium."""

import contextlib
import dataclasses
import shutil
from pathlib import Path

import pytest

from gradcheckpoint import Report
from gradcheckpoint.report.data import Entry, Lifetime, Profile
from tests.dependencies import needs

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = needs("chromium", found=bool(shutil.which("chromium")))

STORED = (Path(__file__).parent / "data" / "report_format_1.json").read_text()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Open a report's page. It must ask for no other file, and log no error."""
    problems = []

    def open_page(report):
        path = tmp_path / "page.html"
        path.write_text(report.to_html(), "utf-8")
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    with contextlib.closing(browser.new_page(offline=True, viewport={"width": 1280, "height": 900})) as page:
        page.set_default_timeout(120_000)
        yield open_page
    assert not problems


def place(page, share):
    box = page.locator("#memory .nsewdrag").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def wait_for_text(page, selector, text):
    page.locator(selector, has_text=text).wait_for()


def column(page, table, number):
    return page.locator(f"{table} tbody td:nth-child({number})").all_text_contents()


def test_the_pointer_the_curve_and_the_table(show):
    page = show(Report.from_json(STORED))
    assert page.inner_text("h1") == "Peak 3.0 KiB → 2.0 KiB (67%), for 0.50 more forward passes"
    assert page.inner_text("#alive-0 h2") == "Before: 3.0 KiB at the peak, in 3 tensors"
    assert page.locator("#curve .textpoint").all_text_contents() == ["auto", "100%"]

    page.mouse.move(*place(page, 0.98))
    wait_for_text(page, "#alive-1 p", "Op 5 of 5")
    assert column(page, "#alive-0", 2) == column(page, "#alive-1", 2) == ["gradient:0"]
    page.mouse.move(0, 0)
    wait_for_text(page, "#alive-0 h2", "at the peak")
    page.mouse.move(*place(page, 0.02))
    wait_for_text(page, "#alive-1 p", "Op 1 of 5")
    page.mouse.click(*place(page, 0.02))
    page.mouse.move(0, 0)

    page.click("th[data-key=name]")
    assert column(page, "#tensors", 2) == ["a/Tanh:0", "b/Tanh:0", "gradient:0"]
    page.click("th[data-key=name]")
    assert column(page, "#tensors", 4) == ["temporary", "recomputed", "kept"]
    page.fill("#search", "TANH checkpoint")
    assert column(page, "#tensors", 2) == ["a/Tanh:0"]
    assert column(page, "#alive-1", 2) == ["a/Tanh:0"]  # the click holds it


def test_names_stay_text_and_each_device_has_its_own_line(show):
    name = "</script><!--<script><img src=x onerror=alert(1)>$data ü"
    text = STORED.replace('"CPU:0": [1024, 2048, 2048', '"GPU:0": [0, 0, 0, 512, 0], "CPU:0": [1024, 2048, 2048')
    for word in ("a/Tanh", "CPU:0", "auto", "in scope b"):
        text = text.replace(word, name)
    page = show(dataclasses.replace(Report.from_json(text), notes=(name,)))
    assert page.inner_text(".note") == page.input_value("#device") == name
    assert f"{name}:0" in column(page, "#tensors", 2) and f"{name}:0" in column(page, "#alive-1", 2)
    assert page.locator("img").count() == 0
    page.select_option("#device", "GPU:0")
    assert page.inner_text("#alive-1 h2").startswith("After: 512 B")


def test_no_text_is_cut_off_or_squeezed_at_any_width(show):
    reason = "the backward pass reads it, and recomputing it would cost more than the budget allows"
    name = "gradients/encoder/layer_11/attention/self/dropout/random_uniform/RandomUniform:0"
    tensor = Lifetime(name, (8, 16, 512, 512), 2**27, reason, "CPU:0", 0, 1, False)
    profile = Profile((name, name), {"CPU:0": (2**27,) * 2}, (tensor,), 0, (Entry(name, tensor.shape, 2**27, reason),))
    page = show(Report(2**27, 2**27, {"CPU:0": 2**27}, 0.0, (), (), profile, profile))
    for width in (1600, 1280, 1000, 800, 375):
        page.set_viewport_size({"width": width, "height": 900})
        cells = page.locator("td, th, .panels p")
        cut = "e => e.scrollWidth > e.clientWidth || e.getBoundingClientRect().right > innerWidth"
        assert cells.evaluate_all(f"cells => cells.filter({cut}).map(e => e.textContent)") == []
        reasons = page.locator(".panels td:last-child, #tensors td:last-child").all()
        assert len(reasons) == 3 and all(cell.bounding_box()["width"] > 120 for cell in reasons)


def test_a_hundred_thousand_ops(show):
    count, spike = 100_000, 31_337
    names = tuple(f"encoder/layer_{number // 100}/op_{number}" for number in range(count))
    tensors = [Lifetime(f"{name}:0", (256,), 1024, "in use", "CPU:0", n, n, False) for n, name in enumerate(names)]
    tensors.insert(0, dataclasses.replace(tensors.pop(spike), bytes=2**20))
    memory = {"CPU:0": tuple(2**20 if number == spike else 1024 for number in range(count))}
    profile = Profile(names, memory, tuple(tensors), spike, (Entry(tensors[0].name, (256,), 2**20, "in use"),))
    page = show(Report(2**20, 2**20, {"CPU:0": 2**20}, 0.0, (), (), profile, profile))

    drawn = "document.getElementById('memory').data[1]"
    assert page.evaluate(f"{drawn}.y.length") < 2000 and page.evaluate(f"Math.max(...{drawn}.y)") == 1
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    page.mouse.move(*place(page, 0.5))
    page.mouse.down()
    page.mouse.move(*place(page, 0.6), steps=3)
    page.mouse.up()
    page.wait_for_function(f"() => {drawn}.customdata[0] > 49000")
    assert page.evaluate(f"{drawn}.y.length") > 1000

    page.click("#next")
    assert page.inner_text("#count").startswith("101 to 200 of 100,000 tensors")
    page.fill("#search", "op_99999")
    assert column(page, "#tensors", 2) == ["encoder/layer_999/op_99999:0"]
