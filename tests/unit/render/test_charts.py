import random
from dataclasses import replace

import pytest
from render import samples
from render.samples import MIB, growth, healthy, leaking, series

from memleak.model.results import Finding, Table
from memleak.render.axis import Axis
from memleak.render.bars import bar_charts
from memleak.render.charts import step_charts, variants_of
from memleak.render.listing import listing_of
from memleak.render.strokes import strokes_of


def charts_of(*results):
    return step_charts(variants_of(results))


def test_variants_share_a_chart():
    (chart,) = charts_of(leaking(), healthy())
    assert (chart.title, chart.unit, chart.scale) == ("Tensor memory on cpu", "MiB", MIB)
    assert [curve.label for curve in chart.curves] == ["faulty", "fixed"]
    assert chart.curves[0].colour != chart.curves[1].colour


def test_ranks_share_a_chart_across_devices():
    (chart,) = charts_of(*(healthy(rank=rank, series=[series(device=f"sim:{rank}")]) for rank in range(2)))
    assert [curve.label for curve in chart.curves] == ["rank 0", "rank 1"]


def test_the_series_at_fault_comes_first_with_the_fix_beside_it():
    fixed = healthy("loader.py:fixed", series=[series(), series(name="fd", device="host", unit="count")])
    descriptors, tensors = charts_of(samples.leaking_descriptors(), fixed)
    assert (descriptors.title, descriptors.unit, len(descriptors.curves)) == ("Open descriptors", "", 2)
    assert (descriptors.from_zero, tensors.from_zero) == (False, True)


def test_growth_on_the_host_is_charted_apart_from_the_device():
    result = leaking(findings=[growth(device="cpu")], series=[series(device="sim:0"), series(8)])
    assert [chart.title for chart in charts_of(result)] == ["Tensor memory on cpu", "Tensor memory on sim:0"]


def test_a_long_series_is_thinned_without_losing_a_spike():
    long = series(steps=8000)
    long.values[4321], long.values[77] = 9 * MIB, 1
    (curve,) = charts_of(healthy(series=[long]))[0].curves
    assert len(curve.steps) <= 1000
    assert (curve.steps[0], curve.steps[-1], min(curve.values), max(curve.values)) == (-7, 8000, 1, 9 * MIB)


def test_a_long_jagged_series_keeps_its_extremes():
    jagged = series(steps=8000)
    jagged.values[::2] = [2 * MIB] * len(jagged.values[::2])
    jagged.values[4321], jagged.values[77] = 9 * MIB, 1
    (curve,) = charts_of(healthy(series=[jagged]))[0].curves
    assert len(curve.steps) <= 1000
    assert (curve.steps[0], curve.steps[-1], min(curve.values), max(curve.values)) == (-7, 8000, 1, 9 * MIB)


@pytest.mark.parametrize(("share", "most"), [(1, 1000), (0.1, 500), (0.001, 200)])
def test_curves_share_the_points_of_the_page(share, most):
    noisy = replace(series(), steps=list(range(50_000)), values=random.Random(0).sample(range(MIB), 50_000))
    (chart,) = step_charts(variants_of([leaking(series=[noisy]), healthy(series=[noisy])]), share)
    assert [0.9 * most < len(curve.steps) <= most for curve in chart.curves] == [True, True]


