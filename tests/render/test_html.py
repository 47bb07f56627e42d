from html.parser import HTMLParser

import pytest
from render import samples
from render.browser import CHROMIUM, open_page
from render.samples import healthy, leaking, report

from memleak.render import html
from memleak.render.wording import printable

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


class Page(HTMLParser):
    """The elements of a page, and its text outside scripts and styles."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style") and data.strip():
            self.text.append(data.strip())

    def tagged(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    def of_class(self, name):
        return [attributes for _, attributes in self.elements if name in attributes.get("class", "").split()]


def browse(source, folder):
    """Return the page as its scripts left it, and what was written to the console."""
    (folder / "report.html").write_text(source, encoding="utf-8")
    run = open_page(folder / "report.html", "--dump-dom", "--enable-logging=stderr", "--window-size=1200,800")
    return Page(run.stdout), [line for line in run.stderr.splitlines() if ":CONSOLE" in line]


@pytest.fixture(scope="module")
def source():
    results = [*samples.every_status(), samples.regressed(), samples.leaking_descriptors(), samples.awkward()]
    return html.render(report(*results))


@needs_chromium
def test_chromium_draws_every_chart_without_a_console_error(source, tmp_path):
    page, console = browse(source, tmp_path)
    assert console == []
    assert len(page.of_class("js-plotly-plot")) == len(page.of_class("chart")) == 7
    curves = page.of_class("js-line")
    assert len(curves) == 10
    assert all(curve["d"].startswith("M") and "L" in curve["d"] for curve in curves)
    shades = [path for path in page.tagged("path") if "opacity: 0.3" in path.get("style", "")]
    assert len(shades) == page.text.count("warm-up") == 7
    assert page.tagged("img") == []


@needs_chromium
def test_a_console_error_would_be_seen(tmp_path):
    _, console = browse("<script>missing()</script>", tmp_path)
    assert "missing is not defined" in "".join(console)


@needs_chromium
def test_charts_far_down_a_long_page_wait(tmp_path):
    page, console = browse(html.render(report(*(healthy(f"test_{n}") for n in range(100)))), tmp_path)
    assert console == []
    assert (len(page.of_class("js-plotly-plot")), len(page.of_class("chart"))) == (12, 100)


def test_the_page_refers_to_nothing_outside_itself(source):
    page = Page(source)
    targets = {attributes.get(name) for _, attributes in page.elements for name in ("src", "href")}
    anchors = {f"#{section['id']}" for section in page.tagged("section")}
    assert targets - anchors == {None, "data:,"}
    assert any("default-src 'none'" in meta.get("content", "") for meta in page.tagged("meta"))


def test_the_page_holds_the_evidence(source):
    assert {
        "CAUGHT",
        "train.py:31",
        "loss = criterion(model(x), y)",
        "meter.total -> grad_fn (512 chained nodes) -> saved tensors",
        "10 MiB used, 30 MiB wasted",
        "baseline",
        "+25.0%",
        "and 2 more",
        "torch 2.13.0+cpu",
    } <= set(Page(source).text)


def test_user_text_stays_text(source):
    page = Page(source)
    assert (len(page.tagged("script")), page.tagged("img")) == (3, [])
    assert page.text.count(printable(samples.AWKWARD)) >= 10


def test_variants_share_a_section():
    page = Page(html.render(report(leaking(series=[]), healthy("other", series=[]), healthy(series=[]))))
    assert [link["href"] for link in page.tagged("a")] == ["#workload-1", "#workload-2", "#workload-1"]


@pytest.mark.parametrize("results", [[], [samples.bloated()]])
def test_a_page_without_series_leaves_the_library_out(results):
    source = html.render(report(*results))
    assert Page(source).tagged("script") == []
    assert len(source) < 20_000
