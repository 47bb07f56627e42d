"""The rows of the table in docs/upstream.md. Each returns what it measured, or raises `NotShown`."""

import math
from collections.abc import Callable
from pathlib import Path

from checks import FLOAT32, caught, clean, exactly, planted_leak, require, tensor_growth
from environments import Run, memleak

MIB = 2**20


def scenario(gpu: str | None, name: str, function: str, device: str, release: str | None = None) -> Run:
    """Run on the emulated card if one is given, and otherwise on `device`."""
    label = "-".join([name, function, release or "today", gpu or device])
    where = ("--gpu", gpu) if gpu else ("--device", device)
    return memleak(label, "run", f"upstream/{name}:{function}", *where, release=release)


def zero3_lora(gpu: str | None) -> str:
    leaking = scenario(gpu, "deepspeed-zero3-lora", "faulty", "cpu", "deepspeed-0.9.1")
    caught(leaking, "growth")
    exactly("Ranks", [result["rank"] for result in leaking.results], [0, 1])
    for growth in map(tensor_growth, leaking.results):
        exactly("Bytes a step", growth["per_step"], 4 * 512 * 512 * FLOAT32)
        retainer = next(iter(growth["retainers"]), "none")
        require("tensor_map" in retainer, f"The first retainer should be tensor_map, but is {retainer}.")
    clean(scenario(gpu, "deepspeed-zero3-lora", "fixed", "cpu", "deepspeed-0.9.2"), ranks=2)
    clean(scenario(gpu, "deepspeed-zero3-lora", "fixed", "cpu"), ranks=2)
    return (
        f"0.9.1: {growth['per_step']:,.0f} B a step on each rank, by {retainer}. 0.9.2 and 0.20.3: no growth"
    )


def zero1_checkpoint(gpu: str | None) -> str:
    model_bytes, shards = 8 * (512 * 512 + 512) * FLOAT32, 4
    bloated = caught(scenario(gpu, "deepspeed-zero1-checkpoint", "faulty", "cpu"), "checkpoint_bloat")
    cloned = clean(scenario(gpu, "deepspeed-zero1-checkpoint", "fixed", "cpu"), ranks=2)
    exactly(
        "Wasted bytes", [bloated["wasted_bytes"], cloned["wasted_bytes"]], [(shards - 1) * model_bytes, 0]
    )
    exactly("Tensor bytes", [bloated["tensor_bytes"], cloned["tensor_bytes"]], [model_bytes, model_bytes])
    return f"Four shards: {bloated['file_bytes']:,.0f} B as they are, {cloned['file_bytes']:,.0f} B cloned"


def clone_helper(gpu: str | None) -> str:
    name = "deepspeed-clone-helper"
    before = caught(scenario(gpu, name, "faulty", "sim", "deepspeed-0.15.4"), "limit")["step_peak_bytes"]
    after = clean(scenario(gpu, name, "fixed", "sim", "deepspeed-0.16.0"))["step_peak_bytes"]
    exactly("Extra peaks", [before, after], [8 * MIB, 0])
    unindexed = caught(scenario(gpu, name, "unindexed_target", "sim"), "checkpoint_bloat")
    exactly("Wasted bytes", unindexed["wasted_bytes"], 14 * MIB)
    return (
        f"Extra peak on the device: {before:,.0f} B in 0.15.4, {after:,.0f} B in 0.16.0. "
        f"0.20.3 with a target that has no index: 2 MiB saved as {unindexed['file_bytes']:,.0f} B"
    )


def optimizer_reload(gpu: str | None) -> str:
    name, count, size = "bitsandbytes-optimizer-reload", 4, 2**20
    parameters = count * size * FLOAT32
    moved = caught(scenario(gpu, name, "faulty", "sim"), "limit")["resident_bytes"] - parameters
    left = clean(scenario(gpu, name, "fixed", "sim"))["resident_bytes"] - parameters
    exactly("State on the device", [moved, left], [count * (2 * size + 8 * math.ceil(size / 256) + 2048), 0])
    return f"State on the device: {moved:,.0f} B by default, {left:,.0f} B with move_to_device=False"


def int8_backward(gpu: str | None) -> str:
    metrics = clean(scenario(gpu, "bitsandbytes-int8-backward", "fixed", "cpu"))
    return f"No growth, and a gradient error of {100 * metrics['gradient_error']:.2f} %"


def watched(script: str, kept_bytes: int) -> str:
    path, label = f"upstream/examples/{script}", Path(script).stem
    as_it_is = memleak(label, "watch", "--device", "cpu", path)
    clean(as_it_is)
    keeping = memleak(f"{label}-keep-outputs", "watch", "--device", "cpu", path, "--keep-outputs")
    leak = planted_leak(keeping, script, kept_bytes)
    return f"Clean over {as_it_is.results[0]['steps']} steps. With the callback: {leak}"


def trainer(_: None) -> str:
    return watched("trainer_lora.py", kept_bytes=4 * 16 * 256 * FLOAT32)  # batch, length, vocabulary


def lightning(_: None) -> str:
    return watched("lightning_classifier.py", kept_bytes=16 * 100 * FLOAT32)  # batch, classes


FAULTS: dict[str, tuple[str, Callable[..., str]]] = {
    "zero3-lora": ("DeepSpeed ZeRO-3 under LoRA, 2 ranks", zero3_lora),
    "zero1-checkpoint": ("DeepSpeed ZeRO-1, 2 ranks", zero1_checkpoint),
    "clone-helper": ("DeepSpeed's clone helper", clone_helper),
    "optimizer-reload": ("bitsandbytes Adam8bit", optimizer_reload),
    "int8-backward": ("bitsandbytes Linear8bitLt", int8_backward),
}
# libraries.py has these on the emulated card.
CLAIMS = FAULTS | {
    "trainer": ("transformers Trainer with peft LoRA", trainer),
    "lightning": ("Lightning", lightning),
}
