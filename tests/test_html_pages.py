"""The HTML pages of `probe` and `compare`, opened from file:// URLs in Chromium."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seqmnist
from seqmnist.probe.output import save_probes
from tests.experiments.fake_runs import HOSTILE_NAME, write_run, write_three_groups
from tests.probe.probe_helpers import FRAMES, STEP_COUNT, train_tiny_model

HTML_INJECTION = "</script><img/src=x/onerror=alert(1)>"
CHART_PADDING = 4  # as in probe.js
VIEWPORT_WIDTHS = (390, 640, 992, 1400)
VIEWPORT_HEIGHT = 800


@pytest.fixture(scope="module")
def page():
    """The browser tab of all tests here. While it is open, no other asyncio loop can run."""
    from playwright.sync_api import sync_playwright

    candidates = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    executable_path = next(filter(None, candidates), None)
    if executable_path is None:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        offline_flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=executable_path, args=offline_flags)
        yield browser.new_page()


@pytest.fixture(autouse=True)
def reject_page_events(page):
    """Fail the test if a page requests a resource, opens a dialog or raises an error."""
    events = []

    def record_event(event):
        if getattr(event, "resource_type", None) != "document":
            events.append(event)

    event_names = ("request", "dialog", "pageerror")
    for event_name in event_names:
        page.on(event_name, record_event)
    yield
    for event_name in event_names:
        page.remove_listener(event_name, record_event)
    assert not events


@pytest.fixture(scope="module")
def digit_probe(get_trained_run):
    return seqmnist.load(get_trained_run("image")["run"]).probe()


def resize_viewport(page, width):
    page.set_viewport_size({"width": width, "height": VIEWPORT_HEIGHT})


def open_file(page, path):
    resize_viewport(page, VIEWPORT_WIDTHS[-1])
    page.goto(Path(path).absolute().as_uri())


def open_probe(page, *probes):
    save_probes(probes, Path("probe.html"))
    open_file(page, "probe.html")


def is_in_view(locator):
    """Return whether the element is inside the viewport, with no other element over its center."""
    return locator.evaluate("""element => {
        const { left, right, top, bottom } = element.getBoundingClientRect();
        const topElement = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
        const isInside = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
        return isInside && element.contains(topElement);
    }""")


def read_canvas(canvas):
    """Return the RGBA pixels [height, width, 4] of `canvas`."""
    encoded_png = get_data_url(canvas).split(",")[1]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded_png))))


def wait_for_redraw(page):
    """Charts are drawn by a ResizeObserver, which runs after the next animation frame starts."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")


def get_data_url(canvas):
    return canvas.evaluate("canvas => canvas.toDataURL()")


def assert_unit_is_selected(page, signal, step, unit):
    """`step` and `unit` are 1-based positions in `signal` [T, width]."""
    actual = float(page.inner_text("#selected-value").replace("−", "-"))
    assert actual == pytest.approx(signal[step - 1, unit - 1], rel=0.01, abs=1e-3)
    assert page.inner_text("#step") == f"{step} / {len(signal)}"


def test_keyboard_mouse_and_playback_change_selection(page, digit_probe):
    probe = digit_probe
    open_probe(page, probe)
    assert page.inner_text("#selected-value-label") == "Sensitivity at step 28:"
    progress_canvas = page.locator("#progress-image")
    colored_canvas = page.locator("#colored-image")
    initial_progress_image = get_data_url(progress_canvas)
    initial_colored_image = get_data_url(colored_canvas)

    page.uncheck("#sort-units")
    for key in ("Home", "Shift+ArrowRight", "ArrowRight", "n", "n", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert_unit_is_selected(page, probe["layer1/c"], step=12, unit=3)
    assert f"{probe.answers[11].max():.1%}" in page.inner_text("#prediction")
    assert get_data_url(progress_canvas) != initial_progress_image
    assert get_data_url(colored_canvas) != initial_colored_image

    box = page.locator(".selected .track").bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + box["height"] - 4)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 19.5 / 28, box["y"] + 5)
    page.mouse.up()
    assert_unit_is_selected(page, probe["layer1/c"], step=20, unit=12)

    page.click("#play")
    page.locator("#step", has_text="28 / 28").wait_for()


