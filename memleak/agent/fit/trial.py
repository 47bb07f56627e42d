"""The task of a run's process: that of `run` or `watch`, with an account of the card and of what was seen."""

import atexit
import os
import pkgutil
import resource
import threading
from typing import TYPE_CHECKING, Any

import wrapt

from memleak.agent.fit.card import FollowedCard
from memleak.agent.observers import observers
from memleak.agent.supervised import open_capture, refuse
from memleak.capture.file import read_header
from memleak.capture.fit_runs import Account, Length, Order
from memleak.capture.folder import MAIN, Folder
from memleak.capture.records import Plan, Stop
from memleak.emulator.launch import current_emulation
from memleak.emulator.notes import Omission, read_omissions
from memleak.system.tasks import Task

if TYPE_CHECKING:
    from memleak.agent.session import Session


def require_gpu(plan: Plan, folder: Folder) -> None:
    import torch

    capture = open_capture(plan, folder)
    if not torch.cuda.is_available():
        advice = "Emulate a card with --gpu CARD, or give a limit such as --limit peak_bytes=8GiB."
        refuse(capture, f"There is nothing to fit into: torch {torch.__version__} finds no GPU. {advice}")
    capture.finish()
    os._exit(0)


def prepare(plan: Plan, order: Order) -> None:
    """Keep an account of this process, from when torch is imported."""
    account = Account()
    card = FollowedCard(plan, order, account)

    def on_import(torch: Any) -> None:
        from memleak.agent.remedies.applying import apply_remedies

        if current_emulation():  # threads that wait for a busy core make small operators many times slower
            torch.set_num_threads(plan.settings.threads)
        card.follow()
        observers.append(_Observer(plan, order, account, card))
        if order.remedies is not None:
            apply_remedies(order.remedies, account.offers)

    wrapt.register_post_import_hook(on_import, "torch")


def work(plan: Plan, folder: Folder, task: Task, order: Order) -> None:
    prepare(plan, order)
    pid = os.getpid()
    try:
        pkgutil.resolve_name(task.function)(plan, folder, *task.arguments)
    except SystemExit:
        if os.getpid() != pid:  # a child that the script forked. The capture has the script's own end
            raise
    if not read_header(folder.path / MAIN).is_finished:  # the script goes on in other threads
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    os._exit(0)  # unloading the packages would take as long as the run did


class _Observer:
    """Keeps the account up to date."""

    def __init__(self, plan: Plan, order: Order, account: Account, card: FollowedCard) -> None:
        from memleak.agent.fit.history import History
        from memleak.agent.fit.stopping import Stopping

        self._order, self._account, self._card = order, account, card
        self._history = History(order.short_steps)
        is_short = order.length is Length.SHORT
        self._stopping = None if is_short else Stopping(plan, order, account, self._history)

    def pause(self) -> None:
        if self._stopping:
            self._stopping.code.pause()

    def resume(self, session: "Session") -> None:
        if self._stopping and self._order.length is Length.LONG and session.status.stop is None:
            self._stopping.code.resume(session.workload)

    def after_step(self, session: "Session") -> None:
        self._history.add_step(session)
        self._note_if_full()
        if self._card.requests:
            self._card.requests.after_step(self._history.steps)
        if self._stopping:
            self._stopping.after_step(session)

    def _note_if_full(self, *, is_after: bool = False) -> None:
        account, limit = self._account, self._order.peak_limit
        is_over_limit = limit is not None and self._history.highest > limit
        if account.full_at is None and (self._card.is_exceeded() or is_over_limit):
            account.full_at, self._history.full_at = self._history.taken + is_after, self._history.steps
            self._card.write_account()  # a job that has more room than it was told may crash

    def after_stop(self, session: "Session") -> None:
        account, history = self._account, self._history
        self.pause()
        account.is_whole = session.status.stop is Stop.ENDED and not account.was_interrupted
        if session.status.stop is not Stop.STEPS:
            history.add_rest(session)
        self._note_if_full(is_after=True)
        account.steps, account.step_sizes = history.taken, history.sizes
        account.all_steps = history.steps
        account.enough = history.enough()
        if account.is_whole:
            account.covers = f"the whole job, which ended after {history.counted}"
        if self._stopping:
            self._stopping.describe(session)
        if current_emulation():
            # A branch on an unknown value may be what has kept an expert from its gradients.
            has_untrained = self._stopping and self._stopping.has_untrained
            kinds = {Omission.UNKNOWN_SHAPE, *([Omission.UNKNOWN_READ] if has_untrained else [])}
            account.unknown_shapes = [line for kind, line in read_omissions() if kind in kinds]
        # A CUDA graph's pool is not in the record.
        if self._card.requests and "private_pool_bytes" not in session.status.facts.metrics:
            path = self._order.folder / f"{os.getpid()}.requests"
            account.requests = path if self._card.requests.save(path) else None
        account.expandable_setting = session.status.expandable_setting
        account.host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._card.write_account()
