"""Results built by hand, one of each shape that the renderers meet."""

from dataclasses import replace
from pathlib import Path

from memleak.model.results import Finding, Report, Result, Series, Table
from memleak.model.site import Site

MIB = 1024**2
ENVIRONMENT = {"memleak": "0.1.0", "torch": "2.13.0+cpu", "python": "3.11.7"}
# Something for every format to misread.
AWKWARD = (
    "[bold]x[/] [/nope] :smile: \x1b[31mred\x07\x00\x9b \u202e\udc80\uffff é漢 </script><!--<script>"
    '<img src=x onerror="console.error(1)"> <b>b</b> &amp; a|b `c` *d* _e_ [f](g) $h$ @i #1 {{ 7*7 }} ]]> \\'
)


def series(rate=0, *, name="tensor", device="cpu", start=MIB, steps=128, unit="bytes"):
    numbers = list(range(-7, steps + 1))
    return Series(name, device, unit, numbers, [start + rate * (step + 7) for step in numbers])


def healthy(name="train.py:fixed", **changes):
    metrics = {"peak_bytes": 8 * MIB, "resident_bytes": MIB}
    result = Result(
        name, "pass", ok=True, device="cpu", steps=128, warmup=8, metrics=metrics, series=[series()]
    )
    return replace(result, **changes)


def growth(**changes):
    finding = Finding(
        "growth",
        "Tensor memory on cpu grows by 4 MiB per step.",
        "tensor",
        "cpu",
        4 * MIB,
        sites=[Site(str(Path.cwd() / "train.py"), 31, 512 * MIB, "train", "loss = criterion(model(x), y)")],
        retainers=["meter.total -> grad_fn (512 chained nodes) -> saved tensors"],
        hint="add loss.detach() or loss.item() to the total, not loss",
        steps_until_full=19437,
    )
    return replace(finding, **changes)


def leaking(name="train.py:faulty", **changes):
    leak = {"verdict": "fail", "ok": False, "findings": [growth()], "series": [series(4 * MIB)]}
    return healthy(name, **leak | {"metrics": {"peak_bytes": 548 * MIB}} | changes)


def bloated(name="runs/model.pt", rows=12):
    return Result(
        name,
        "fail",
        metrics={"file_bytes": 41 * MIB, "tensor_bytes": 10 * MIB, "wasted_bytes": 30 * MIB},
        findings=[
            Finding("checkpoint_bloat", "No saved tensor reaches 30 MiB.", retainers=["layer.0.weight"])
        ],
        tables=[Table("Waste by key", ["key", "wasted_bytes"], [[f"layer.{i}", MIB] for i in range(rows)])],
    )


def crashed(name="crash.py:train"):
    trace = 'Traceback (most recent call last):\n  File "crash.py", line 3, in train\nValueError: no data\n'
    return Result(name, "error", reason="The workload raised ValueError: no data", traceback=trace)


def awkward():
    site = Site(AWKWARD, 1, 8, AWKWARD, AWKWARD, AWKWARD)
    return leaking(
        AWKWARD,
        device=AWKWARD,
        expected=[AWKWARD],
        findings=[growth(message=AWKWARD, sites=[site], retainers=[AWKWARD], hint=f"{AWKWARD}\n# two")],
        metrics={"peak_bytes": float("nan"), "resident_bytes": float("inf"), AWKWARD: 1.5},
        baseline={"peak_bytes": 0, AWKWARD: 1.0},
        notes=[AWKWARD],
        reason=AWKWARD,
        traceback=f"{AWKWARD}\n```\n</pre>\r{AWKWARD}",
        tables=[Table(AWKWARD, [AWKWARD, "n"], [[AWKWARD, 1]])],
        series=[series(8, device=AWKWARD), series(name=AWKWARD)],
    )


def every_status():
    return [
        leaking(),
        healthy(),
        leaking("lora-transposed-linear:faulty", ok=True, expected=["growth"]),
        healthy("lora-transposed-linear:fixed", device="sim:0", probe="sim"),
        healthy("lora-transposed-linear:subtle", ok=False, expected=["growth:tensor"]),
        healthy("short.py:train", verdict="inconclusive", ok=False, reason="Too few steps.", probe="python"),
        crashed(),
        Result("big.py:train", "skipped", reason="It needs a second device."),
        bloated(),
    ]


def report(*results):
    return Report(ENVIRONMENT, list(results))


def regressed(name="gated.py:train"):
    message = "peak_bytes rose from 8 MiB to 10 MiB."
    finding = Finding("regression", message, metric="peak_bytes", value=10 * MIB, limit=8.4 * MIB)
    return healthy(
        name,
        verdict="fail",
        ok=False,
        findings=[replace(finding, sites=[Site("model.py", 7, 6 * MIB, source="h = self.up(x)")])],
        metrics={"peak_bytes": 10 * MIB, "resident_bytes": MIB},
        baseline={"peak_bytes": 8 * MIB, "resident_bytes": MIB // 2},
    )


def leaking_descriptors(name="loader.py:train"):
    site = Site("loader.py", 9, 256, source="files.append(open(path))")
    finding = Finding("growth", "Open descriptors grow by 2 per step.", "fd", "host", 2, sites=[site])
    descriptors = series(2, name="fd", device="host", start=5, unit="count")
    return leaking(name, findings=[finding], series=[series(), descriptors])
