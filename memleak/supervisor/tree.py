"""Follows the captures of one rank: its main process, the programs that it starts, and their children."""

import contextlib
import os
import time
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import psutil

from memleak.analysis.review import Instruction, Reviewer
from memleak.analysis.trend import LEAST_STEPS
from memleak.capture.file import Recording, answer, fits_as_answer, read_capture, read_header
from memleak.capture.folder import MAIN, Folder
from memleak.capture.kinds import PATIENCE
from memleak.capture.records import Plan, Role, Status
from memleak.supervisor.outside import OutsideSampler
from memleak.system.host_memory import kills_so_far

_MOST_ENDED = (
    128  # captures of children, and of programs, that are kept; those with the fewest steps go first
)


def is_alive(process: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Followed:
    """One measured process, as its capture last showed it."""

    def __init__(self, path: Path) -> None:
        self.path, self.header, self.recording = path, read_header(path), read_capture(path)
        self.reviewer = Reviewer(may_die=True)
        self.is_gone = self.has_diagnosed = False
        self._process: psutil.Process | None = None

    @property
    def process(self) -> psutil.Process | None:
        """None while the supervisor's capture stands in for it."""
        if self._process is None and self.header.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(self.header.pid)
        return self._process

    @property
    def name(self) -> str:
        child = self.recording.status.child
        plan = self.recording.plan
        return (child.name if child else plan.name) + ("" if plan.rank is None else f" (rank {plan.rank})")

    @property
    def is_asking(self) -> bool:
        return self.header.question != self.header.answer

    @property
    def has_steps(self) -> bool:
        """Seconds do not count, since a launcher has them too."""
        status = self.recording.status
        return bool(status.facts.counted) and not status.progress.counts_seconds

    def look(self) -> None:
        self.header = read_header(self.path)
        if self.header.is_finished and not self.recording.header.is_finished:
            self.read()

    def read(self) -> Recording:
        earlier, self.recording = self.recording, read_capture(self.path)
        if self.recording.status.progress.generation != earlier.status.progress.generation:
            self.reviewer = Reviewer(may_die=True)
        return self.recording

    def tell(self, instruction: Instruction) -> None:
        while instruction.diagnose and not fits_as_answer(instruction):  # the rest come up again
            instruction = replace(
                instruction, diagnose=instruction.diagnose[: len(instruction.diagnose) // 2]
            )
        answer(self.path, self.header.question, instruction)
        self.has_diagnosed |= bool(instruction.diagnose)


class Tree:
    """A program with its children. It finds new ones and answers them."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.main = folder, Followed(folder.path / MAIN)
        self.answered: list[Followed] = []  # in the last poll
        self.ended_at: float | None = None  # of a program that is not the supervisor's own child
        self.may_be_killed = False  # by the kernel, which killed some process just as this one went
        self._children: dict[Path, Followed] = {}
        self._outside = OutsideSampler(folder, self.main.recording.plan)

    @property
    def children(self) -> list[Followed]:
        """Those that are running."""
        return [child for child in self._children.values() if not child.is_gone]

    @property
    def trainers(self) -> list[Followed]:
        """The processes whose steps are progress."""
        return [self.main, *(one for one in self.children if one.recording.plan.role is not Role.HELPER)]

    @property
    def has_steps(self) -> bool:
        children = (one for one in self._children.values() if one.recording.plan.role is Role.TRAINER)
        return any(one.has_steps for one in (self.main, *children))

    @property
    def is_measuring(self) -> bool:
        return self.ended_at is None and not self.main.header.is_finished

    def poll(self, recording: Set[int] = frozenset()) -> None:
        """`recording` has the IDs of further descendants that have captures of their own."""
        self.main.look()
        for path in set(self.folder.path.glob("child-*.capture")) - self._children.keys():
            self._children[path] = Followed(path)
        self.answered = []
        for child in self.children:
            child.is_gone = not psutil.pid_exists(child.header.pid)
            child.header = read_header(child.path)
            child.is_gone |= bool(child.header.is_finished)
            if child.is_asking:
                child.tell(child.reviewer.instruct(child.read(), may_diagnose=self._may_diagnose(child)))
                self.answered.append(child)
        ended = (one for one in self._children.values() if one.is_gone)
        for child in sorted(ended, key=lambda one: one.header.step)[:-_MOST_ENDED]:
            self._children.pop(child.path).path.unlink()
        own = {one.header.pid for one in self.children if one.header.step >= LEAST_STEPS}
        self._outside.sample(self.main.header.pid, self.main.header.step, own | recording)

    def _may_diagnose(self, child: Followed) -> bool:
        """Say whether it leads its siblings. A diagnosis in each at once could exhaust the memory."""
        own = child.recording.status.child
        return all(
            other.is_gone and other.header.step < child.header.step
            for other in self._children.values()
            if other.has_diagnosed and other is not child
            if own and (sibling := other.recording.status.child) and sibling.group == own.group
        )

    def instruct_main(self) -> Instruction:
        """Return what the main process should do. A child that grows keeps it from passing early."""
        is_child_growing = any(one.is_growing for child in self.children for one in child.reviewer.suspects)
        self.answered.append(self.main)
        may_settle = not is_child_growing or self.main.header.step >= PATIENCE
        return self.main.reviewer.instruct(self.main.read(), may_settle=may_settle)


class Root(Tree):
    """What the supervisor has started as one rank. The programs below it are trees of their own."""

    def __init__(self, folder: Folder, plan: Plan) -> None:
        folder.path.mkdir(parents=True)
        self.lock = folder.lock()
        # It stands in until the process makes its own, so that there is one however early that dies.
        status = Status(plan.draft, fault="its process could not open a capture")
        folder.new_capture(plan, status).pause(True)
        super().__init__(folder)
        self.programs: list[Tree] = []
        self._known: set[Path] = set()
        self._kills = [kills_so_far()] * 2  # at the last two polls

    @property
    def live(self) -> list[Tree]:
        """Itself, and the programs that have not exited."""
        return [self, *(one for one in self.programs if one.ended_at is None)]

    def poll(self, recording: Set[int] = frozenset()) -> None:
        for folder in self.folder.programs(without=self._known):
            self._known.add(folder.path)
            self.programs.append(Tree(folder))
        running = self.live[1:]
        kills = kills_so_far() if running else self._kills[1]
        for program in running:
            if not is_alive(program.main.process):
                program.ended_at, program.may_be_killed = time.time(), kills != self._kills[0]
            program.poll()
            if program.main.is_asking and program.ended_at is None:
                program.main.tell(program.instruct_main())
        self._kills = [self._kills[1], kills]
        ended = (one for one in self.programs if one.ended_at)
        for program in sorted(ended, key=lambda one: one.main.header.step)[:-_MOST_ENDED]:
            self.programs.remove(program)
            program.folder.remove()
        super().poll({one.main.header.pid for one in running if one.main.header.step >= LEAST_STEPS})
