from dataclasses import replace

from render import samples
from render.samples import MIB, growth, healthy, leaking, series

from memleak.model.results import Finding
from memleak.render.charts import bar_charts, step_charts, variants_of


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
