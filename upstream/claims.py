"""The rows of the table in docs/upstream.md. Each returns what it measured, or raises `NotShown`."""

import math
from collections.abc import Callable
from pathlib import Path

from environments import ROOT, NotShown, Run, memleak

FLOAT32 = 4
MIB = 2**20


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotShown(otherwise)


def exactly(what: str, measured: object, predicted: object) -> None:
    require(measured == predicted, f"{what}: measured {measured}, but predicted {predicted}.")


def scenario(name: str, function: str, device: str, release: str | None = None) -> Run:
    label = "-".join([name, function, release or "today"])
    return memleak(label, "run", f"upstream/{name}:{function}", "--device", device, release=release)


def findings(result: dict, kind: str) -> list[dict]:
    return [finding for finding in result["findings"] if finding["kind"] == kind]


def tensor_growth(result: dict) -> dict:
    found = [finding for finding in findings(result, "growth") if finding["resource"] == "tensor"]
    require(len(found) == 1, f"{result['name']} has {len(found)} findings of tensor growth, not one.")
    return found[0]


def clean(run: Run, ranks: int = 1) -> dict:
    """Check that every rank passed, and return the metrics of the first."""
    messages = [finding["message"] for result in run.results for finding in result["findings"]]
    require(not messages, f"{run.results[0]['name']} should be clean. {' '.join(messages)}")
    exactly("Verdicts", [result["verdict"] for result in run.results], ["pass"] * ranks)
    exactly("Exit code", run.exit_code, 0)
    return run.results[0]["metrics"]


def caught(run: Run, kind: str) -> dict:
    """Check that the findings are all of this kind, and return the metrics of the first rank."""
    kinds = {finding["kind"] for result in run.results for finding in result["findings"]}
    exactly(f"Findings of {run.results[0]['name']}", kinds, {kind})
    exactly("Exit code", run.exit_code, 1)
    return run.results[0]["metrics"]


def zero3_lora() -> str:
    leaking = scenario("deepspeed-zero3-lora", "faulty", "cpu", "deepspeed-0.9.1")
    caught(leaking, "growth")
    exactly("Ranks", [result["rank"] for result in leaking.results], [0, 1])
    for growth in map(tensor_growth, leaking.results):
        exactly("Bytes a step", growth["per_step"], 4 * 512 * 512 * FLOAT32)
        retainer = next(iter(growth["retainers"]), "none")
        require("tensor_map" in retainer, f"The first retainer should be tensor_map, but is {retainer}.")
    clean(scenario("deepspeed-zero3-lora", "fixed", "cpu", "deepspeed-0.9.2"), ranks=2)
    clean(scenario("deepspeed-zero3-lora", "fixed", "cpu"), ranks=2)
    return (
        f"0.9.1: {growth['per_step']:,.0f} B a step on each rank, by {retainer}. 0.9.2 and 0.20.3: no growth"
    )


def zero1_checkpoint() -> str:
    model_bytes, shards = 8 * (512 * 512 + 512) * FLOAT32, 4
    bloated = caught(scenario("deepspeed-zero1-checkpoint", "faulty", "cpu"), "checkpoint_bloat")
    cloned = clean(scenario("deepspeed-zero1-checkpoint", "fixed", "cpu"), ranks=2)
    exactly(
        "Wasted bytes", [bloated["wasted_bytes"], cloned["wasted_bytes"]], [(shards - 1) * model_bytes, 0]
    )
    exactly("Tensor bytes", [bloated["tensor_bytes"], cloned["tensor_bytes"]], [model_bytes, model_bytes])
    return f"Four shards: {bloated['file_bytes']:,.0f} B as they are, {cloned['file_bytes']:,.0f} B cloned"


def clone_helper() -> str:
    name = "deepspeed-clone-helper"
    before = caught(scenario(name, "faulty", "sim", "deepspeed-0.15.4"), "limit")["step_peak_bytes"]
    after = clean(scenario(name, "fixed", "sim", "deepspeed-0.16.0"))["step_peak_bytes"]
    exactly("Extra peaks", [before, after], [8 * MIB, 0])
    unindexed = caught(scenario(name, "unindexed_target", "sim"), "checkpoint_bloat")
    exactly("Wasted bytes", unindexed["wasted_bytes"], 14 * MIB)
    return (
        f"Extra peak on sim: {before:,.0f} B in 0.15.4, {after:,.0f} B in 0.16.0. "
        f"0.20.3 with a target that has no index: 2 MiB saved as {unindexed['file_bytes']:,.0f} B"
    )


def optimizer_reload() -> str:
    name, count, size = "bitsandbytes-optimizer-reload", 4, 2**20
    parameters = count * size * FLOAT32
    moved = caught(scenario(name, "faulty", "sim"), "limit")["resident_bytes"] - parameters
    left = clean(scenario(name, "fixed", "sim"))["resident_bytes"] - parameters
    exactly("State on the device", [moved, left], [count * (2 * size + 8 * math.ceil(size / 256) + 2048), 0])
    return f"State on sim: {moved:,.0f} B by default, {left:,.0f} B with move_to_device=False"


def int8_backward() -> str:
    metrics = clean(scenario("bitsandbytes-int8-backward", "fixed", "cpu"))
    return f"No growth, and a gradient error of {100 * metrics['gradient_error']:.2f} %"


def watched(script: str, kept_bytes: int) -> str:
    path, label = f"upstream/{script}", Path(script).stem
    as_it_is = memleak(label, "watch", "--device", "cpu", path)
    clean(as_it_is)
    keeping = memleak(f"{label}-keep-outputs", "watch", "--device", "cpu", path, "--keep-outputs")
    caught(keeping, "growth")
    growth = tensor_growth(keeping.results[0])
    exactly("Bytes a step", growth["per_step"], kept_bytes)
    lines = (ROOT / path).read_text().splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if "self.logits.append(" in text)
    sites = [(Path(site["file"]).name, site["line"]) for site in growth["sites"]]
    exactly("First site", sites[:1], [(script, line)])
    return (
        f"Clean over {as_it_is.results[0]['steps']} steps. "
        f"With the callback: {growth['per_step']:,.0f} B a step at {script}:{line}"
    )


def trainer() -> str:
    return watched("trainer_lora.py", kept_bytes=4 * 16 * 256 * FLOAT32)  # batch, length, vocabulary


def lightning() -> str:
    return watched("lightning_classifier.py", kept_bytes=16 * 100 * FLOAT32)  # batch, classes


CLAIMS: dict[str, tuple[str, Callable[[], str]]] = {
    "zero3-lora": ("DeepSpeed ZeRO-3 under LoRA, 2 ranks", zero3_lora),
    "zero1-checkpoint": ("DeepSpeed ZeRO-1, 2 ranks", zero1_checkpoint),
    "clone-helper": ("DeepSpeed's clone helper", clone_helper),
    "optimizer-reload": ("bitsandbytes Adam8bit", optimizer_reload),
    "int8-backward": ("bitsandbytes Linear8bitLt", int8_backward),
    "trainer": ("transformers Trainer with peft LoRA", trainer),
    "lightning": ("Lightning", lightning),
}
