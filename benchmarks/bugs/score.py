"""Scores memleak and three other leak detectors on real bugs. docs/comparison.md explains the set-up."""

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import releases
from releases import METRICS, ROOT, SIDES, WORKLOADS, Case

sys.path.insert(0, str(ROOT / "benchmarks" / "rivals"))

import compare
from cleanup import clean_up_on_signals
from compare import Setting

# For each case, the answer on each side.
Answers = dict[str, dict[str, dict[str, Any]]]
Row = dict[str, Any]

# The corpus's settings, less one that is worse there in both columns.
SETTINGS = [
    setting
    for setting in compare.SETTINGS
    if (setting.tool, setting.label) != ("python-leak-hunter", "defaults")
]
# These steps get slower as they leak, so that a full run takes minutes. Both releases get a shorter one.
SLOWING = {"peft_delete_adapter", "peft_xlora_hooks"}
SHORTER = {
    "psleak": {"times": 20, "retries": 5},
    "python-leak-hunter": {"warmup": 20, "iterations": 100},
    "pytest-memray": {"settle": 20, "loops": 100},
}
# A rival repeats one call. Memory that stays shows only if that call is the workload's whole life.
LIFE_STEPS = 2
# pytest-memray has a marker for each kind of limit. The limit on what stays is for one life.
MEMRAY_LIMITS = {
    "peak": {"marker": "limit_memory", "settle": 20, "loops": 20},
    "retained": {"marker": "limit_leaks", "settle": 2, "loops": 1},
}


def job_for(setting: Setting, case: Case, side: str) -> dict[str, Any]:
    options = setting.options | (SHORTER[setting.tool] if case.name in SLOWING else {})
    if setting.tool == "pytest-memray" and case.limit is not None:
        options = {**MEMRAY_LIMITS[case.kind], "limit": f"{case.limit} B"}
    life = LIFE_STEPS if case.kind == "retained" else 0
    return {"target": case.target, "options": options, "path": case.folders(side), "life": life}


def ask_memleak(case: Case, side: str) -> dict[str, Any]:
    limit = [] if case.limit is None else ["--limit", f"{METRICS[case.kind]}={case.limit}"]
    start = time.monotonic()
    try:
        (answer,) = compare.ask_memleak([case.target, *limit], WORKLOADS, case.environment(side)).values()
    except compare.DidNotRun as error:
        answer = {"verdict": "error", "detail": str(error)}
    return {**answer, "wall_seconds": round(time.monotonic() - start, 2)}


def ask(setting: Setting, cases: Sequence[Case]) -> Answers:
    if setting.tool == "memleak":
        return {case.name: {side: ask_memleak(case, side) for side in SIDES} for case in cases}
    jobs = {f"{case.name}@{side}": job_for(setting, case, side) for case in cases for side in SIDES}
    try:
        answers = compare.ask_rival(setting.tool, jobs, WORKLOADS)
    except compare.DidNotRun as error:
        sys.exit(f"{setting.tool} did not run:\n{error}")
    return {case.name: {side: answers[f"{case.name}@{side}"] for side in SIDES} for case in cases}


def shorten(answer: dict[str, Any]) -> dict[str, Any]:
    """The file is committed, so paths lose their folders. An error keeps its end, and a finding its start."""
    detail = re.sub(r"(?<![\w.])/(?:[^\s/\"']+/)+", "", answer.get("detail") or "").strip()
    return {**answer, "detail": detail[-300:] if answer["verdict"] == "error" else detail[:300]}


def outcome(sides: dict[str, dict[str, Any]]) -> str:
    """One for each case. Flagging the fixed release is a false alarm, whatever was said of the other."""
    if sides["fixed"]["verdict"] == "fail":
        return "false_alarm"
    verdicts = tuple(sides[side]["verdict"] for side in SIDES)
    return {("fail", "pass"): "caught", ("pass", "pass"): "missed"}.get(verdicts, "no_verdict")


def merge(rows: list[Row], setting: Setting, answers: Answers) -> list[Row]:
    """Replaces the setting's answers on these cases, and keeps all others."""
    saved = {(row["tool"], row["label"]): row for row in rows}
    cases = saved.get((setting.tool, setting.label), {}).get("cases", {})
    for name, sides in answers.items():
        short = {side: shorten(answer) for side, answer in sides.items()}
        cases[name] = {"outcome": outcome(sides), **short}
    saved[setting.tool, setting.label] = {
        "tool": setting.tool,
        "label": setting.label,
        "options": setting.options,
        "environment": compare.describe_machine(),
        "cases": {case.name: cases[case.name] for case in releases.load() if case.name in cases},
    }
    return [saved[key] for known in SETTINGS if (key := (known.tool, known.label)) in saved]


def render(rows: Sequence[Row], cases: Sequence[Case]) -> str:
    def outcomes(row: Row, kind: str | None = None) -> list[str]:
        chosen = (case.name for case in cases if kind in (None, case.kind))
        return [row["cases"].get(name, {}).get("outcome", "not_run") for name in chosen]

    def scores(row: Row) -> list[object]:
        caught = [outcomes(row, kind).count("caught") for kind in (None, *METRICS)]
        others = [outcomes(row).count(name) for name in ("missed", "false_alarm", "no_verdict", "not_run")]
        seconds = sum(case[side]["wall_seconds"] for case in row["cases"].values() for side in SIDES)
        return [row["tool"], row["label"], *caught, *others, f"{seconds:.0f} s"]

    kinds = [f"{kind.title()}, of {sum(case.kind == kind for case in cases)}" for kind in METRICS]
    head = ["Tool", "Setting", f"Caught, of {len(cases)}", *kinds]
    head += ["Missed", "False alarms", "No verdict", "Not run", "Time"]
    columns = [[name.replace("_", " ") for name in outcomes(row)] for row in rows]
    by_case = compare.table(
        ["Case", *(f"{row['tool']}, {row['label']}" for row in rows)],
        zip([case.name for case in cases], *columns, strict=True),
    )
    return f"{by_case}\n\n{compare.table(head, map(scores, rows))}"


def main() -> None:
    tools = list(dict.fromkeys(setting.tool for setting in SETTINGS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", metavar="NAME", help="only this case; may be repeated")
    parser.add_argument("--tool", action="append", choices=tools, help="only this tool; may be repeated")
    parser.add_argument("--json", type=Path, default=ROOT / "reports" / "bugs.json", metavar="FILE")
    parser.add_argument("--show", action="store_true", help="print the saved answers, and run nothing")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, to account for every process that a case starts")
    cases = releases.load(args.case)
    rows = json.loads(args.json.read_text())["rows"] if args.json.exists() else []
    settings = [] if args.show else [setting for setting in SETTINGS if setting.tool in (args.tool or tools)]

    clean_up_on_signals()
    if any(setting.tool != "memleak" for setting in settings):
        compare.install()
    for setting in settings:
        for case in cases:  # before any clock starts
            for side in SIDES:
                case.folders(side)
        print(f"Running {setting.tool} ({setting.label}) on {len(cases)} cases", file=sys.stderr)
        rows = merge(rows, setting, ask(setting, cases))
        # After each row, so that an interrupted run keeps what it has measured.
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"rows": rows}, indent=1) + "\n")
    print(render(rows, releases.load()))


if __name__ == "__main__":
    main()
