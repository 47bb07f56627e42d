"""Sees when a job has been measured for long enough, and has its programs complete their captures."""

import math
from pathlib import Path

from memleak.capture.orders import Action, Order, Sent
from memleak.capture.records import Plan, Role, Stop
from memleak.supervisor.tree import Root, Tree

_PEER_SECONDS = 5  # for the other ranks to reach `--steps` too
_ORDER_SECONDS = 10  # for a program to take its order
_MOST_SECONDS = 300  # for its last diagnosis


class Finishing:
    def __init__(self, plan: Plan, roots: list[Root], scratch: Path, max_time: float | None) -> None:
        self.stop: Stop | None = None  # set it to have the measuring end
        self._steps, self._roots, self._scratch = plan.settings.steps, roots, scratch
        self._left = max_time or math.inf
        self._peers_left, self._waited = _PEER_SECONDS + 0.0, 0.0
        self._sent: dict[Tree, Sent] = {}

    def is_done(self, waited: float) -> bool:
        """Say whether the job only needs to be stopped, `waited` seconds after the last call."""
        self._left -= waited
        measuring = [
            tree
            for root in self._roots
            for tree in root.live
            if tree.is_measuring and tree.main.process and not tree.main.recording.plan.is_command
        ]
        self.stop = self.stop or self._reason(measuring, waited)
        if self.stop is None or not all(root.main.process or root.ended_at for root in self._roots):
            return False
        self._waited += waited
        if is_done := not any([self._is_finishing(tree, self.stop) for tree in measuring]):  # noqa: C419
            for sent in self._sent.values():
                sent.close()
        return is_done

    def _is_finishing(self, tree: Tree, stop: Stop) -> bool:
        if tree not in self._sent:
            self._sent[tree] = Sent(Order(Action.FINISH, stop), tree.main.header.pid, self._scratch)
        sent = self._sent[tree]
        is_busy = sent.is_taken or tree.main.header.is_paused
        return (sent.is_taken or sent.ring()) and self._waited < (
            _MOST_SECONDS if is_busy else _ORDER_SECONDS
        )

    def _reason(self, measuring: list[Tree], waited: float) -> Stop | None:
        if self._left <= 0:
            return Stop.TIME
        if any(map(self._runs_on, self._roots)):
            peers = [
                tree for tree in measuring if tree.has_steps or tree.main.recording.plan.rank is not None
            ]
            self._peers_left -= waited * (not any(tree.main.header.is_paused for tree in peers))
            return Stop.PEER if self._peers_left <= 0 or not peers else None
        workers = (one for tree in measuring if not tree.main.has_steps for one in tree.children)
        steps = (one.header.step for one in workers if one.recording.plan.role is Role.TRAINER)
        return (
            Stop.STEPS
            if self._steps and self._counts_workers and max(steps, default=0) >= self._steps
            else None
        )

    @property
    def _counts_workers(self) -> bool:
        """A run of `fit` is about its main processes, and memleak ends a workload itself."""
        plan = self._roots[0].main.recording.plan
        return plan.role.runs_by_itself and not plan.has_reduced_card

    @staticmethod
    def _runs_on(root: Root) -> bool:
        """What a script with steps of its own has started is no reason to stop it."""
        trees = [root] if root.main.has_steps else [root, *root.programs]
        trees += [one for one in root.programs if one.main.recording.plan.rank is not None]
        return any(tree.main.recording.status.progress.runs_on for tree in trees if not tree.ended_at)
