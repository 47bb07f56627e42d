"""Runs jobs, and gets an outcome for each rank however it ends. It never imports torch."""

import contextlib
import itertools
import math
import os
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from memleak.analysis.ranks import Outcome
from memleak.capture.file import DOORBELL
from memleak.capture.folder import Folder, read_stack
from memleak.capture.job import JOB
from memleak.capture.records import Cause, Ending, Plan, Role
from memleak.emulator.launch import current_emulation, emulated_card, lone_rank
from memleak.model.environment import describe_environment
from memleak.supervisor.answering import Answering, OnLeak
from memleak.supervisor.finishing import Finishing
from memleak.supervisor.following import Following
from memleak.supervisor.fork_server import START_UP_STACK
from memleak.supervisor.judging import judge_ended
from memleak.supervisor.launcher import Launcher, Signals
from memleak.supervisor.stopping import Stopper
from memleak.supervisor.tree import Root
from memleak.system.faults import announce_fault, describe_fault
from memleak.system.host_memory import kills_so_far
from memleak.system.outputs import require_output
from memleak.system.tasks import Task
from memleak.undo.folder import Undone
from memleak.undo.log import UndoLog

_REPORT_SECONDS = 5  # for which the report waits for a job to stop, so that it is the last thing printed
_Environments = Sequence[dict[str, str]]


