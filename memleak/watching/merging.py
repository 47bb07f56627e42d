"""Brings the accounts of all ranks together into one report."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from memleak.analysis.ranks import blame, note_differences
from memleak.model.documents import from_plain, to_plain
from memleak.model.results import Result

_GRACE_SECONDS = 5  # for the others to report, once one rank has failed


@dataclass(frozen=True)
class Account:
    result: Result
    # A rank that is `waiting` failed or hung inside a collective, so another is probably to blame.
    state: Literal["done", "failed", "hung", "waiting", "died"]

    def dumps(self) -> str:
        return json.dumps(to_plain(self))


def load_account(text: str | bytes) -> Account:
    return from_plain(Account, json.loads(text))


def own_rank() -> int | None:
    """Return this process's rank, if torchrun or a launcher like it started several."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ["RANK"]) if is_launched else None


def merge(name: str, size: int, accounts: Mapping[int, Account]) -> list[Result]:
    silent = [rank for rank in range(size) if rank not in accounts]
    named = [
        rank for rank, account in sorted(accounts.items()) if account.state in ("failed", "hung", "died")
    ]
    results = []
    for rank in range(size):
        result = (
            accounts[rank].result
            if rank in accounts
            else Result(name, "error", reason="The script did not report: it died or hung.")
        )
        results.append(dataclasses.replace(result, rank=rank))
    is_hang = any(account.state == "hung" for account in accounts.values())
    return note_differences(blame(results, named or silent, is_hang=is_hang))


class StoreExchange:
    """Passes accounts through the launcher's store, which works across nodes and uses no collective."""

    def __init__(self, rank: int, patience: float) -> None:
        self._rank, self._size = rank, int(os.environ["WORLD_SIZE"])
        self._patience = patience
        self._prefix = f"memleak/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
        self._store: Any = None

    def connect(self) -> None:
        """Call early: where the launcher hosts no store, rank 0 must keep one open past the script's."""
        from torch._C._distributed_c10d import TCPStore

        is_host = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._store = TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=is_host,
            timeout=timedelta(seconds=self._patience),
            wait_for_workers=False,
            multi_tenant=True,
        )

    def _get(self, key: object) -> bytes | None:
        name = f"{self._prefix}{key}"
        return bytes(self._store.get(name)) if self._store.check([name]) else None

    def publish(self, account: Account) -> None:
        if self._store is None:
            self.connect()
        self._store.set(f"{self._prefix}{self._rank}", account.dumps())

    def gather(self, name: str, is_terminated: Callable[[], bool]) -> list[Result]:
        """On rank 0, wait for the accounts of all ranks."""
        accounts: dict[int, Account] = {}
        deadline = time.monotonic() + self._patience
        while len(accounts) < self._size and time.monotonic() < deadline:
            for rank in set(range(self._size)) - set(accounts):
                if (text := self._get(rank)) is not None:
                    accounts[rank] = load_account(text)
            if is_terminated() or any(account.state != "done" for account in accounts.values()):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.02)
        return merge(name, self._size, accounts)

    def announce_exit_code(self, code: int) -> None:
        """On rank 0, once the report is written. It stays a moment, since the store may end with its node."""
        self._store.set(f"{self._prefix}exit", str(code))
        deadline = time.monotonic() + 2
        while self._store.add(f"{self._prefix}heard", 0) < self._size - 1 and time.monotonic() < deadline:
            time.sleep(0.02)

    def await_exit_code(self, is_terminated: Callable[[], bool]) -> int:
        """A rank that exited sooner with a finding would make the launcher kill rank 0 before its report."""
        try:
            while (code := self._get("exit")) is None:
                if is_terminated():
                    return 3
                time.sleep(0.05)
            self._store.add(f"{self._prefix}heard", 1)
        except RuntimeError:  # rank 0's node is gone
            return 3
        return int(code)
