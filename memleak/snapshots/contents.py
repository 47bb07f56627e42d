"""The blocks, segments and history of a CUDA allocator snapshot, in its old and new schemas."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from memleak.system.stacks import BACKWARD, Block, Stack

_NATIVE_FILE = re.compile(r"^$|^\?\?$|\.(c|cc|cpp|cu|cuh|h|hpp|S|so[.\d]*|tcc|inc)$")
_AUTOGRAD_NODE = re.compile(r"torch::autograd::(?:generated::)?(\w+)::apply")
_UNKNOWN_CALLER: Stack = (("<autograd thread>", 0, "backward"),)


class PoolBytes(NamedTuple):
    """What the private pools of one GPU hold."""

    reserved: int = 0
    idle: int = 0  # in no live block. A graph's replay works in these
    inactive_split: int = 0


class Snapshot:
    """Wraps the dictionary that `torch.cuda.memory._snapshot()` returns."""

    def __init__(self, data: dict[str, Any], earlier: dict[int, Stack] | None = None) -> None:
        """`earlier` has the stacks, by address, of backward blocks that are older than the history."""
        self._earlier = earlier or {}
        self._segments: list[dict[str, Any]] = data["segments"]
        self._traces: list[list[dict[str, Any]]] = data.get("device_traces") or []
        self._stacks: dict[int, Stack] = {}

    def devices(self) -> list[int]:
        return sorted({segment["device"] for segment in self._segments})

    def _trace(self, device: int) -> list[dict[str, Any]]:
        return self._traces[device] if device < len(self._traces) else []

    def _blocks(self, device: int) -> Iterator[tuple[dict[str, Any], int, dict[str, Any]]]:
        """Yield segment, address and block. The old schema has no addresses, but its blocks are in order."""
        for segment in self._segments:
            if segment["device"] == device:
                address = segment["address"]
                for block in segment["blocks"]:
                    yield segment, block.get("address", address), block
                    address += block["size"]

    def totals(self, device: int) -> dict[str, int]:
        """Return the allocator's counters, as it defines them."""
        names = ("reserved", "allocated", "active", "requested", "inactive_split")
        totals = Counter(dict.fromkeys(names, 0))
        for segment, _, block in self._blocks(device):
            totals["reserved"] += block["size"]
            if block["state"] == "inactive":
                if len(segment["blocks"]) > 1 and not segment.get("is_expandable"):
                    totals["inactive_split"] += block["size"]
            else:
                totals["active"] += block["size"]
                totals["requested"] += block.get("requested_size", block["size"])
                totals["allocated"] += block["size"] * (block["state"] == "active_allocated")
        return {f"{name}_bytes": size for name, size in totals.items()}

    def private_pools(self, device: int) -> PoolBytes:
        private = [segment for segment in self._segments if any(segment.get("segment_pool_id", ()))]
        totals = Snapshot({"segments": private}).totals(device)
        reserved = totals["reserved_bytes"]
        return PoolBytes(reserved, reserved - totals["active_bytes"], totals["inactive_split_bytes"])

    def out_of_memory_events(self, device: int) -> list[tuple[int, Stack]]:
        """Return the size and the stack of each request that failed."""
        return [(e["size"], self._python_stack(e)) for e in self._trace(device) if e["action"] == "oom"]

    def live_blocks(self, device: int) -> list[Block]:
        blocks = []
        for _, address, block in self._blocks(device):
            if block["state"] == "active_allocated":
                holder = (block.get("history") or [block])[0]
                stack = self._python_stack(holder) or self._stack_from_history(device, address)
                if not stack and _node_name(holder):
                    stack = ((BACKWARD, 0, _node_name(holder)), *_UNKNOWN_CALLER)
                blocks.append(Block(address, block.get("requested_size", block["size"]), stack))
        return blocks

    def backward_stacks(self, device: int) -> dict[int, Stack]:
        blocks = self.live_blocks(device)
        return {address: stack for address, _, stack in blocks if stack and stack[0][0] == BACKWARD}

    @cached_property
    def _backward_callers(self) -> dict[int, dict[str, Any] | None]:
        """For each allocation of the backward thread, by its `id`, the allocation that stands for its caller.

        That thread has no Python frames. `backward()` allocates the first gradient itself just before, so
        the latest allocation from inside torch.autograd gives the line that called it.
        """
        callers: dict[int, dict[str, Any] | None] = {}
        for trace in self._traces:
            caller = None
            for entry in trace if any(entry.get("frames") for entry in trace) else ():
                if entry["action"] == "alloc":
                    files = (frame["filename"] for frame in entry.get("frames") or ())
                    innermost = next(filter(_is_python, files), None)
                    if innermost is None:
                        callers[id(entry)] = caller
                    elif "torch/autograd/__init__" in innermost:
                        caller = entry
        return callers

    @cached_property
    def _latest_allocations(self) -> list[dict[int, dict[str, Any]]]:
        return [{e["addr"]: e for e in trace if e["action"] == "alloc"} for trace in self._traces]

    def _stack_from_history(self, device: int, address: int) -> Stack:
        entry = self._latest_allocations[device].get(address) if self._trace(device) else None
        return self._stack_of(entry) if entry else self._earlier.get(address, ())

    def _stack_of(self, entry: dict[str, Any]) -> Stack:
        if id(entry) not in self._backward_callers:
            return self._python_stack(entry)
        caller = self._backward_callers[id(entry)]
        outer = self._python_stack(caller) if caller else _UNKNOWN_CALLER
        return ((BACKWARD, 0, _node_name(entry)), *outer)

    def _python_stack(self, holder: dict[str, Any]) -> Stack:
        if not (frames := holder.get("frames")):
            return ()
        if id(frames) not in self._stacks:  # entries with one stack share one list
            rows = ((f["filename"], f["line"], f["name"]) for f in frames if _is_python(f["filename"]))
            self._stacks[id(frames)] = tuple(rows)
        return self._stacks[id(frames)]

    def latest_time(self, device: int) -> int:
        return max((entry.get("time_us", 0) for entry in self._trace(device)), default=0)

    def bytes_at_peak(self, device: int, since: int = 0) -> dict[Stack, int]:
        """Replay the history, and return the bytes by stack at its highest point after `since`."""
        events = self._trace(device)
        signs = {"alloc": 1, "free_requested": -1}
        level, highest, peak_index = 0, None, len(events)
        for index, entry in enumerate(events):
            level += signs.get(entry["action"], 0) * entry["size"]
            if entry.get("time_us", since + 1) > since and (highest is None or level > highest):
                highest, peak_index = level, index
        # The blocks that are older than the history: alive now, or first met when they are freed.
        older = {block.address: block for block in self.live_blocks(device)}
        for entry in reversed(events):
            if entry["action"] == "alloc":
                older.pop(entry["addr"], None)
            elif entry["action"] == "free_requested":
                stack = self._python_stack(entry) or self._earlier.get(entry["addr"], ())
                older[entry["addr"]] = Block(entry["addr"], entry["size"], stack)
        newer = {}
        for entry in events[: peak_index + 1]:
            if entry["action"] == "alloc":
                newer[entry["addr"]] = entry
            elif entry["action"] == "free_requested" and not newer.pop(entry["addr"], None):
                older.pop(entry["addr"], None)
        totals: Counter[Stack] = Counter()
        for _, size, stack in older.values():
            totals[stack] += size
        for entry in newer.values():
            totals[self._stack_of(entry)] += entry["size"]
        totals.pop((), None)
        return totals


@lru_cache(maxsize=4096)
def _is_python(file: str) -> bool:
    return not _NATIVE_FILE.search(file)


def _node_name(holder: dict[str, Any]) -> str:
    """Return the autograd node that the C++ frames show at work, if they were recorded."""
    matches = (_AUTOGRAD_NODE.search(frame["name"]) for frame in holder.get("frames") or ())
    return next((match[1] for match in matches if match), "")