class Supervisor(contextlib.ExitStack):
    """Runs workloads in isolation, or a script as if memleak were not there."""

    def __init__(
        self,
        role: Role,
        *,
        captures: Path | None,
        stdout: int | None,
        preload: str = "",
        undo: UndoLog | None = None,
    ) -> None:
        """A job in the `role` of a workload runs only to be measured, even if it is a script.

        Captures are kept in `captures`, and `undo` is settled after each job. See too `Launcher`.
        """
        super().__init__()
        self.on_progress: Callable[[Plan, int], None] = lambda plan, step: None
        self.on_leak: OnLeak | None = None
        self.on_stop: Callable[[], None] = lambda: None  # before a script that was measured enough is stopped
        self.max_time: float | None = None  # after which that is
        self._stopper: Stopper | None = None
        self._unarmed: str | None = None
        os.environ.pop(JOB, None)  # of a command that has started memleak itself
        self._captures, self._stdout, self._preload = captures, stdout, preload
        self._numbers, self._kept = itertools.count(), itertools.count(1)
        self._launcher: Launcher | None = None
        self._cannot_start = False  # so later jobs need not wait to find that out
        self._is_isolated = role is Role.WORKLOAD
        self._undo, self._is_real = undo, not (self._is_isolated or current_emulation())
        self._fault: str | None = None  # of its own, in the job that is running
        self._are_peers = True  # the processes that are running are the ranks of one job
        self.has_changed_files = undo is None  # the last job, as far as is known
        self._signals = self.enter_context(Signals(DOORBELL))
        self._scratch = Path(tempfile.mkdtemp(prefix="memleak-"))
        self.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self.callback(self._close_launcher)
        if undo:
            undo.leave_alone(self._scratch)

    @property
    def was_interrupted(self) -> bool:
        return bool(self._signals.received)

    def new_scratch(self) -> Path:
        """Return an empty folder that goes with the supervisor."""
        (folder := self._scratch / str(next(self._numbers))).mkdir()
        return folder

    def _close_launcher(self) -> None:
        if launcher := self._launcher:
            if self._stopper:
                self._stopper.run(math.inf)
            if self._is_real:
                launcher.wait_for_tasks()
            launcher.close()
        self._launcher = None

    def run(
        self, plan: Plan, task: Task, ranks: _Environments = (), *, timeout: float | None, keep: bool = True
    ) -> list[Outcome]:
        """Have the task's function called with a plan, a folder and its arguments, once for each rank.

        `ranks` has the environment of each. Unless told to `keep` them, the captures are temporary.
        """
        if world := lone_rank():  # which stands in for the ranks of a mark or the configuration
            plan, ranks = replace(plan, rank=world.rank), ()
        if emulation := current_emulation():
            command = f"{shlex.join(emulation.options)} {plan.command or shlex.quote(plan.name)}"
            plan = replace(plan, emulated_card=emulated_card(), command=command)
        plans = [replace(plan, rank=index) for index in range(len(ranks))] or [plan]
        tasks = [replace(task, environment=task.environment | environment) for environment in ranks or [{}]]
        return self._run(plans, tasks, timeout, keep=keep)

    def run_side_by_side(
        self, plans: list[Plan], tasks: list[Task], *, timeout: float | None
    ) -> list[Outcome]:
        """Run jobs of one process each, which have nothing to do with each other and change no file."""
        world, self._are_peers = lone_rank(), False
        plans = [
            replace(one, rank=world.rank if world else None, emulated_card=emulated_card()) for one in plans
        ]
        try:
            return self._run(plans, tasks, timeout, keep=False)
        finally:
            self._are_peers = True

    def _run(
        self, plans: list[Plan], tasks: list[Task], timeout: float | None, *, keep: bool
    ) -> list[Outcome]:
        plan = plans[0]
        for snapshot in filter(None, (own.own_snapshot for own in plans)):
            require_output(snapshot, "snapshot")
            if self._undo:
                self._undo.leave_alone(snapshot)
        trees, root, cause, self._fault = list[Root](), None, Cause.ITSELF, None
        with self._sparing_the_script(trees):
            root = self._captures if keep and self._captures else self.new_scratch()
            number, versions = next(self._kept) if keep else 0, describe_environment()
            plans = [replace(own, environment=versions) for own in plans]
            names = [f"{number}" if own.rank is None else f"{number}-rank{own.rank}" for own in plans]
            names = names if self._are_peers else [str(index) for index in range(len(plans))]
            trees += [
                Root(Folder(root / name, os.getpid()), own) for name, own in zip(names, plans, strict=True)
            ]
        folders: Sequence[Folder | None] = [tree.folder for tree in trees] or [None for _ in plans]
        tasks = [
            replace(task, arguments=(own, folder, *task.arguments))
            for own, folder, task in zip(plans, folders, tasks, strict=True)
        ]
        if self._undo:
            self._undo.leave_alone(*(tree.folder.path for tree in trees if root == self._captures))
            self._undo.begin_job()
        kills, outcomes = kills_so_far(), None
        launcher = self._start(tasks, plan.settings.seed)

        def judged() -> list[Outcome]:
            endings = [self._ending(launcher, index, cause, kills) for index in range(len(plans))]
            return judge_ended(plans, trees, endings, self._signals.received)

        try:
            with self._sparing_the_script(trees):
                cause = self._follow(launcher, plan, trees, timeout) if trees else cause
            if cause is Cause.OPERATOR and not self._is_isolated:
                outcomes = judged()
                self._stop(launcher, trees)
            elif self._fault or (cause is Cause.ITSELF and not (self._is_real or self._is_isolated)):
                launcher.wait_for_tasks()  # an emulated script may yet save, from a thread or as it exits
        finally:
            undone = self._end(launcher, cause)
        outcomes = [replace(one, result=undone.label(one.result)) for one in outcomes or judged()]
        if root and root != self._captures and not self._stopper:
            shutil.rmtree(root, ignore_errors=True)
        return outcomes

    def run_unmeasured(self, task: Task) -> tuple[int, Undone]:
        """Run a task to its end, and return its exit code, which is negative for a signal."""
        launcher = self._start([task], 0)
        launcher.wait_for_tasks()
        code, _ = launcher.exits.get(0, (-signal.SIGKILL, 0))
        return code, self._end(launcher, Cause.ITSELF)

    def _start(self, tasks: list[Task], seed: int) -> Launcher:
        if self._launcher and self._launcher.is_lost and not self._cannot_start:
            self._close_launcher()
        self._launcher = self._launcher or Launcher(
            self._signals, self._scratch, self._preload, seed, self._stdout, is_real=self._is_real
        )
        self._launcher.start(tasks)
        return self._launcher

    @contextlib.contextmanager
    def _sparing_the_script(self, trees: list[Root]) -> Iterator[None]:
        """Let a fault end the measuring alone. An isolated job has no other purpose, so it ends too."""
        try:
            yield
        except Exception as error:
            if self._is_isolated:
                raise
            self._fault = describe_fault(error)
            announce_fault(self._fault)
            for tree in trees:
                tree.lock.close()  # which tells its processes

    def _end(self, launcher: Launcher, cause: Cause) -> Undone:
        """Kill what is left of a job, unless it is real and ends by itself. Then settle its files."""
        has_exited = cause is Cause.ITSELF and all(code >= 0 for code, _ in launcher.exits.values())
        if not (self._is_real and (has_exited or cause is Cause.OPERATOR)):
            launcher.kill({Cause.INTERRUPT: 1, Cause.START_UP: 0}.get(cause, 30))
        undone = self._undo.settle() if self._undo else Undone()
        self.has_changed_files = undone.has_changes or not self._undo
        return undone

    def _ending(self, launcher: Launcher, index: int, cause: Cause, kills: int | None) -> Ending:
        """`kills` is how many processes the kernel had killed before the job."""
        code, ended_at = launcher.exits.get(index, (0, time.time()))
        stack = read_stack(self._scratch / START_UP_STACK) if cause is Cause.START_UP else []
        cause = Cause.ITSELF if index in launcher.exits and cause is not Cause.OPERATOR else cause
        has_failed = (
            bool(code) and not self.was_interrupted if cause is Cause.ITSELF else cause is not Cause.OPERATOR
        )
        has_killed = None if kills is None else kills_so_far() != kills
        output = launcher.output.decode(errors="replace")
        return Ending(
            cause, ended_at, code, stack, output, self._fault, has_failed, has_killed, self._unarmed
        )

    def _follow(self, launcher: Launcher, plan: Plan, roots: list[Root], timeout: float | None) -> Cause:
        if self._cannot_start:
            return Cause.START_UP
        answering = Answering(plan, roots, self._scratch, self.on_leak, are_peers=self._are_peers)
        finishing = Finishing(plan, roots, self._scratch, self.max_time)
        following = Following(
            launcher,
            plan,
            roots,
            answering,
            finishing,
            timeout,
            self.on_progress,
            self._is_real,
            self._are_peers,
        )
        with contextlib.closing(answering):
            cause = following.until_over()
        self._cannot_start, self._unarmed = cause is Cause.START_UP, following.unarmed
        return cause

    def _stop(self, launcher: Launcher, roots: list[Root]) -> None:
        """A real job that is slow to stop does not hold up the report."""
        self.on_stop()
        self._stopper = Stopper(launcher, roots)
        self._stopper.run(_REPORT_SECONDS if self._is_real else math.inf)
