"""The report as a reader meets it: by keyboard, with no scripts, on a phone, and copied from."""

import re
from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from integration.render import pages
from integration.render.drivers import CHROMIUM, FIREFOX, HEIGHT, Chromium, Firefox
from render import samples
from render.samples import MIB, healthy, leaking, report, series

from memleak.model.units import parse_size
from memleak.render import html, notebook
from memleak.render.grids import verdict_grids

PHONE, DESKTOP = 390, 1200
BROWSERS = [
    pytest.param(Chromium, marks=pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")),
    pytest.param(
        Firefox, marks=[pytest.mark.slow, pytest.mark.skipif(not FIREFOX, reason="firefox is not on PATH")]
    ),
]
IS_VISIBLE = "it.checkVisibility()"
CELLS = "[...it.cells].map((cell) => cell.textContent)"


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, tmp_path_factory):
    started = request.param(tmp_path_factory.mktemp("profile"))
    try:
        started.connect()
        yield started
    finally:
        started.close()


def page_of(*results):
    return html.render(report(*results))


def tab_to(browser, selector):
    for _ in range(20):
        browser.press("Tab")
        if browser.evaluate(f"document.activeElement.matches({selector!r})"):
            return
    pytest.fail(f"The Tab key does not reach {selector}.")


def readout(browser):
    return "|".join(browser.each(".pointed .readout > *"))


def copied(browser, selector):
    """What the clipboard gives when the element has been selected and copied."""
    browser.evaluate(f"getSelection().selectAllChildren(document.querySelector({selector!r}))")
    browser.shortcut("copy")
    browser.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    browser.shortcut("paste")
    return browser.evaluate("document.activeElement.value")


def is_within(inner, outer):
    return outer["left"] - 1 <= inner["left"] and inner["right"] <= outer["right"] + 1


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 1 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 1


def contrast(*colours):
    """As WCAG defines it."""

    def luminance(colour):
        channels = (int(part) / 255 for part in re.findall(r"\d+", colour))
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def test_keys_read_out_the_exact_bytes_at_a_step(browser):
    slow = series(3, start=80 * 1024 * MIB)
    browser.open(page_of(leaking("a:slow", series=[slow]), healthy("a:<i>short", series=[series(steps=20)])))
    tab_to(browser, ".chart")
    moves = [("ArrowRight", 128), ("ArrowLeft", 127), ("PageDown", 113), ("Home", -7), ("ArrowLeft", -7)]
    moves += [("ArrowRight", -6), ("PageUp", 8), ("End", 128)]
    for key, step in moves:
        browser.press(key)
        size, late = f"{slow.values[step + 7]:,} B", " at step 20" * (step > 20)
        assert readout(browser) == f"step {step}|slow|{size}|<i>short|1,048,576 B{late}", key
        assert browser.each("[role=slider]", "it.getAttribute('aria-valuetext')") == [
            f"step {step}: slow {size}; <i>short 1,048,576 B{late}"
        ]
    (box,) = browser.boxes(".readout")
    assert 0 <= box["top"] < box["bottom"] <= HEIGHT
    browser.press("Escape")
    assert browser.each(".readout", IS_VISIBLE) == [False]
    browser.press("Home", "Tab")
    assert browser.each(".readout", IS_VISIBLE) == [False]


def test_arrow_keys_visit_each_sample_of_every_curve_and_no_other_step(browser):
    spaced = {"a:tens": [0, 10, 20, 30, 100], "a:odd": [3, 4, 5, 25]}
    results = [healthy(name, series=[replace(series(), steps=at, values=at)]) for name, at in spaced.items()]
    browser.open(page_of(*results))
    tab_to(browser, ".chart")
    steps = sorted(step for at in spaced.values() for step in at)
    for key, expected in [("ArrowLeft", steps[-2::-1]), ("ArrowRight", steps[1:])]:
        for step in expected:
            browser.press(key)
            assert readout(browser).startswith(f"step {step}|")


def test_with_no_scripts_a_folded_table_gives_every_sample(browser):
    rising, level = series(4 * MIB + 1), series()
    browser.open(page_of(leaking(series=[rising]), healthy(series=[level])), scripts=False)
    assert browser.each(".chart", "it.tabIndex") == [-1]
    assert browser.each(".samples table", IS_VISIBLE) == [False]
    tab_to(browser, ".samples summary")
    browser.press("Enter")
    assert browser.each(".samples table", IS_VISIBLE) == [True]
    heading, *rows = browser.each(".samples tr", CELLS)
    assert heading == ["step", "faulty, bytes", "fixed, bytes"]
    assert rows == [
        [f"{n:,}" for n in row] for row in zip(rising.steps, rising.values, level.values, strict=True)
    ]


