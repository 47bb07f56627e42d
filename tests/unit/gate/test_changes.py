"""Two breakdowns compared, for `gate` and `diff`."""

from dataclasses import replace

import pytest

from memleak.gate.changes import changes_since, digest_of
from memleak.gate.differences import compare_results
from memleak.model.breakdown import Breakdown, Part
from memleak.model.results import Finding, Result, exit_code
from memleak.model.site import Site

MIB = 2**20


def part(line, source, mib, module="blocks.*.mlp", category="activations", file="model.py"):
    return Part(category, module, Site(file, line, mib * MIB, "forward", source))


def breakdown(*parts):
    return Breakdown(sum(one.site.bytes for one in parts), "backward", {}, [], [], parts=list(parts))


def result(*parts, name="train", **changes):
    found = breakdown(*parts)
    return replace(
        Result(name, "pass", ok=True, metrics={"peak_bytes": found.bytes}, breakdown=found), **changes
    )


UP, DOWN = part(10, "inner = self.up(hidden)", 200), part(11, "return self.down(inner)", 100)
KEPT = part(41, "self.kept = inner.float()", 96)
LEAK = Finding("growth", "It grows.", "tensor")


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (
            [
                part(40, UP.site.source, 200, file="/elsewhere/model.py"),
                KEPT,
                part(42, DOWN.site.source, 100),
            ],
            [(41, 96)],
        ),
        ([part(10, "inner = self.up(2 * hidden)", 230), DOWN], [(10, 30)]),
        ([part(10, UP.site.source, 200, module="layers.*.ffn"), DOWN, KEPT], [(41, 96)]),
        ([UP, KEPT], [(41, 96)]),
        ([part(10, UP.site.source, 150), DOWN, KEPT], [(41, 96), (10, -50)]),
    ],
    ids=["moved", "edited", "renamed", "replaced", "shrunk"],
)
def test_only_what_changed_is_named(now, expected):
    changes = changes_since(digest_of(breakdown(UP, DOWN)), breakdown(*now))
    assert [(one.site.line, one.site.bytes // MIB) for one in changes] == expected


def test_a_regression_reads_as_one_line_and_its_sites_are_the_change():
    (compared,) = compare_results([result(UP, DOWN)], [result(UP, DOWN, KEPT, name="other")], {})
    (finding,) = compared.findings
    assert finding.message.splitlines()[1] == "peak +96 MiB: activations of blocks.*.mlp, model.py:41"
    assert [(site.line, site.bytes) for site in finding.sites] == [(41, 96 * MIB)]


@pytest.mark.parametrize("module", ["*", "0", "*.up"])
def test_a_module_that_has_only_a_number_is_called_a_layer(module):
    (compared,) = compare_results([result(UP)], [result(UP, part(41, "h = 2 * h", 96, module))], {})
    assert compared.findings[0].message.endswith(f"activations of layer {module}, model.py:41")


def test_a_line_that_is_only_part_of_the_rise_says_how_much():
    (compared,) = compare_results([result(UP)], [result(UP, DOWN, KEPT)], {})
    assert compared.findings[0].message.endswith("model.py:11 (+100 MiB)")


def test_a_line_that_adds_more_than_the_rise_says_what_fell():
    (compared,) = compare_results([result(UP)], [result(part(10, UP.site.source, 170), DOWN)], {})
    assert compared.findings[0].message.endswith("model.py:11 (+100 MiB, less 30 MiB elsewhere)")


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ([result(UP, KEPT)], [result(UP)], 0),
        ([result(UP)], [result(UP, verdict="inconclusive", ok=False)], 0),
        ([result(UP, breakdown=None)], [result(UP, KEPT)], 1),
        ([result(UP)], [result(UP, verdict="fail", findings=[LEAK])], 1),
        ([result(UP, verdict="fail", findings=[LEAK])], [result(UP, verdict="fail", findings=[LEAK])], 0),
        (
            [result(UP)],
            [result(UP, verdict="error", breakdown=replace(breakdown(), moment="out-of-memory"))],
            1,
        ),
        ([result(UP)], [result(UP, verdict="error")], 3),
        ([result(UP)], [result(UP, metrics={})], 3),
        ([result(UP, metrics={})], [result(UP)], 3),
        ([result(UP), result(UP, name="gone")], [result(UP)], 3),
        ([], [], 3),
    ],
)
def test_what_counts_as_worse_and_what_cannot_be_compared(old, new, code):
    assert exit_code(compare_results(old, new, {})) == code


@pytest.mark.parametrize(("rise", "lines"), [(96, [41]), (146, [41, 50])])
def test_gradients_are_part_of_a_step_s_peak_only_where_the_step_makes_them(rise, lines):
    def with_step_peak(mib, *parts):
        made = result(*parts)
        return replace(made, metrics=made.metrics | {"step_peak_bytes": mib * MIB})

    gradients = part(50, "loss.backward()", 50, category="gradients")
    old, new = with_step_peak(200, UP), with_step_peak(200 + rise, UP, KEPT, gradients)
    (finding,) = (f for f in compare_results([old], [new], {})[0].findings if f.metric == "step_peak_bytes")
    assert [site.line for site in finding.sites] == lines
