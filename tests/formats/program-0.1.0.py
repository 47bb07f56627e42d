"""Uses every public name of release 0.1.0, with every argument. It must run unchanged on each later one."""

import dataclasses
import sys
from pathlib import Path

import torch

import memleak
from memleak import (
    CheckFailed,
    Finding,
    Result,
    UsageError,
    check,
    compact,
    inspect_checkpoint,
    measure,
    record,
    scenario,
    step,
)

RESULT_FIELDS = """name verdict expected ok device rank steps metrics findings notes reason traceback
bad_input warmup probe threads cpu_capability counted baseline tables series"""
FINDING_FIELDS = """kind message resource device per_step sites retainers hint steps_until_full metric value
limit"""


@scenario
def steady():
    return lambda: record("error", 0.25)


@scenario(
    expect=["growth:tensor"],
    steps=64,
    ranks=None,
    limits={"peak_bytes": "1GiB"},
    tolerate={"python": "1KiB"},
    ignore=["other.py"],
    needs_device=False,
    requires=["torch"],
)
def leaking():
    kept = []
    return lambda: kept.append(torch.zeros(3001))


def raises(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind:
        return True
    return False


def has_fields(value, names):
    return [field.name for field in dataclasses.fields(value)][: len(names.split())] == names.split()


def main(folder):
    assert isinstance(memleak.__version__, str)
    step()  # does nothing outside `watch`

    options = {"warmup": 3, "max_time": 60, "tolerate": {"python": "1KiB"}, "ignore": ["other.py"]}
    leak = check(leaking(), device="cpu", steps=64, limits={"peak_bytes": "1GiB"}, **options)
    assert isinstance(leak, Result) and has_fields(leak, RESULT_FIELDS)
    assert (leak.verdict, leak.ok, leak.device, leak.steps, leak.warmup) == ("fail", False, "cpu", 64, 3)
    (finding,) = leak.findings
    assert isinstance(finding, Finding) and has_fields(finding, FINDING_FIELDS)
    assert (finding.kind, finding.resource, finding.per_step) == ("growth", "tensor", 12004)
    assert finding.matches("growth:tensor") and "torch.zeros(3001)" in finding.sites[0].source
    assert has_fields(finding.sites[0], "file line bytes function source via")
    assert has_fields(leak.series[0], "name device unit steps values")
    assert raises(CheckFailed, leak.raise_for_findings) and issubclass(CheckFailed, AssertionError)

    healthy = check(steady(), device=torch.device("cpu"))
    healthy.raise_for_findings()
    assert healthy.metrics["error"] == 0.25
    assert {"peak_bytes", "step_peak_bytes", "setup_peak_bytes", "resident_bytes"} <= set(healthy.metrics)
    assert raises(UsageError, check, steady(), device="abacus") and issubclass(UsageError, ValueError)

    with measure(device="cpu") as usage:
        total = torch.ones(1000).sum()
    assert (usage.peak_bytes, usage.resident_bytes, usage.device) == (4004, total.nbytes, "cpu")
    assert usage.probe in ("counting-allocator", "python")

    state = {"row": torch.ones(100, 1000)[0]}
    torch.save(state, folder / "bloated.pt")
    torch.save(compact(state, device="cpu"), folder / "lean.pt")
    thresholds = {"max_waste_share": "10%", "max_waste_bytes": "64KiB", "duplicates": True}
    bloated = inspect_checkpoint(folder / "bloated.pt", **thresholds)
    assert (bloated.findings[0].kind, bloated.metrics["wasted_bytes"]) == ("checkpoint_bloat", 396_000)
    assert has_fields(bloated.tables[0], "title columns rows")
    assert inspect_checkpoint(str(folder / "lean.pt")).metrics["tensor_bytes"] == 4000


if __name__ == "__main__":
    main(Path(sys.argv[1]))