def test_an_opened_module_sums_to_its_rows(browser):
    browser.open(page_of(pages.explained()))
    rows = (
        "[...it.children].map((row) => [...row.querySelector('.branch').children].map((n) => n.textContent))"
    )
    modules = browser.each(".tree details[open]", rows)
    assert modules == [
        [["blocks.*", "6.5 GiB"], ["(itself)", "5 GiB"], ["mlp", "1.5 GiB"]],
        [["mlp", "1.5 GiB"], ["up", "1 GiB"], ["(itself)", "512 MiB"]],
    ]
    for (_, whole), *parts in modules:
        assert parse_size(whole) == sum(parse_size(size) for _, size in parts)


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_copied_text_keeps_names_and_figures_apart(browser, width):
    browser.open(page_of(pages.explained(), leaking(), healthy(), *pages.two_capacities()), width=width)
    # Each piece of text that a reader can select, in order.
    pieces = browser.evaluate("""(() => {
      const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
      while (walker.nextNode()) {
        const { parentElement: parent, data } = walker.currentNode;
        if (parent.checkVisibility() && !parent.closest(".chart, .stack")) found.push(data);
      }
      return found;
    })()""")
    text = copied(browser, "body")
    assert text.split() == " ".join(pieces).split()
    for line in ["train.py:23 7 GiB", "model.py:7 6 MiB via torch/nn/linear.py:125", "head 1 GiB"]:
        assert line in text
    assert not re.search(r"\n{5}", re.sub(r"[ \t]", "", text))


def test_a_result_in_a_notebook_is_copied_with_its_spaces(browser):
    browser.open('<meta charset="utf-8">' + notebook.embed(leaking()))
    text = " ".join(copied(browser, "body").split())
    assert text.startswith("FAIL train.py:faulty Tensor memory") and "train.py:31 512 MiB" in text


