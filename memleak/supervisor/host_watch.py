"""Has a job note its holders while it still can, before the kernel kills it for the host's memory."""

import contextlib
import math
import os
import time
from pathlib import Path

import psutil

from memleak.capture.orders import Action, Order, Sent
from memleak.capture.records import Role
from memleak.model.units import format_bytes
from memleak.supervisor.tree import Followed, Tree
from memleak.system.host_memory import available_bytes, private_bytes
from memleak.system.text import printable

_LAST_SHARE = 1 / 10  # of what the job can have
_LAST_SECONDS = 2  # for which the rest would last at the present pace


class HostWatch:
    """It asks the largest process, which the kernel would choose, and again whenever the rest has halved."""

    def __init__(self, scratch: Path) -> None:
        self.is_near = False  # so it wants to be polled more often
        self._scratch = scratch
        self._last = (time.monotonic(), 0)  # the time and the room
        self._asked_at = math.inf  # the room
        self._asked: tuple[Followed, Sent] | None = None
        self._has_warned = False

    def poll(self, trees: list[Tree]) -> None:
        sizes = {}
        for one in (one for tree in trees for one in (tree.main, *tree.children)):
            with contextlib.suppress(psutil.Error):
                if one.process and one.recording.plan.role is not Role.EVALUATION:
                    sizes[one] = 0 if one.recording.plan.is_command else private_bytes(one.process)
        if not any(sizes.values()):
            return
        largest = max(sizes, key=sizes.__getitem__)
        now, room, held = time.monotonic(), available_bytes(largest.header.pid), sum(sizes.values())
        (then, before), self._last = self._last, (now, room)
        pace = max(0, before - room) / max(now - then, 0.05)
        least = max(_LAST_SHARE * (room + held), min(_LAST_SECONDS * pace, held))
        self.is_near = room < 2 * least or room < 2 * _LAST_SECONDS * pace
        if room > 4 * self._asked_at:  # the danger has passed, and may come again
            self._asked_at = math.inf
        if self._asked:
            self._await_record(*self._asked)
        elif room < min(least, self._asked_at / 2):
            order = Order(Action.RECORD_HOST, reply=self._reply)
            self._asked_at, self._asked = room, (largest, Sent(order, largest.header.pid, self._scratch))
            self._await_record(*self._asked)

    @property
    def _reply(self) -> Path:
        return self._scratch / "host-reply"

    def _await_record(self, one: Followed, sent: Sent) -> None:
        is_done = self._reply.exists()
        if not is_done and (psutil.pid_exists(one.header.pid) if sent.is_taken else sent.ring()):
            return
        self._asked = None
        self._reply.unlink(missing_ok=True)
        sent.close()
        shortage = one.read().status.shortage if is_done and not self._has_warned else None
        if (
            shortage and shortage.holders
        ):  # said at once, since the kernel may kill memleak along with the job
            self._has_warned, top = True, shortage.holders[0]
            words = f"memleak: The host has only {format_bytes(shortage.free)} of memory left for {one.name}."
            words += f" Its largest holder is {top.path}, with {format_bytes(top.bytes)}. The job continues."
            with contextlib.suppress(OSError):
                os.write(2, os.fsencode(f"{printable(words)}\n"))