def test_arrow_keys_step_while_any_control_has_the_focus(page, digit_probe):
    open_probe(page, digit_probe)
    page.select_option("#signal", label="Layer 1: c")
    controls = page.locator("select, input, button").all()
    for key_count, control in enumerate(controls, start=1):
        control.press("ArrowLeft")
        assert_unit_is_selected(page, digit_probe["layer1/c"], step=28 - key_count, unit=1)


def test_controls_and_selection_agree_after_back(page, digit_probe):
    open_probe(page, digit_probe)
    page.select_option("#signal", label="Layer 1: c")
    page.fill("#unit", "5")
    page.uncheck("#sort-units")
    page.fill("#step-slider", "9")
    canvases = [page.locator("#colored-image"), page.locator(".heatmap").first]
    expected_images = list(map(get_data_url, canvases))

    page.goto("about:blank")
    page.go_back()
    page.locator("#step", has_text="9 / 28").wait_for()
    assert page.input_value("#unit") == "5"
    assert_unit_is_selected(page, digit_probe["layer1/c"], step=9, unit=5)
    assert list(map(get_data_url, canvases)) == expected_images


def test_input_and_prediction_stay_in_view_above_the_last_heatmap(page, digit_probe):
    open_probe(page, digit_probe)
    top_label = digit_probe.labels[digit_probe.predicted_index]
    for width in VIEWPORT_WIDTHS:
        resize_viewport(page, width)
        heatmap = page.locator(".heatmap").last
        heatmap.evaluate("element => element.scrollIntoView()")
        assert is_in_view(heatmap)
        assert is_in_view(page.locator("#progress-image"))
        assert is_in_view(page.locator("#prediction").get_by_text(top_label, exact=True))
        assert is_in_view(page.locator("#selected-value"))
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if width <= 992:
            assert page.locator("#toolbar").bounding_box()["height"] < VIEWPORT_HEIGHT / 4


@pytest.mark.parametrize("signal_label", ["sensitivity", "Layer 1: forget_gate"])
def test_digit_has_high_contrast_on_light_and_dark_colors(page, digit_probe, signal_label):
    open_probe(page, digit_probe)
    page.select_option("#signal", label=signal_label)
    screenshot = Image.open(io.BytesIO(page.locator("#colored-image").screenshot()))
    luminance = (np.asarray(screenshot.convert("L")) / 255) ** 2.2
    stroke_rows = np.flatnonzero(digit_probe.example.image.max(axis=(1, 2)) > 200)
    rows = luminance[((stroke_rows + 0.5) / 28 * screenshot.height).astype(int), 2:-2]
    contrast_ratios = (rows.max(axis=1) + 0.05) / (rows.min(axis=1) + 0.05)
    assert contrast_ratios.min() >= 4.5


@pytest.mark.parametrize("bidirectional", [False, True])
def test_only_unread_rows_are_grayed_out(page, get_trained_run, bidirectional):
    overrides = {"bidirectional": True, "steps": 1} if bidirectional else {}
    probe = seqmnist.load(get_trained_run("image", **overrides)["run"]).probe()
    open_probe(page, probe)
    page.fill("#step-slider", "9")
    red_channel = read_canvas(page.locator("#progress-image"))[..., 0]
    is_unchanged = (red_channel == probe.example.image[..., 0]).all(axis=1)
    assert is_unchanged.tolist() == [True] * 8 + [False] + [bidirectional] * 19