@pytest.mark.parametrize("width", [PHONE, 700, 900, 1000])
def test_every_figure_of_the_verdicts_is_in_view_on_a_narrow_screen(browser, width):
    long = healthy(
        "tests/test_" + "long_" * 20 + ".py::test_step", device="cuda:0", emulated=True, gpu="a100-80gb"
    )
    results = [*samples.every_status(), pages.explained(), *pages.two_capacities(), long]
    browser.open(page_of(*results), width=width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    filled = "#verdicts td:not(:empty)"
    grids = [grid for grid, _ in verdict_grids(results)]
    cells = [
        pair for grid in grids for row in grid.rows for pair in zip(grid.columns, row, strict=True) if pair[1]
    ]
    assert browser.each(filled) == [cell for _, cell in cells]
    (section,) = browser.boxes("#verdicts")
    assert all(box["width"] and is_within(box, section) for box in browser.boxes(filled))
    if not any(browser.each("#verdicts th", IS_VISIBLE)):
        labels = browser.each(f"{filled}.number", "it.dataset.heading")
        assert labels == [column.heading for column, _ in cells if column.numeric]
        assert "none" not in browser.each(f"{filled}.number", "getComputedStyle(it, '::before').content")


def test_only_a_table_that_scrolls_has_a_shadow_at_its_side(browser):
    def has_shadow(results):
        browser.open(page_of(*results), width=PHONE)
        # Only the table's frame is painted, so the picture is one colour unless that has a shadow.
        style = """body { background: var(--card) } body * { visibility: hidden; scrollbar-width: none }
          .samples .scrolls { visibility: visible }"""
        browser.evaluate(f"document.querySelector('style').append({style!r})")
        browser.evaluate("document.querySelector('.samples').open = true")
        (scrolls,) = browser.each(".samples .scrolls", "it.scrollWidth > it.clientWidth")
        drawn = browser.screenshot()
        browser.evaluate("document.querySelector('.samples .scrolls').style.background = 'none'")
        return scrolls, drawn != browser.screenshot()

    assert has_shadow(pages.seven_variants()) == (True, True)
    assert has_shadow([leaking()]) == (False, False)


@pytest.mark.parametrize("dark", [False, True])
def test_among_many_curves_the_leak_stands_out_and_no_colour_repeats(browser, dark):
    more = [healthy(f"tune:size-{n}", series=[series(start=n * 20 * MIB)]) for n in range(3, 9)]
    browser.open(page_of(*pages.seven_variants(), *more), dark=dark)
    style = "['stroke', 'strokeWidth', 'strokeDasharray'].map((name) => getComputedStyle(it)[name])"
    *others, (colour, thickness, dashes) = curves = browser.each("polyline", style)
    keys = dict(
        browser.each("figcaption .key", "[it.textContent, getComputedStyle(it.firstChild).backgroundColor]")
    )
    assert (colour, dashes) == (keys["cached"], "none")
    assert all(float(thickness[:-2]) >= 1.5 * float(other[:-2]) for _, other, _ in others)
    assert len(curves) == len(set(keys.values())) == 13 and {curve[0] for curve in curves} == set(
        keys.values()
    )
    (card,) = browser.each("#workload-1", "getComputedStyle(it).backgroundColor")
    assert (contrast(card, "rgb(0, 0, 0)") < 2) == dark
    assert min(contrast(card, each) for each in keys.values()) >= 3


def test_a_variants_link_goes_to_that_variant(browser):
    browser.open(page_of(*pages.seven_variants(), pages.explained()), width=PHONE)
    tab_to(browser, "tr:nth-child(7) a")
    browser.press("Enter")
    browser.wait_for("document.querySelector(':target') && scrollY > 0")
    assert browser.each(":target h3") == ["FAIL cached"]
    assert 0 <= browser.boxes(":target")[0]["top"] < 20


ACCUMULATING = ("forward", "backward") * 40 + ("optimizer", "save", "other")


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
@pytest.mark.parametrize(
    ("peak", "where"), [(0, "in forward"), (80, "in optimizer"), (82, "outside any model")]
)
def test_the_timeline_names_every_phase_and_that_of_the_peak(browser, width, peak, where):
    browser.open(page_of(pages.explained(ACCUMULATING, peak)), width=width)
    labels = ".lane span, b.summit"
    assert browser.each(labels) == [
        f"peak 8 GiB {where}",
        "forward",
        "backward",
        "optimizer",
        "save",
        "other",
    ]
    (figure,), boxes = browser.boxes(".timeline"), browser.boxes(f"{labels}, .timeline figcaption")
    assert all(box["width"] > 0 and is_within(box, figure) for box in boxes)
    assert not any(overlap(a, b) for a, b in combinations(boxes, 2))
    assert browser.each(".lane", "it.querySelectorAll('i').length") == [40, 40, 1, 1, 1]
    assert browser.each(".of-peak") == [ACCUMULATING[peak]]
    (dot,) = browser.boxes(".summit circle")
    assert any(
        box["left"] <= dot["x"] + dot["width"] / 2 <= box["right"] for box in browser.boxes(".of-peak i")
    )


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_runs_of_fit_are_drawn_against_the_room(browser, width):
    browser.open(page_of(*pages.two_capacities()), width=width)
    assert [" ".join(text.split()) for text in browser.each(".bars figcaption")] == [
        "Peak by batch_size on t4 with 9 GiB peak reserved out of memory room, 8 GiB",
        "Peak by batch_size on t4 with 5 GiB peak reserved out of memory room, 4 GiB",
    ]
    first = ".bars:first-child"
    (track, *_), (room, *_) = browser.boxes(f"{first} .bar"), browser.boxes(f"{first} .bar b")

    def in_gib(box, side):
        return round(8 * (box[side] - track["left"]) / (room["left"] - track["left"]), 1)

    ends = [in_gib(box, "right") for box in browser.boxes(f"{first} .bar i")]
    assert min(ends[:2]) > 8.5 and ends[2:] == [6, 7, 1, 2]
    paint = "getComputedStyle(it).backgroundImage + getComputedStyle(it).backgroundColor"
    peak, reserved, ran_out, _ = keys = browser.each(f"{first} .key i", paint)
    assert browser.each(f"{first} .bar i", paint) == [ran_out, ran_out, peak, reserved, peak, reserved]
    assert len(set(keys)) == 4 and "nonergba(0, 0, 0, 0)" not in keys
    texts = browser.boxes(f"{first} .bar-text span")
    assert all(is_within(box, track) for box in texts) and not any(overlap(a, b) for a, b in pairwise(texts))
