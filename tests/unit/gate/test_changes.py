"""Two breakdowns compared, for `gate` and `diff`."""

from dataclasses import replace

import pytest

from memleak.gate.changes import changes_since, digest_of
from memleak.gate.differences import compare_results
from memleak.model.breakdown import Breakdown, Level, Part
from memleak.model.results import Finding, Result, exit_code
from memleak.model.site import Site

MIB = 2**20


def part(line, source, mib, module="blocks.*.mlp", category="activations", file="model.py"):
    return Part(category, module, Site(file, line, mib * MIB, "forward", source))


def breakdown(*parts):
    return Breakdown(sum(one.site.bytes for one in parts), "backward", {}, [], [], parts=list(parts))


def level(*parts):
    return Level("peak_bytes", breakdown(*parts).bytes, list(parts))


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
    changes = changes_since(digest_of(level(UP, DOWN)), level(*now))
    assert [(one.site.line, one.site.bytes // MIB) for one in changes] == expected


def test_a_regression_reads_as_one_line_and_its_sites_are_the_change():
    (compared,) = compare_results([result(UP, DOWN)], [result(UP, DOWN, KEPT, name="other")], {})
    (finding,) = compared.findings
    assert (
        finding.message
        == "The peak rose from 300 to 396 MiB, with 96 MiB more in activations of blocks.*.mlp."
    )
    assert [(site.line, site.bytes) for site in finding.sites] == [(41, 96 * MIB)]


@pytest.mark.parametrize("module", ["*", "0", "*.up"])
def test_a_module_that_has_only_a_number_is_called_a_layer(module):
    (compared,) = compare_results([result(UP)], [result(UP, part(41, "h = 2 * h", 96, module))], {})
    assert compared.findings[0].message.endswith(f"activations of layer {module}.")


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
        return result(*parts, metrics={"step_peak_bytes": mib * MIB})

    gradients = part(50, "loss.backward()", 50, category="gradients")
    old, new = with_step_peak(200, UP), with_step_peak(200 + rise, UP, KEPT, gradients)
    (finding,) = (f for f in compare_results([old], [new], {})[0].findings if f.metric == "step_peak_bytes")
    assert [site.line for site in finding.sites] == lines


def test_only_the_few_lines_that_add_the_most_are_listed():
    added = [part(20 + n, f"h{n} = " + "abcdef"[n] * 30, mib) for n, mib in enumerate([90, 50, 40, 30, 2])]
    (compared,) = compare_results([result(UP)], [result(UP, *added)], {})
    assert [site.line for site in compared.findings[0].sites] == [20, 21, 22]


BEFORE = {"parameter": 100, "gradient": 100, "activation": 10, "peak": 300, "setup_peak": 300, "host_peak": 1}


@pytest.mark.parametrize(
    ("now", "causes"),
    [
        ({"activation": 80, "peak": 370, "setup_peak": 370}, {"activation": ["peak", "setup_peak"]}),
        ({"parameter": 200, "activation": 18}, {"parameter": [], "activation": []}),
        ({"parameter": 200, "gradient": 200, "activation": 18}, {"parameter": ["gradient", "activation"]}),
        ({"activation": 12, "peak": 900, "setup_peak": 900}, {"activation": [], "peak": ["setup_peak"]}),
        ({"peak": 330, "setup_peak": 900}, {"peak": [], "setup_peak": []}),
        ({"activation": 20, "host_peak": 1000}, {"activation": [], "host_peak": []}),
    ],
)
def test_a_cause_takes_in_only_the_rises_that_it_can_account_for(now, causes):
    old, new = ({f"{name}_bytes": mib * MIB for name, mib in one.items()} for one in (BEFORE, BEFORE | now))
    (compared,) = compare_results([result(metrics=old)], [result(metrics=new)], {})
    found = {one.metric[:-6]: [name[:-6] for name in one.moved_with] for one in compared.findings}
    assert found == causes


def test_the_random_state_that_checkpointing_keeps_on_the_host_is_no_regression():
    old, new = (result(metrics={"host_peak_bytes": size}) for size in (104, 104 + 80 * 5056))
    assert compare_results([old], [new], {})[0].verdict == "pass"


def test_levels_that_do_not_account_for_a_rise_name_no_line():
    old = result(UP, breakdown=None, levels=[level(UP)])
    new = result(breakdown=None, levels=[level(UP, part(4, "x = 1", 1))], metrics={"peak_bytes": 900 * MIB})
    (compared,) = compare_results([old], [new], {})
    assert not compared.findings[0].sites and "--breakdown" in compared.notes[0]
