"""A breakdown in each format."""

from dataclasses import replace

import pytest

from memleak.model.breakdown import REST, Advice, Breakdown, ModuleBytes, Timeline
from memleak.model.results import Report, Result
from memleak.model.site import Site
from memleak.render import html, markdown
from memleak.render.peaks import module_grid
from memleak.render.text import describe
from memleak.render.timeline import drawing_of

HOSTILE = "<script>`|@a\x1b[2J"
MODULES = {
    "blocks.*.mlp.up": 400,
    "blocks.*.mlp.down": 100,
    "blocks.*.norm": 200,
    "head": 250,
    "tiny": 10,
    REST: 40,
}
BREAKDOWN = Breakdown(
    1000,
    "backward",
    {"parameters": 300, "activations": 700},
    [ModuleBytes(*row) for row in MODULES.items()],
    [Site("model.py", 41, 600, "forward", "x = y"), Site(REST, 0, 400)],
    timeline=Timeline(
        {"parameters": [300] * 4, "activations": [0, 500, 700, 0]}, ["forward"] * 2 + ["backward"] * 2, 2
    ),
)


def test_the_tree_sums_children_into_parents_and_its_top_rows_to_the_peak():
    assert [row[:2] for row in module_grid(BREAKDOWN).rows] == [
        ("blocks.*", "700 B"),
        ("  mlp", "500 B"),
        ("    up", "400 B"),
        ("    down", "100 B"),
        ("  norm", "200 B"),
        ("head", "250 B"),
        (REST, "50 B"),
    ]


def test_the_rows_under_a_module_sum_to_it():
    sizes = {"block": 600, "block.up": 200, "block.tiny": 5, "head": 190, "head.tiny": 5}
    found = replace(BREAKDOWN, modules=[ModuleBytes(*row) for row in sizes.items()])
    assert [row[:2] for row in module_grid(found).rows] == [
        ("block", "805 B"),
        ("  (itself)", "600 B"),
        ("  up", "200 B"),
        ("  (rest)", "5 B"),
        ("head", "195 B"),
    ]


def test_the_mark_of_the_peak_lies_on_the_top_layer():
    drawing = drawing_of(BREAKDOWN)
    x, y, _ = drawing.peak
    assert x == 62.5 and f"50.0,{y} 75.0,{y}" in drawing.layers[-1][1]
    assert drawing.phases == [(0, 50, "forward"), (50, 50, "backward")]


def test_users_text_stays_text():
    found = replace(
        BREAKDOWN,
        categories={HOSTILE: 1000},
        modules=[ModuleBytes(HOSTILE, 1000), ModuleBytes(REST, 0)],
        sites=[Site(HOSTILE, 1, 1000, HOSTILE, HOSTILE)],
        advice=[Advice("kind", HOSTILE, 5, HOSTILE, 1)],
        timeline=replace(BREAKDOWN.timeline, phases=[HOSTILE] * 4),
    )
    result = Result("train", "pass", breakdown=found)
    page, summary = html.render(Report({}, [result])), markdown.render(Report({}, [result]))
    assert "<script>" not in page and page.count("&lt;script&gt;") >= 5
    assert "\x1b" not in page + summary + describe(result)
    assert summary.count(r"| ``<script>`\|@a") == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"bytes": 0},
        {"timeline": None},
        {"timeline": Timeline({"other": [1]}, ["a", "b"], 7)},
        {"modules": [], "sites": []},
    ],
)
def test_an_empty_or_edited_breakdown_still_renders(changes):
    result = Result("train", "pass", breakdown=replace(BREAKDOWN, **changes))
    assert "activations" in html.render(Report({}, [result])) and "activations" in describe(result)
