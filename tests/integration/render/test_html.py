import random
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from render import samples
from render.browser import CHROMIUM, open_page
from render.samples import MIB, healthy, leaking, report, series
from support import memleak, needs_sim

from memleak.model.documents import load_report
from memleak.render import html
from memleak.system.text import printable

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
BUILT_INS = [
    "lora-transposed-linear",
    "zero1-checkpoint",
    "clone-before-move",
    "int8-backward",
    "optimizer-reload",
]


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
    assert len(page.of_class("chart")) == 7
    curves = page.tagged("polyline")
    assert len(curves) == 10
    assert all(len(curve["points"].split()) > 1 for curve in curves)
    assert len(page.of_class("warm-up")) == page.text.count("warm-up") == 7
    assert page.tagged("img") == []


@needs_chromium
def test_a_console_error_would_be_seen(tmp_path):
    _, console = browse("<script>missing()</script>", tmp_path)
    assert "missing is not defined" in "".join(console)


@needs_chromium
def test_pointing_at_a_chart_reads_out_exact_values(tmp_path):
    # A slow leak in a large model, a run sampled every tenth step, and one that ended early.
    sparse = replace(series(), steps=list(range(0, 121, 10)), values=list(range(0, 1210, 100)))
    results = [
        leaking("a:slow", series=[series(3, start=80 * 1024 * MIB)]),
        healthy("a:<i>sparse", series=[sparse]),
        healthy("a:short", series=[series(steps=20)]),
    ]
    pointing = """<script type="module">
      const chart = document.querySelector(".chart"), readout = chart.querySelector(".readout");
      const { left, width } = chart.getBoundingClientRect();
      function point(target, type, step) {
        const clientX = left + (width * (step + 7)) / 135;
        target.dispatchEvent(new PointerEvent(type, { bubbles: true, clientX }));
        const cells = [...readout.children].map((cell) => cell.textContent);
        return `<p>${readout.checkVisibility() ? cells.join("|").replace("<", "&lt;") : "hidden"}</p>`;
      }
      const moved = point(chart, "pointermove", 57.2), touched = point(chart, "pointerdown", 10);
      document.body.innerHTML = moved + touched + point(document.body, "pointermove", 10);
    </script>"""
    page, console = browse(html.render(report(*results)) + pointing, tmp_path)
    assert console == []
    assert page.text[-3:] == [
        "step 57|slow|85,899,346,112 B|<i>sparse|600 B at step 60|short|1,048,576 B at step 20",
        "step 10|slow|85,899,345,971 B|<i>sparse|100 B|short|1,048,576 B",
        "hidden",
    ]


@needs_sim
@pytest.mark.slow
def test_the_built_ins_with_long_noisy_series_stay_under_500_kb(tmp_path):
    done = memleak("run", *BUILT_INS, "--json", tmp_path / "run.json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.code == 0, done.out + done.err
    saved, noise = load_report(tmp_path / "run.json"), random.Random(0)
    for result in saved.results:
        for each in result.series:
            # The most costly samples: many digits, and no three on a line.
            each.steps[:] = range(-7, 4089)
            each.values[:] = (80 * 1024 * MIB + noise.randrange(1024 * MIB) for _ in range(4096))
    source = html.render(saved)
    curves = Page(source).tagged("polyline")
    assert len(curves) == len(saved.results) >= 15
    assert all(len(curve["points"].split()) > 400 for curve in curves)
    assert len(source.encode()) < 500_000


def test_many_noisy_runs_share_the_points_of_one_page():
    noisy = replace(series(), steps=list(range(4096)), values=random.Random(0).sample(range(MIB), 4096))
    page = Page(html.render(report(*(healthy(f"test_{n}", series=[noisy]) for n in range(40)))))
    assert 9000 < sum(len(curve["points"].split()) for curve in page.tagged("polyline")) <= 10_000


def test_a_hundred_long_runs_make_a_light_page():
    results = [leaking(f"test_{n}", series=[series(n, steps=2000)]) for n in range(100)]
    source = html.render(report(*results))
    assert len(Page(source).tagged("polyline")) == 100
    assert len(source.encode()) < 500_000


def test_a_curve_is_drawn_against_its_axes():
    rising = replace(series(), steps=[-1, 0, 1, 9], values=[0, 8 * MIB, 8 * MIB, 16 * MIB])
    page = Page(html.render(report(healthy(series=[rising]))))
    assert page.tagged("polyline")[0]["points"] == "0.0,100.0 10.0,52.94 20.0,52.94 100.0,5.88 "
    assert page.of_class("warm-up")[0]["width"] == "15.0%"
    assert [level["y"] for level in page.of_class("level")] == ["100.0%", "70.59%", "41.18%", "11.76%"]
    assert {"0 MiB", "5 MiB", "10 MiB", "15 MiB"} <= set(page.text)


def test_the_baseline_is_marked_at_its_level():
    (baseline,) = Page(html.render(report(samples.regressed()))).of_class("baseline")
    assert baseline["y"] == "52.94%"


def test_a_single_sample_is_a_dot():
    page = Page(html.render(report(healthy(series=[replace(series(), steps=[1], values=[0])]))))
    assert [(dot["cx"], dot["cy"]) for dot in page.tagged("circle")] == [("50.0%", "100.0%")]
    assert "warm-up" not in page.text


@pytest.mark.parametrize(("first", "dashed"), [(leaking(), False), (healthy("train.py:same"), True)])
def test_a_curve_that_would_hide_another_is_dashed(first, dashed):
    curves = Page(html.render(report(first, healthy()))).tagged("polyline")
    assert ["stroke-dasharray" in curve for curve in curves] == [False, dashed]


def test_the_page_refers_to_nothing_outside_itself(source):
    page = Page(source)
    targets = {attributes.get(name) for _, attributes in page.elements for name in ("src", "href")}
    anchors = {f"#{attributes['id']}" for _, attributes in page.elements if "id" in attributes}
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
    assert (len(page.tagged("script")), page.tagged("img")) == (1, [])
    assert page.text.count(printable(samples.AWKWARD)) >= 10


def test_variants_share_a_section():
    page = Page(html.render(report(leaking(series=[]), healthy("other", series=[]), healthy(series=[]))))
    assert [link["href"] for link in page.tagged("a")] == ["#workload-1-1", "#workload-2", "#workload-1-2"]
    assert [section["id"] for section in page.tagged("section")] == ["verdicts", "workload-1", "workload-2"]


@pytest.mark.parametrize("results", [[], [samples.bloated()]])
def test_a_page_without_series_leaves_the_script_out(results):
    source = html.render(report(*results))
    assert Page(source).tagged("script") == []
    assert len(source) < 20_000
