"""Results that have been hard to read on a page."""

from dataclasses import replace

from render import samples
from render.samples import MIB, healthy, leaking, series

from memleak.model.breakdown import REST, Breakdown, ModuleBytes, Timeline
from memleak.model.results import Result, Table
from memleak.model.site import Site

GIB = 1024 * MIB


def seven_variants():
    """Five lie on one line, and the leak comes last."""
    level = [healthy(f"tune:rank-{2**n}", series=[series(start=40 * MIB)]) for n in range(5)]
    return [*level, healthy("tune:full", series=[series(start=300 * MIB)]), leaking("tune:cached")]


def explained(phases=("forward",) * 50 + ("backward",) * 44 + ("optimizer",) * 2 + ("other",) * 4, peak=95):
    """A peak in a short phase, and a module that holds most of its bytes itself."""
    sizes = [
        7 * GIB if n == peak else 4 * GIB * min(n, len(phases) - n) // len(phases) for n in range(len(phases))
    ]
    modules = {
        "blocks.*": 5 * GIB,
        "blocks.*.mlp": GIB // 2,
        "blocks.*.mlp.up": GIB,
        "head": GIB,
        REST: GIB // 2,
    }
    breakdown = Breakdown(
        8 * GIB,
        phases[peak],
        {"parameters": GIB, "activations": 7 * GIB},
        [ModuleBytes(*row) for row in modules.items()],
        [Site("train.py", 23, 7 * GIB, "train", "loss = model(x)"), Site(REST, 0, GIB)],
        timeline=Timeline({"parameters": [GIB] * len(phases), "activations": sizes}, list(phases), peak),
    )
    result = samples.regressed()
    (finding,) = result.findings
    finding = replace(finding, sites=[replace(finding.sites[0], via="torch/nn/linear.py:125")])
    metrics = {"peak_bytes": 8 * GIB + 123_456, "resident_bytes": GIB + 7}
    finding = replace(finding, message="peak_bytes rose from 6 GiB to 8 GiB.", limit=6.3 * GIB)
    result = replace(
        result, baseline={"peak_bytes": 6 * GIB, "resident_bytes": GIB}, series=[series(start=GIB)]
    )
    return replace(result, breakdown=breakdown, metrics=metrics, findings=[finding])


def fitted(capacity, *rows):
    """What `fit` finds on an emulated T4. A row has a value, its peak, its reserved bytes and its end."""
    columns = ["batch_size", "peak_bytes", "reserved_bytes", "run"]
    metrics = {"fit_runs": len(rows), "headroom_bytes": GIB, "room_bytes": capacity - GIB}
    tables = [Table("Peak by batch_size", columns, [list(row) for row in rows])]
    name = f"model.py:train on t4 with {capacity // GIB} GiB"
    return Result(
        name, "pass", ok=True, device="cuda:0", metrics=metrics, tables=tables, emulated=True, gpu="t4"
    )


def two_capacities():
    ran_out = ("", "", "out of memory")
    return [
        fitted(
            9 * GIB, (64, *ran_out), (33, *ran_out), (32, 6 * GIB, 7 * GIB, "fits"), (1, GIB, 2 * GIB, "fits")
        ),
        fitted(5 * GIB, (17, *ran_out), (16, 3 * GIB, 4 * GIB, "fits")),
    ]