@pytest.mark.parametrize(
    ("values", "unit", "labels"),
    [
        ([0, 0], "B", ["0", "1"]),
        ([3 * MIB, 3 * MIB], "MiB", ["0", "1", "2", "3"]),
        ([81920 * MIB, 81920 * MIB + MIB // 2], "MiB", ["81,920.0", "81,920.2", "81,920.4"]),
        ([0, 2**62], "TiB", ["0", "1,000,000", "2,000,000", "3,000,000", "4,000,000"]),
    ],
)
def test_constant_slow_and_huge_series_have_readable_levels(values, unit, labels):
    (chart,) = charts_of(leaking(series=[replace(series(), steps=[1, 2], values=values)]))
    _, levels = chart.axes()
    assert (chart.unit, [label for _, label in levels.ticks(5, chart.scale)]) == (unit, labels)


def test_only_the_ends_of_straight_stretches_are_kept():
    bent = replace(series(), steps=[1, 2, 3, 4, 5, 7, 9], values=[0, 8, 16, 16, 16, 16, 16])
    (curve,) = charts_of(healthy(series=[bent]))[0].curves
    assert (curve.steps, curve.values, curve.strides) == ([1, 3, 5, 9], [0, 16, 16, 16], [0, 1, 1, 2])


def test_only_the_axis_of_a_series_at_fault_fits_the_data():
    slow = [series(16, start=1024 * MIB)]
    (_, fitted), (_, from_zero) = (charts_of(make(series=slow))[0].axes() for make in (leaking, healthy))
    assert (fitted.end, from_zero.end) == (1024 * MIB - 135, 0)


@pytest.mark.parametrize(
    ("axis", "scale", "labels"),
    [
        (Axis(-7, 128), 1, ["0", "50", "100"]),
        (Axis(-5, 12), 1, ["\N{MINUS SIGN}5", "0", "5", "10"]),
        (Axis(0, 2), 1, ["0", "1", "2"]),
        (Axis(0, 9000), 1, ["0", "2,000", "4,000", "6,000", "8,000"]),
        (Axis(1.6 * MIB, 0), MIB, ["0.0", "0.5", "1.0", "1.5"]),
        (Axis(900 * MIB + 4000, 900 * MIB), MIB, ["900.000", "900.001", "900.002", "900.003"]),
    ],
)
def test_ticks_are_round_and_distinct(axis, scale, labels):
    assert [label for _, label in axis.ticks(5, scale)] == labels


def test_an_empty_series_draws_nothing():
    assert charts_of(healthy(series=[replace(series(), steps=[], values=[])])) == []


def test_the_baseline_is_drawn_on_the_scale_of_the_series():
    result = replace(samples.regressed(), series=[series(start=3 * MIB)])
    assert charts_of(result)[0].curves[0].baseline == 2.5 * MIB


def test_a_regression_is_set_against_its_limit_and_baseline():
    (chart,) = bar_charts(variants_of([samples.regressed()]))
    assert [(bar.segments[0][1], bar.limit) for bar in chart.bars] == [(100, 84), (80, None)]


def test_a_nan_metric_has_an_empty_bar():
    finding = Finding("limit", "error is NaN.", metric="error", value=float("nan"), limit=0.1)
    (chart,) = bar_charts(variants_of([leaking(findings=[finding], metrics={"error": float("nan")})]))
    assert (chart.bars[0].caption, chart.bars[0].segments[0][1]) == ("NaN, limit 0.1", 0)


def test_checkpoint_bars_share_a_scale():
    faulty = healthy("a:faulty", metrics={"file_bytes": 1000, "tensor_bytes": 200, "wasted_bytes": 750})
    fixed = healthy("a:fixed", metrics={"file_bytes": 250, "tensor_bytes": 200, "wasted_bytes": 0})
    (chart,) = bar_charts(variants_of([faulty, fixed]))
    assert [[width for _, width in bar.segments] for bar in chart.bars] == [[20, 75, 5], [20, 0, 5]]


def test_sixty_four_ranks_have_a_colour_each():
    for make in (leaking, healthy):
        assert len({one.colour for one in variants_of([make(rank=rank) for rank in range(64)])}) == 64


def test_curves_that_only_end_together_stay_solid():
    falling = series(-8, start=MIB + 8 * 135), series(-4096, start=MIB + 4096 * 135)
    (chart,) = charts_of(*(healthy(f"a:{n}", series=[one]) for n, one in enumerate(falling)))
    assert [stroke.dashes for stroke in strokes_of(chart)] == ["", ""]


def test_ranks_that_leak_alike_take_turns_on_the_line_of_the_longest():
    results = [leaking(rank=rank, series=[series(MIB, steps=n)]) for rank, n in enumerate([50, 128, 90])]
    strokes = strokes_of(charts_of(*results)[0])
    assert [(one.curve.label, one.dashes, one.offset) for one in strokes] == [
        ("rank 1", "", 0),
        ("rank 2", "9 18", 0),
        ("rank 0", "9 18", 9),
    ]


def test_a_level_stretch_is_one_row_and_a_missing_sample_an_empty_cell():
    listing = listing_of([series(start=5000, steps=2000), series(start=7, steps=3)], 0)
    assert listing.rows == [["-7 to 3", "5,000", "7"], ["4 to 2,000", "5,000", ""]]
    assert listing.listed == listing.sampled == 2008


def test_a_long_listing_has_round_steps_extremes_and_the_samples_of_a_sparse_series():
    long = series(1, steps=8000)
    long.values[4321], long.values[77] = 9 * MIB, 1
    sparse = replace(series(), steps=[3, 777, 4099], values=[10, 20, 30])
    listing = listing_of([long, sparse], 150)
    rows = {int(step.replace(",", "")): cells for step, *cells in listing.rows}
    assert set(rows) == {-7, 3, 70, 777, 4099, 4314, *range(0, 8001, 200)}
    assert all(cells[0] == f"{long.values[step + 7]:,}" for step, cells in rows.items())
    assert [cells[1] for cells in rows.values() if cells[1]] == ["10", "20", "30"]
    assert (listing.listed, listing.sampled) == (len(rows), 8008)


def searched(name, columns, rows, **metrics):
    table = Table("Peak by n", ["n", *columns, "run"], rows)
    return healthy(name, metrics={"fit_runs": len(rows), **metrics}, tables=[table])


def test_runs_under_a_limit_give_their_share_of_it_and_a_failed_one_has_no_bar():
    rows = [[9, "", "", "failed"], [5, 1000, "125.0%", "over the limit"], [4, 500, "62.5%", "fits"]]
    (chart,) = bar_charts(variants_of([searched("a", ["peak_bytes", "of the limit"], rows)]))
    assert [(bar.label, bar.caption, [width for _, width in bar.segments]) for bar in chart.bars] == [
        ("n=9", "failed", []),
        ("n=5", "1000 B peak, 125.0% of the limit, over the limit", [100]),
        ("n=4", "500 B peak, 62.5% of the limit, fits", [50]),
    ]
    assert ([meaning for _, meaning in chart.legend], chart.mark) == (["peak", "over the limit"], "")


def test_capacities_that_round_alike_get_titles_of_their_own():
    rows = [[1, MIB, 2 * MIB, "fits"]]
    results = [
        searched("a", ["peak_bytes", "reserved_bytes"], rows, room_bytes=n * MIB) for n in (8192, 8193)
    ]
    charts = bar_charts(variants_of([replace(one, emulated=True, gpu="t4") for one in results]))
    assert [chart.title for chart in charts] == [
        "Peak by n on t4 with 8 GiB",
        "Peak by n on t4 with 8 GiB (8,590,983,168 B)",
    ]
