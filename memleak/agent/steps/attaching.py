"""The thread that `memleak holders` or `memleak attach` starts in a process. It leaves nothing running."""

import atexit
import contextlib
from pathlib import Path

from memleak import workload as workload_hooks
from memleak.agent.failures import unhandled_error
from memleak.agent.listener import Listener
from memleak.agent.probes import registry
from memleak.agent.probes.collector import restore_searches, reveal_frozen_objects
from memleak.agent.steps import children, step_on
from memleak.agent.steps.program import MeasuredProgram
from memleak.agent.steps.seconds import Seconds
from memleak.capture.file import is_supervised
from memleak.capture.orders import Action, Order, take_order
from memleak.capture.records import Status, Stop
from memleak.system.garbage import collections_left_to_others
from memleak.system.threads import others_held


def visit(order_file: str) -> None:
    order = take_order(Path(order_file))
    with contextlib.ExitStack() as undoing:
        listener = Listener({Action.ATTACH: lambda order: _attach(order, listener, undoing)})
        listener.listen(order)
        with collections_left_to_others():
            undoing.close()


def _attach(order: Order, listener: Listener, undoing: contextlib.ExitStack) -> None:
    plan, folder = order.plan, order.folder
    assert plan is not None and folder is not None
    if not registry.is_installed():
        undoing.callback(registry.uninstall)
    if not children.is_armed():
        undoing.callback(restore_searches)
    for listeners in (step_on.on_return, workload_hooks.step_listeners):
        undoing.callback(listeners.clear)
    undoing.callback(children.inherited.close)
    reveal_frozen_objects()
    children.end_in_forks()
    capture = folder.new_capture(plan, Status(plan.draft))
    undoing.callback(capture.close)
    program = MeasuredProgram(capture, folder)
    undoing.callback(program.finish, Stop.INTERRUPTED)
    atexit.register(at_exit := lambda: program.after_main(unhandled_error(), is_last=True))
    undoing.callback(atexit.unregister, at_exit)
    with others_held():  # while the tensors that exist are taken up
        registry.cpu_probe()
    program.start(had_torch=True)
    seconds = Seconds(program.watcher)
    counting = [True]

    def tick() -> bool:
        if program.is_finished or program.watcher.fault or is_supervised(folder.path) is False:
            return False
        counting[0] = counting[0] and seconds.tick()
        return True

    listener.tick_with(tick, program.handlers)
