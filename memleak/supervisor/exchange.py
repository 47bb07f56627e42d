"""Under torchrun, brings the outcomes of all ranks to rank 0, and its exit code back to them."""

import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from memleak.analysis.ranks import Outcome
from memleak.capture.records import Cause, Ending
from memleak.model.documents import from_plain, to_plain
from memleak.model.results import Result

_GRACE_SECONDS = 5  # for the others to report, once one rank has failed
_IMPORT_SECONDS = 300  # at the least, since every rank reads torch from the disk at once
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


class Exchange:
    """Goes through the launcher's store, which works across nodes and uses no collective."""

    def __init__(self, rank: int, patience: float, is_terminated: Callable[[], bool]) -> None:
        """Where the launcher hosts no store, rank 0's supervisor does, for the script too."""
        seconds = max(patience, _IMPORT_SECONDS)
        watchdog = threading.Timer(seconds, _give_up, [seconds])
        watchdog.start()
        try:
            from torch._C._distributed_c10d import TCPStore
        finally:
            watchdog.cancel()

        self._rank, self._size = rank, int(os.environ["WORLD_SIZE"])
        self._patience, self._is_terminated = patience, is_terminated
        self._prefix = f"memleak/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        is_master, timeout = rank == 0 and os.environ.get(_AGENT_STORE) != "True", timedelta(seconds=patience)
        self._store = TCPStore(host, port, is_master=is_master, timeout=timeout, wait_for_workers=False)
        os.environ[_AGENT_STORE] = "True"
        os.environ.setdefault("TORCHELASTIC_RESTART_COUNT", "0")

    def _get(self, key: object) -> bytes | None:
        name = f"{self._prefix}{key}"
        return bytes(self._store.get(name)) if self._store.check([name]) else None

    def share(self, outcome: Outcome, report: Callable[[list[Outcome]], int]) -> int:
        """Return the exit code. Rank 0 gets it from `report`, which it calls with all the outcomes."""
        if self._rank == 0:
            code = report(self._gather(outcome))
            self._store.set(f"{self._prefix}exit", str(code))
            deadline = time.monotonic() + 2  # the store may end with this node
            while self._store.add(f"{self._prefix}heard", 0) < self._size - 1 and time.monotonic() < deadline:
                time.sleep(0.02)
            return code
        try:
            self._store.set(f"{self._prefix}{self._rank}", json.dumps(to_plain(outcome)))
            # A rank that left sooner with a finding would make the launcher kill rank 0 before its report.
            while (text := self._get("exit")) is None:
                if outcome.failed_at is not None or self._is_terminated():
                    return 3
                time.sleep(0.05)
            self._store.add(f"{self._prefix}heard", 1)
        except RuntimeError:  # rank 0's node is gone
            return 3
        return int(text)

    def _gather(self, own: Outcome) -> list[Outcome]:
        outcomes, deadline = {0: own}, time.monotonic() + self._patience
        while len(outcomes) < self._size and time.monotonic() < deadline:
            for rank in set(range(self._size)) - set(outcomes):
                if (text := self._get(rank)) is not None:
                    outcomes[rank] = from_plain(Outcome, json.loads(text))
            if self._is_terminated() or any(one.failed_at is not None for one in outcomes.values()):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.02)
        now = time.time()
        for rank in set(range(self._size)) - set(outcomes):
            reason = f"Rank {rank} did not report: it died or hung."
            silent = Result(own.result.name, "error", rank=rank, reason=reason)
            outcomes[rank] = Outcome(silent, Ending(Cause.LOST), now)
        return [outcomes[rank] for rank in range(self._size)]


def _give_up(seconds: float) -> None:
    faulthandler.dump_traceback(2)
    print(
        f"memleak: Importing torch took over {seconds:g} s, at the line above.", file=sys.stderr, flush=True
    )
    os._exit(3)
