"""Follows the captures of one rank: its main process and all that descend from it."""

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

_MOST_ENDED = 128  # captures of children that are kept; those with the fewest steps go first


class Followed:
    """One measured process, as its capture last showed it."""

    def __init__(self, path: Path) -> None:
        self.path, self.header, self.recording = path, read_header(path), read_capture(path)
        self.reviewer = Reviewer(may_die=True)
        self.is_gone = self.has_diagnosed = False

    @property
    def is_asking(self) -> bool:
        return self.header.question != self.header.answer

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
    """Finds new children and answers them. The main process is answered with its peers in mind."""

    def __init__(self, folder: Folder, plan: Plan) -> None:
        folder.path.mkdir(parents=True)
        self.folder, self.lock = folder, folder.lock()
        # It stands in until the process makes its own, so that there is one however early that dies.
        status = Status(plan.draft, fault="its process could not open a capture")
        folder.new_capture(plan, status).pause(True)
        self.main = Followed(folder.path / MAIN)
        self.answered: list[Followed] = []  # in the last poll
        self._children: dict[Path, Followed] = {}
        self._outside = OutsideSampler(folder, plan)

    @property
    def trainers(self) -> list[Followed]:
        """The processes whose steps are progress."""
        return [self.main, *(one for one in self._live() if one.recording.plan.role is not Role.HELPER)]

    def _live(self) -> list[Followed]:
        return [child for child in self._children.values() if not child.is_gone]

    def poll(self) -> None:
        header = self.main.header = read_header(self.main.path)
        for path in set(self.folder.path.glob("child-*.capture")) - self._children.keys():
            self._children[path] = Followed(path)
        self.answered = []
        for child in self._live():
            child.is_gone = not psutil.pid_exists(child.header.pid)
            child.header = read_header(child.path)
            child.is_gone |= bool(child.header.is_finished)
            if child.is_asking:
                child.tell(child.reviewer.instruct(child.read(), may_diagnose=self._may_diagnose(child)))
                self.answered.append(child)
        ended = (one for one in self._children.values() if one.is_gone)
        for child in sorted(ended, key=lambda one: one.header.step)[:-_MOST_ENDED]:
            self._children.pop(child.path).path.unlink()
        recording = {one.header.pid for one in self._live() if one.header.step >= LEAST_STEPS}
        self._outside.sample(header.pid, header.step, recording)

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
        is_child_growing = any(one.is_growing for child in self._live() for one in child.reviewer.suspects)
        self.answered.append(self.main)
        may_settle = not is_child_growing or self.main.header.step >= PATIENCE
        return self.main.reviewer.instruct(self.main.read(), may_settle=may_settle)
