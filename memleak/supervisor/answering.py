"""Serves the processes of a running job: their questions, their history, and the early word about a leak."""

from collections.abc import Callable
from pathlib import Path

from memleak.analysis.review import in_lockstep
from memleak.analysis.verdict import judge
from memleak.capture.records import Plan
from memleak.model.results import Result
from memleak.supervisor.history import HistoryRecorder
from memleak.supervisor.host_watch import HostWatch
from memleak.supervisor.tree import Root, Tree

OnLeak = Callable[[Result, float], None]  # is also given the seconds of a step


class Answering:
    """Call `poll`, and then `answer` with the roots that still run."""

    def __init__(
        self, plan: Plan, roots: list[Root], scratch: Path, on_leak: OnLeak | None, *, are_peers: bool = True
    ) -> None:
        """Roots that `are_peers` are the ranks of one job."""
        self._plan, self._roots, self._on_leak, self._are_peers = plan, roots, on_leak, are_peers
        self.host = HostWatch(scratch)
        self.histories: dict[Tree, HistoryRecorder] = {}

    def poll(self) -> None:
        for root in self._roots:
            root.poll()
        if not self._plan.counts_requests:
            return
        trees = [tree for root in self._roots for tree in root.live if tree.is_measuring]
        self.host.poll(trees)
        for tree in self.histories.keys() - trees:
            self.histories.pop(tree).save()
        for tree in trees:
            if not tree.main.recording.plan.is_command:
                self.histories.setdefault(tree, HistoryRecorder(tree)).sample()

    def close(self) -> None:
        for recorder in self.histories.values():
            recorder.save()

    def answer(self, running: list[Root]) -> None:
        has_lost_peer = len(running) < len(self._roots)
        asking = [tree for tree in running if tree.main.is_asking]
        together = [
            tree
            for tree in asking
            if self._are_peers
            and not (self._plan.role.runs_by_itself or tree.main.read().status.progress.has_ended)
        ]
        for tree in asking:
            if tree not in together:
                tree.main.tell(tree.instruct_main())
        if together and (has_lost_peer or len(together) == len(running)):
            wanted = [tree.instruct_main() for tree in together]
            instructions = in_lockstep(wanted, has_lost_peer=has_lost_peer)
            for tree, instruction in zip(together, instructions, strict=True):
                tree.main.tell(instruction)
        for root in self._roots:
            for one in root.live if root in running else root.live[1:]:
                self._warn_if_sure(one)

    def _warn_if_sure(self, tree: Tree) -> None:
        sure = [one.recording for one in tree.answered if one.reviewer.is_sure_of_a_leak(one.recording)]
        if self._on_leak and sure and (result := judge(*tree.folder.read_captures())).findings:
            on_leak, self._on_leak = self._on_leak, None
            on_leak(result, sure[0].status.progress.seconds / sure[0].status.progress.taken)