def test_gradient_curves_of_different_lengths_are_complete_and_aligned(page):
    model = train_tiny_model()
    open_probe(page, model.probe(FRAMES[0, :3]), model.probe(FRAMES[0]))
    wait_for_redraw(page)
    pixels = read_canvas(page.locator("#gradient-comparison canvas")).astype(int)
    is_opaque = pixels[..., 3] > 200
    is_blue = pixels[..., 2] > pixels[..., 0]
    for is_curve, expected in ((is_blue, [6, 8]), (~is_blue, [0, 8])):
        columns = np.flatnonzero((is_opaque & is_curve).any(axis=0))
        assert (columns[[0, -1]] * STEP_COUNT // pixels.shape[1]).tolist() == expected
    assert page.locator("#comparison-x-axis span").all_inner_texts() == [
        "8 steps before",
        "prediction",
    ]


def test_tokens_are_escaped_and_colored_by_selected_unit(page, get_trained_run):
    tokens = [HTML_INJECTION, "$data", "ran"]
    open_probe(page, seqmnist.load(get_trained_run("tag")["run"]).probe(tokens))
    spans = page.locator("#text span")
    assert spans.all_inner_texts() == tokens
    initial_style = spans.first.get_attribute("style")
    page.select_option("#signal", label="Layer 1: forget_gate")
    assert spans.first.get_attribute("style") != initial_style
    spans.nth(1).click()
    assert page.inner_text("#step") == "2 / 3"


def test_input_curves_pass_through_feature_values(page):
    probe = train_tiny_model().probe(FRAMES[0])
    open_probe(page, probe)
    wait_for_redraw(page)
    is_drawn = read_canvas(page.get_by_role("img", name="Input, at each step"))[..., 3] > 0
    height, width = is_drawn.shape

    y_fractions = (probe.inputs - probe.inputs.min()) / np.ptp(probe.inputs)  # [T, I]
    x_fractions = (np.arange(STEP_COUNT)[:, None] + 0.5) / STEP_COUNT
    chart_height = height - 2 * CHART_PADDING
    rows = (height - CHART_PADDING - y_fractions * chart_height).astype(int)
    columns = (x_fractions * width).astype(int)
    assert is_drawn[rows, columns].all()
    assert is_drawn.mean() < 0.2


def test_page_shows_a_sample_of_a_matrix_state_with_its_unit_numbers(page):
    probe = train_tiny_model(cell="gla", hidden=64).probe(FRAMES[0])
    assert probe["layer1/S"].shape == (STEP_COUNT, 512)
    open_probe(page, probe)
    assert "256 of 512 units" in page.inner_text("#timeline")
    page.select_option("#signal", label="Layer 1: S")
    for key, expected_unit in (("ArrowUp", 3), ("ArrowUp", 5), ("ArrowDown", 3)):
        page.press("#unit", key)
        assert page.input_value("#unit") == str(expected_unit)
        assert_unit_is_selected(page, probe["layer1/S"], STEP_COUNT, expected_unit)


def test_report_sorts_rows_and_shows_run_options(page, run_cli):
    write_three_groups()
    write_run(HOSTILE_NAME.replace("\x1b", ""), 0.5, hidden=1000)
    run_cli("compare", "--html", "report.html")
    open_file(page, "report.html")
    for expected in (["64", "128", "256", "1000"], ["1000", "256", "128", "64"]):
        page.get_by_role("button", name="hidden").click()
        assert page.locator("tbody td:first-child").all_inner_texts() == expected
    assert "<img src=x" in page.locator("tbody tr").first.inner_text()
    page.get_by_text("runs/near1").click()
    assert "hidden = 128" in page.locator("details[open]").inner_text()


def test_report_of_single_seeds_is_legible_at_every_width(page, run_cli):
    write_run("20270108-211300-mnist-lstm", 0.97, cell="lstm", hidden=128)
    write_run("20270108-211310-mnist-lstm", 0.96, cell="lstm", hidden=64, lr=0.003)
    write_run("20270108-211320-mnist-rnn", 0.71, cell="rnn", params=20_000, dropout=0.1)
    run_cli("compare", "--html", "report.html")
    open_file(page, "report.html")
    assert "One seed cannot tell a difference from noise" in page.inner_text("body")
    assert "params" not in page.locator("th").all_inner_texts()
    assert page.locator("figcaption li").first.inner_text() == "cell=lstm hidden=128 (n=1)"

    row = page.locator("tbody tr").last
    name = row.get_by_text("cell=rnn hidden=256")
    for width in VIEWPORT_WIDTHS:
        resize_viewport(page, width)
        page.locator("div:has(> table)").evaluate("element => element.scrollTo(0, 0)")
        assert is_in_view(row.get_by_text("undecided"))
        assert is_in_view(row.get_by_text("71.00"))
        page.locator("div:has(> table)").evaluate("element => element.scrollTo(9999, 0)")
        assert is_in_view(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        scales = page.locator("img").evaluate_all(
            "images => images.map(image => image.width / image.naturalWidth)"
        )
        assert 12 * min(scales) >= 11  # a plot's text is 12 px high at scale 1
