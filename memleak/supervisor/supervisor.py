"""Runs jobs, and gets an outcome for each rank however it ends. It never imports torch."""

import contextlib
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from memleak.analysis.ranks import Outcome, outcome_of
from memleak.analysis.review import in_lockstep, log
from memleak.analysis.verdict import judge
from memleak.devices.host_memory import available_bytes
from memleak.emulator.launch import lone_rank
from memleak.model.environment import describe_environment
from memleak.model.results import Result
from memleak.processes.fork_server import STACK_SIGNAL, START_UP_STACK, Task
from memleak.processes.launcher import Launcher, Signals
from memleak.recording.capture import DOORBELL
from memleak.recording.folder import Folder, read_stack
from memleak.recording.records import Cause, Ending, Plan
from memleak.supervisor.start_up import StartUp
from memleak.supervisor.tree import Tree

_OWN_WORK_SECONDS = 300  # for memleak's start while it gets on, and for a diagnosis, whatever --timeout is
_GRACE_SECONDS = 5  # for the others to report after a rank has failed, and for a finished script to exit
_LAST_BYTES = 128 * 1024**2
_Environments = Sequence[dict[str, str]]


class Supervisor(contextlib.ExitStack):
    """Runs workloads in isolation, or a script as if memleak were not there."""

    def __init__(self, *, captures: Path | None, stdout: int | None, preload: str = "") -> None:
        """Captures are kept in `captures`, if it is given. The rest is as for `Launcher`."""
        super().__init__()
        self.on_progress: Callable[[Plan, int], None] = lambda plan, step: None
        self.on_leak: Callable[[Result, float], None] | None = None  # also given the seconds of a step
        self._captures, self._stdout, self._preload = captures, stdout, preload
        self._numbers, self._kept = itertools.count(), itertools.count(1)
        self._launcher: Launcher | None = None
        self._cannot_start = False  # so later jobs need not wait to find that out
        self._lingering = 0  # scripts that have finished, and whose processes have yet to exit
        self._signals = self.enter_context(Signals(DOORBELL))
        self._scratch = Path(tempfile.mkdtemp(prefix="memleak-"))
        self.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self.callback(self._close_launcher)

    @property
    def was_interrupted(self) -> bool:
        return bool(self._signals.received)

    def new_scratch(self) -> Path:
        """Return an empty folder that goes with the supervisor."""
        (folder := self._scratch / str(next(self._numbers))).mkdir()
        return folder

    def _close_launcher(self) -> None:
        if launcher := self._launcher:
            while len(launcher.exits) < self._lingering and not launcher.is_lost:
                launcher.wait()
            launcher.close(spares=bool(self._lingering))
        self._launcher = None

    def run(
        self, plan: Plan, task: Task, ranks: _Environments = (), *, timeout: float | None, keep: bool = True
    ) -> list[Outcome]:
        """Have the task's function called with a plan, a folder and its arguments, once for each rank.

        `ranks` has the environment of each. Unless told to `keep` them, the captures are temporary.
        """
        root = self._captures if keep and self._captures else self.new_scratch()
        number, trees, tasks = next(self._kept) if keep else 0, [], []
        if world := lone_rank():  # which stands in for the ranks of a mark or the configuration
            plan, ranks = replace(plan, rank=world.rank), ()
        for index, environment in enumerate(ranks or [{}]):
            rank = index if ranks else plan.rank
            own = replace(plan, rank=rank, environment=describe_environment())
            folder = Folder(root / (f"{number}" if rank is None else f"{number}-rank{rank}"), os.getpid())
            trees.append(Tree(folder, own))
            tasks.append(Task(task.function, (own, folder, *task.arguments), task.environment | environment))
        if self._launcher and self._launcher.is_lost and not self._cannot_start:
            self._close_launcher()
        launcher = self._launcher = self._launcher or Launcher(
            self._signals, self._scratch, self._preload, plan.settings.seed, stdout=self._stdout
        )
        launcher.start(tasks)
        cause = self._follow(launcher, plan, trees, timeout)
        exits, now = dict(launcher.exits), time.time()
        has_finished = cause is Cause.ITSELF and all(tree.main.header.is_finished for tree in trees)
        if has_finished and not self._preload:  # an isolated job leaves nothing running
            self._lingering = len(trees)
        else:
            launcher.kill({Cause.INTERRUPT: 1, Cause.START_UP: 0}.get(cause, 30))
        outcomes = []
        for index, tree in enumerate(trees):
            code, ended_at = exits.get(index, (0, now))
            output, stack = launcher.output.decode(errors="replace"), tree.folder.last_stack()
            if cause is Cause.START_UP:
                stack = read_stack(self._scratch / START_UP_STACK)
            ending = Ending(Cause.ITSELF if index in exits else cause, ended_at, code, stack, output)
            with tree.lock:
                tree.folder.write_ending(ending)
            log(tree.main.recording, f"the process was ended by: {ending.cause.value}")
            outcomes.append(outcome_of(*tree.folder.read_captures(), ending))
        if root != self._captures:
            shutil.rmtree(root, ignore_errors=True)
        return outcomes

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
            self.on_progress(plan, trees[0].main.header.step)
            headers = [one.header for tree in trees for one in tree.trainers]
            earlier, beats = beats, [header.beat for header in headers]
            idle = idle + waited if beats == earlier else 0
            is_paused = any(header.is_paused for header in headers)
            has_exited = len(launcher.exits) == len(trees)
            if all(ended) and (not plan.is_script or has_exited or idle > _GRACE_SECONDS):
                return Cause.ITSELF
            if launcher.is_lost:
                return Cause.LOST
            pids = {tree.main.header.pid for tree in trees} - {os.getpid()}
            if not pids and start_up.hangs(waited):
                _ask_for_stacks([launcher.pid])
                self._cannot_start = True
            elif pids and timeout and idle > (max(timeout, _OWN_WORK_SECONDS) if is_paused else timeout):
                _ask_for_stacks(pids)
                return Cause.TIMEOUT
            if not is_paused and any(_dooms_the_rest(tree) for tree in itertools.compress(trees, ended)):
                since_failure += waited
            if since_failure > _GRACE_SECONDS and not all(ended):
                return Cause.SUPERVISOR
            if self._preload and (self.was_interrupted or _is_using_up_memory()):
                return Cause.INTERRUPT if self.was_interrupted else Cause.MEMORY
        return Cause.START_UP

    def _answer(self, plan: Plan, running: list[Tree], has_lost_peer: bool) -> None:
        asking = [tree for tree in running if tree.main.is_asking]
        together = [tree for tree in asking if not (plan.is_script or tree.main.read().status.has_ended)]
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
                on_leak(result, sure[0].status.seconds / sure[0].status.taken)


def _dooms_the_rest(tree: Tree) -> bool:
    """Say whether the other ranks may be waiting for one that has ended. A script's may go on alone."""
    main = tree.main
    if main.header.is_finished and not main.recording.header.is_finished:
        main.read()
    has_succeeded = main.header.is_finished and not main.recording.status.failure
    return not (main.recording.plan.is_script and has_succeeded)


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
