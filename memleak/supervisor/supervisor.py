"""Runs jobs, and gets an outcome for each rank however it ends. It never imports torch."""

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from memleak.analysis.ranks import Outcome
from memleak.analysis.review import in_lockstep
from memleak.analysis.verdict import judge
from memleak.capture.file import BROKEN_OFF, DOORBELL
from memleak.capture.folder import Folder, read_stack
from memleak.capture.records import Cause, Ending, Plan, Role
from memleak.emulator.launch import current_emulation, emulated_card, lone_rank
from memleak.model.environment import describe_environment
from memleak.model.results import Result
from memleak.supervisor.fork_server import START_UP_STACK
from memleak.supervisor.judging import judge_ended
from memleak.supervisor.launcher import Launcher, Signals
from memleak.supervisor.start_up import StartUp
from memleak.supervisor.tree import Tree
from memleak.system.faults import announce_fault, describe_fault
from memleak.system.host_memory import available_bytes
from memleak.system.outputs import require_output
from memleak.system.tasks import STACK_SIGNAL, Task
from memleak.undo.folder import Undone
from memleak.undo.log import UndoLog

_OWN_WORK_SECONDS = 300  # for memleak's start while it gets on, and for a diagnosis, whatever --timeout is
_GRACE_SECONDS = 5  # for the others to report after a rank has failed, and for a finished script to exit
_LAST_BYTES = 128 * 1024**2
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
        self.on_leak: Callable[[Result, float], None] | None = None  # also given the seconds of a step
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
        plan = replace(plan, emulated_card=emulated_card())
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
        trees, root, cause, self._fault = list[Tree](), None, Cause.ITSELF, None
        with self._sparing_the_script(trees):
            root = self._captures if keep and self._captures else self.new_scratch()
            number, versions = next(self._kept) if keep else 0, describe_environment()
            plans = [replace(own, environment=versions) for own in plans]
            names = [f"{number}" if own.rank is None else f"{number}-rank{own.rank}" for own in plans]
            names = names if self._are_peers else [str(index) for index in range(len(plans))]
            trees += [
                Tree(Folder(root / name, os.getpid()), own) for name, own in zip(names, plans, strict=True)
            ]
        folders: Sequence[Folder | None] = [tree.folder for tree in trees] or [None for _ in plans]
        tasks = [
            replace(task, arguments=(own, folder, *task.arguments))
            for own, folder, task in zip(plans, folders, tasks, strict=True)
        ]
        if self._undo:
            self._undo.leave_alone(*(tree.folder.path for tree in trees if root == self._captures))
            self._undo.begin_job()
        launcher = self._start(tasks, plan.settings.seed)
        try:
            with self._sparing_the_script(trees):
                cause = self._follow(launcher, plan, trees, timeout) if trees else cause
            if self._fault or (cause is Cause.ITSELF and not (self._is_real or self._is_isolated)):
                launcher.wait_for_tasks()  # an emulated script may yet save, from a thread or as it exits
        finally:
            undone = self._end(launcher, cause)
        outcomes = []
        for index, (own, tree) in enumerate(itertools.zip_longest(plans, trees)):
            outcome = judge_ended(own, tree, self._ending(launcher, index, cause))
            outcomes.append(replace(outcome, result=undone.label(outcome.result)))
        if root and root != self._captures:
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
    def _sparing_the_script(self, trees: list[Tree]) -> Iterator[None]:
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
        """Kill what is left of a job, unless it is real and ended by itself. Then settle its files."""
        has_exited = cause is Cause.ITSELF and all(code >= 0 for code, _ in launcher.exits.values())
        if not (self._is_real and has_exited):
            launcher.kill({Cause.INTERRUPT: 1, Cause.START_UP: 0}.get(cause, 30))
        undone = self._undo.settle() if self._undo else Undone()
        self.has_changed_files = undone.has_changes or not self._undo
        return undone

    def _ending(self, launcher: Launcher, index: int, cause: Cause) -> Ending:
        code, ended_at = launcher.exits.get(index, (0, time.time()))
        stack = read_stack(self._scratch / START_UP_STACK) if cause is Cause.START_UP else []
        cause = Cause.ITSELF if index in launcher.exits else cause
        return Ending(cause, ended_at, code, stack, launcher.output.decode(errors="replace"), self._fault)

    def _follow(self, launcher: Launcher, plan: Plan, trees: list[Tree], timeout: float | None) -> Cause:
        """Answer the job's questions until it is over, and return what is to end it."""
        beats, idle, since_failure, last = None, 0.0, 0.0, time.monotonic()
        start_up = StartUp(launcher.pid, timeout or _OWN_WORK_SECONDS, max(timeout or 0, _OWN_WORK_SECONDS))
        while not self._cannot_start:
            launcher.wait()
            waited, last = min(time.monotonic() - last, 1), time.monotonic()  # no more, in case of Ctrl-Z
            for tree in trees:
                tree.poll()
            ended = [i in launcher.exits or bool(one.main.header.is_finished) for i, one in enumerate(trees)]
            running = [tree for tree, is_over in zip(trees, ended, strict=True) if not is_over]
            self._answer(plan, running, any(ended))
            self.on_progress(plan, (running or trees)[0].main.header.step)
            headers = [one.header for tree in trees for one in tree.trainers]
            earlier, beats = beats, [header.beat for header in headers]
            idle = idle + waited if beats == earlier else 0
            is_paused = any(header.is_paused for header in headers)
            has_broken_off = any(tree.main.header.is_paused == BROKEN_OFF for tree in trees)
            has_exited = len(launcher.exits) == len(trees)
            if all(ended) and (not plan.role.runs_by_itself or has_exited or idle > _GRACE_SECONDS):
                return Cause.ITSELF
            if launcher.is_lost and not (self._is_real and launcher.running):
                return Cause.LOST
            if has_broken_off and self._is_isolated:
                return Cause.SUPERVISOR
            pids = {tree.main.header.pid for tree in trees} - {os.getpid()}
            if not pids and (self._is_isolated or not launcher.running) and start_up.hangs(waited):
                _ask_for_stacks([launcher.pid])
                self._cannot_start = True
            elif (
                pids
                and timeout
                and not has_broken_off
                and idle > (max(timeout, _OWN_WORK_SECONDS) if is_paused else timeout)
            ):
                _ask_for_stacks(pids)
                return Cause.TIMEOUT
            codes = {index: code for index, (code, _) in launcher.exits.items()}
            if (
                self._are_peers
                and not is_paused
                and any(_leaves_peers_waiting(one, codes.get(i)) for i, one in enumerate(trees) if ended[i])
            ):
                since_failure += waited
            if since_failure > _GRACE_SECONDS and not all(ended):
                return Cause.SUPERVISOR
            if self._is_isolated and (self.was_interrupted or _is_using_up_memory()):
                return Cause.INTERRUPT if self.was_interrupted else Cause.MEMORY
        return Cause.START_UP

    def _answer(self, plan: Plan, running: list[Tree], has_lost_peer: bool) -> None:
        asking = [tree for tree in running if tree.main.is_asking]
        together = [
            tree
            for tree in asking
            if self._are_peers
            and not (plan.role.runs_by_itself or tree.main.read().status.progress.has_ended)
        ]
        for tree in asking:
            if tree not in together:
                tree.main.tell(tree.instruct_main())
        if together and (has_lost_peer or len(together) == len(running)):
            wanted = [tree.instruct_main() for tree in together]
            instructions = in_lockstep(wanted, has_lost_peer=has_lost_peer)
            for tree, instruction in zip(together, instructions, strict=True):
                tree.main.tell(instruction)
        for tree in running:
            sure = [one.recording for one in tree.answered if one.reviewer.is_sure_of_a_leak(one.recording)]
            if self.on_leak and sure and (result := judge(*tree.folder.read_captures())).findings:
                on_leak, self.on_leak = self.on_leak, None
                on_leak(result, sure[0].status.progress.seconds / sure[0].status.progress.taken)


def _leaves_peers_waiting(tree: Tree, exit_code: int | None) -> bool:
    """Say whether the other ranks may be waiting for one that has ended. A script's may go on alone."""
    main = tree.main
    if main.header.is_finished and not main.recording.header.is_finished:
        main.read()
    has_succeeded = exit_code == 0 if not main.header.is_finished else not main.recording.status.failure
    return not (main.recording.plan.role.runs_by_itself and has_succeeded)


def _ask_for_stacks(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, STACK_SIGNAL)
    time.sleep(0.3)


def _is_using_up_memory() -> bool:
    with contextlib.suppress(psutil.Error):
        if available_bytes() < _LAST_BYTES:
            children = psutil.Process().children(recursive=True)
            return sum(child.memory_info().rss for child in children) > 8 * _LAST_BYTES
    return False
