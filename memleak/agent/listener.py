"""The thread that takes a process's orders, whatever the program's own threads are doing."""

import _thread
import atexit
import contextlib
import ctypes
import os
import pickle
import signal
import threading
import time
import types
from collections.abc import Callable, Mapping

from memleak.capture.orders import SIGNAL, THREAD_NAME, Action, Order, orders_from
from memleak.system.faults import describe_fault
from memleak.system.files import replacing
from memleak.system.garbage import collections_left_to_others
from memleak.system.threads import own_threads

_PR_SET_NAME = 15
_EXIT_SECONDS = 60  # for which the program's end waits for an order that is under way
Handlers = Mapping[Action, Callable[[Order], object]]


class Listener:
    """It is unknown to `threading`, gets none of the program's signals, and sleeps while nothing is due."""

    def __init__(self, handlers: Handlers, tick: Callable[[], bool] | None = None) -> None:
        """`tick` is called once a second, until it returns False."""
        self._handlers, self._tick = {Action.HOLDERS: _holders, **handlers}, tick
        self._busy, self._pid, self.is_closed = threading.Lock(), os.getpid(), False

    def start(self) -> None:
        # Under gevent it would be a greenlet, and its waiting would block the whole process.
        if isinstance(_thread.start_new_thread, types.BuiltinFunctionType):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                _thread.start_new_thread(self.listen, ())
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def listen(self, first: Order | None = None) -> None:
        """Make this thread the listener. With a `first` order, it is one only for as long as it ticks."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        own_threads.add(threading.get_ident())
        atexit.register(self._close)
        try:
            self._work([first] if first else [], is_due=False)
            if self._tick or not first:
                ctypes.CDLL(None).prctl(_PR_SET_NAME, THREAD_NAME, 0, 0, 0)
            due = time.monotonic() + 1
            while not self.is_closed and (self._tick or not first):
                wait = max(0, due - time.monotonic())
                sender = signal.sigtimedwait([SIGNAL], wait) if self._tick else signal.sigwaitinfo([SIGNAL])
                if is_due := time.monotonic() >= due:
                    due = max(due + 1, time.monotonic() + 0.5)
                self._work(orders_from(sender.si_pid) if sender else [], is_due=is_due)
        except Exception as error:  # Python would print it
            describe_fault(error)
        finally:
            atexit.unregister(self._close)
            own_threads.discard(threading.get_ident())

    def tick_with(self, tick: Callable[[], bool], handlers: Handlers) -> None:
        self._tick, self._handlers = tick, {**self._handlers, **handlers}

    def _work(self, orders: list[Order], *, is_due: bool) -> None:
        with self._busy, collections_left_to_others():
            for order in () if self.is_closed else orders:
                self._follow(order)
            if is_due and self._tick and not self.is_closed and not self._tick():
                self._tick = None

    def _follow(self, order: Order) -> None:
        try:
            reply = self._handlers.get(order.action, lambda _: None)(order)
        except Exception as error:
            reply = RuntimeError(describe_fault(error))
        with contextlib.suppress(OSError):  # whoever asked has gone
            if order.reply:
                with replacing(order.reply, is_durable=False) as temporary:
                    temporary.write_bytes(pickle.dumps(reply))

    def _close(self) -> None:
        """A thread that is inside torch as Python ends would abort the process."""
        self.is_closed = True
        if os.getpid() == self._pid and self._busy.acquire(timeout=_EXIT_SECONDS):
            self._busy.release()


def _holders(_: Order) -> object:
    from memleak.agent.holding import holders_on_each_device

    return holders_on_each_device()
