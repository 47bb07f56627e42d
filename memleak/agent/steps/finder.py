"""Finds the steps of a script among the calls of its modules and optimizers."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from memleak.agent.step_kinds import Priority, StepKind
from memleak.agent.steps.calls import Calls
from memleak.agent.steps.counts import CallCounts

_OPTIMIZER_STEPS = StepKind(Priority.OPTIMIZER, "optimizer steps")
_graph_task, _NO_TASK = torch._C._current_graph_task_id, -1  # of the backward pass that is running
_next_node = torch._C._autograd._get_sequence_nr


class ClassCalls(Calls):
    """Counts the forward calls of modules whose class has a given name."""

    def __init__(self, class_name: str, on_step: Callable[[], None]) -> None:
        super().__init__()

        def after_forward(module: torch.nn.Module) -> None:
            if class_name in (kind.__name__ for kind in type(module).__mro__):
                on_step()

        self.of_modules(after_forward, is_outermost_only=False)


class StepFinder(Calls):
    """Reports optimizer steps, at most one per forward pass, and the forward passes of the leading module."""

    def __init__(self, on_step: Callable[[StepKind], None], calls: CallCounts) -> None:
        super().__init__()
        self._on_step, self._calls = on_step, calls
        self._has_forward = self._has_had_forward = False
        self._nodes = _next_node()
        self._optimizer: weakref.ref[Any] | None = None  # that of the last step
        self._leader: weakref.ref[torch.nn.Module] | None = None
        self._kind = StepKind(Priority.FORWARD, "")
        self._leader_calls = 0
        self._rivals: Counter[int] = Counter()
        self._seen: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.of_modules(self._after_forward, self._take_usual_forward, is_outermost_only=True)
        self.of_optimizers(self._after_optimizer, self._take_usual_step)

    @property
    def leader(self) -> torch.nn.Module | None:
        return self._leader() if self._leader else None

    def _take_usual_forward(self, module: torch.nn.Module) -> bool:
        calls, leader = self._calls, self._leader
        if calls.now >= calls.repeated or self._rivals or not leader or leader() is not module:
            return False
        calls.now, self._leader_calls, self._has_forward = calls.now + 1, self._leader_calls + 1, True
        return True

    def _take_usual_step(self, optimizer: torch.optim.Optimizer) -> bool:
        calls, last = self._calls, self._optimizer
        if calls.now != calls.repeated or not (self._has_forward and last and last() is optimizer):
            return False
        if calls.lock.locked():
            return False
        with calls.lock:
            if is_taken := calls.repeat():
                calls.now, self._has_forward, self._nodes = 0, False, _next_node()
        return is_taken

    def _after_forward(self, module: torch.nn.Module) -> None:
        # In a backward pass it is recomputation, and a replica runs on one of DataParallel's threads.
        if _graph_task() == _NO_TASK and "_is_replica" not in vars(module):
            self._has_forward = True
            if self._leads(module):
                self._on_step(self._kind)

    def _leads(self, module: torch.nn.Module) -> bool:
        """A loop may call several modules, such as a model and a loss. Only one of them is counted."""
        leader = self.leader
        if leader is not module:
            label = f"forward calls of {type(module).__name__}"
            is_alike, is_new = label == self._kind.label, id(module) not in self._seen
            rival = id(
                module if is_alike else type(module)
            )  # layers that a loop calls in turn are many rivals
            self._seen[id(module)] = module
            self._rivals[rival] += 1
            # One that is built anew for each step takes over, even while a cycle keeps the last one alive.
            is_successor = is_alike and (leader is None or is_new)
            has_outrun = self._rivals[rival] > 2 * self._leader_calls + 2
            is_better = leader is not None and _has_parameters(module) and not _has_parameters(leader)
            is_worse = leader is not None and _has_parameters(leader) and not _has_parameters(module)
            if not (self._leader is None or is_successor or is_better or (has_outrun and not is_worse)):
                return False
            self._leader = weakref.ref(module)
            if not is_successor:
                self._kind = StepKind(Priority.FORWARD, label, self._kind.generation + 1)
                self._leader_calls = 0
        self._leader_calls += 1
        if self._rivals:
            self._rivals.clear()
        return True

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Compiled and functional code calls no module, but its forward pass makes autograd nodes."""
        is_in_backward = _graph_task() != _NO_TASK
        nodes = self._nodes if is_in_backward else _next_node()
        has_forward = self._has_forward or nodes != self._nodes
        self._has_had_forward |= has_forward
        self._has_forward, self._nodes = False, nodes
        last = self._optimizer() if self._optimizer else None
        # With no forward pass to go by, a step is over when the same optimizer comes round again.
        has_come_round = (last is None or last is optimizer) and (is_in_backward or not self._has_had_forward)
        if has_forward or has_come_round:
            if last is not optimizer:
                self._optimizer = weakref.ref(optimizer)
            self._on_step(_OPTIMIZER_STEPS)


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(torch.nn.Module.parameters(module), None) is not None
