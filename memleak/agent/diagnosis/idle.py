"""Finds a large share of the tensors that the steps never use, such as weights that were loaded to resume."""

from memleak.agent.diagnosis.holders import NOT_SEARCHED, find_holders
from memleak.agent.probes.operators import Uses, can_observe
from memleak.agent.probes.tensor_usage import TensorUsage
from memleak.capture.kinds import MIB
from memleak.capture.records import Idle

# Operators are observed from the first of these steps. Most workloads have used nearly all by the second.
STEPS = _START, _GLANCE, _END = 8, 10, 32
_LEAST_BYTES, _LEAST_SHARE = 8 * MIB, 1 / 4
_MOST_BLOCKS = 50_000  # listing more would stall the job


class IdleFinder:
    """Call `at` after each of `STEPS`."""

    def __init__(self) -> None:
        self._uses: Uses | None = None
        self._sizes: dict[int, int] = {}  # by address, of the blocks that were alive at the start
        self._usage: TensorUsage | None = None

    def close(self) -> None:
        if uses := self._uses:
            self._uses, self._sizes = None, {}
            uses.close()

    def has_work_at(self, step: int, usage: TensorUsage) -> bool:
        if step != _START:
            return self._uses is not None
        return usage.live >= _LEAST_BYTES / _LEAST_SHARE / 2 and usage.blocks <= _MOST_BLOCKS

    def at(self, step: int, usage: TensorUsage, workload: object) -> Idle | None:
        if step == _START:
            # A CUDA graph is replayed without any operator.
            if not usage.probe.other_metrics().get("private_pool_bytes") and can_observe():
                self._uses, self._usage, self._sizes = Uses(), usage, _sizes_on(usage)
            return None
        assert self._uses is not None and self._usage is not None
        live = _sizes_on(self._usage)
        unused = {
            at: size for at, size in self._sizes.items() if live.get(at) == size and at not in self._uses
        }
        least = max(_LEAST_BYTES, _LEAST_SHARE * sum(live.values()))
        if step == _END or sum(unused.values()) < least:
            self.close()
        if step < _END or sum(unused.values()) < least:
            return None
        # Compiled kernels and extensions go unseen, so a holder counts only if none of its blocks was used.
        every, idle = (
            find_holders(one, into_libraries=False, workload=workload).holders for one in (live, unused)
        )
        holders = [holder for holder in idle if holder in every and holder.path != NOT_SEARCHED]
        found = Idle(self._usage.probe.device, holders[:3], sum(live.values()), _START + 1, _END)
        return found if sum(holder.bytes for holder in found.holders) >= least else None


def _sizes_on(usage: TensorUsage) -> dict[int, int]:
    return {block.address: block.size for block in usage.probe.blocks()}
