"""Under torchrun, brings the outcomes of all ranks to rank 0, and its exit code back to them."""

import faulthandler
import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from memleak.analysis.ranks import Outcome
from memleak.capture.records import Cause, Ending
from memleak.model.documents import from_plain, to_plain
from memleak.model.results import Result

_GRACE_SECONDS = 5  # for the others to report, once one rank has failed
_IMPORT_SECONDS = 300  # at the least, since every rank reads torch from the disk at once
_OUTCOME = "memleak/outcome/"  # and the rank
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
        # The store outlives a restart, and each node counts those by itself. So each answer has a new key.
        self._own_key = f"memleak/{uuid.uuid4().hex}"
        self._answer_keys: list[str] = []
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        is_master, timeout = rank == 0 and os.environ.get(_AGENT_STORE) != "True", timedelta(seconds=patience)
        self._store = TCPStore(host, port, is_master=is_master, timeout=timeout, wait_for_workers=False)
        self._store.delete_key(f"{_OUTCOME}{rank}")
        os.environ[_AGENT_STORE] = "True"
        os.environ.setdefault("TORCHELASTIC_RESTART_COUNT", "0")

    def _take(self, key: str) -> Any:
        """Return what was put there as JSON, or None, and remove it."""
        if not self._store.check([key]):
            return None
        value = json.loads(bytes(self._store.get(key)))
        self._store.delete_key(key)
        return value

    def share(self, outcome: Outcome, report: Callable[[list[Outcome]], int]) -> int:
        """Return the exit code. Rank 0 gets it from `report`, which it calls with all the outcomes."""
        if self._rank == 0:
            code = report(self._gather(outcome))
            for key in self._answer_keys:
                self._store.set(key, str(code))
            deadline = time.monotonic() + 2  # the store may end with this node
            while any(self._store.check([key]) for key in self._answer_keys) and time.monotonic() < deadline:
                time.sleep(0.02)
            return code
        try:
            self._store.set(f"{_OUTCOME}{self._rank}", json.dumps([self._own_key, to_plain(outcome)]))
            # A rank that left sooner with a finding would make the launcher kill rank 0 before its report.
            while (told := self._take(self._own_key)) is None:
                if outcome.failed_at is not None or self._is_terminated():
                    return 3
                time.sleep(0.05)
        except RuntimeError:  # rank 0's node is gone
            return 3
        return int(told)

    def _gather(self, own: Outcome) -> list[Outcome]:
        outcomes, deadline = {0: own}, time.monotonic() + self._patience
        while len(outcomes) < self._size and time.monotonic() < deadline:
            for rank in set(range(self._size)) - set(outcomes):
                if sent := self._take(f"{_OUTCOME}{rank}"):
                    self._answer_keys.append(sent[0])
                    outcomes[rank] = from_plain(Outcome, sent[1])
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
