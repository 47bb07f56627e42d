"""Finds the steps of a script through torch's global hooks."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from memleak.watch.kinds import Priority, StepKind

_OPTIMIZER_STEPS = StepKind(Priority.OPTIMIZER, "optimizer steps")


def has_optimizer(kind: Any = torch.optim.Optimizer) -> bool:
    """torch hooks the `step` of each optimizer class when it is first instantiated."""
    return getattr(kind.step, "hooked", False) or any(map(has_optimizer, kind.__subclasses__()))


class ClassCalls:
    """Counts the forward calls of modules whose class has a given name."""

    def __init__(self, class_name: str, on_step: Callable[[], None]) -> None:
        def after_forward(module: torch.nn.Module, *_: object) -> None:
            if not torch.compiler.is_compiling() and class_name in (k.__name__ for k in type(module).__mro__):
                on_step()

        self.close = register_module_forward_hook(after_forward).remove


class StepFinder:
    """Reports optimizer steps, at most one per forward pass, and the forward passes of the leading module.

    A global hook slows every module call, so the forward hook takes itself off at the outermost module.
    """

    def __init__(self, on_step: Callable[[StepKind], None]) -> None:
        self._on_step = on_step
        self._has_forward = self._has_had_forward = False
        self._first_optimizer: weakref.ref[Any] | None = None
        self._leader: weakref.ref[torch.nn.Module] | None = None
        self._kind = StepKind(Priority.FORWARD, "")
        self._leader_calls = 0
        self._rivals: Counter[int] = Counter()
        self._before: RemovableHandle | None = None
        self._after: RemovableHandle | None = None
        # The hook is gone again before a compiled module's own frames run.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        register_optimizer_step_post_hook(_disable_dynamo(lambda *args: self._after_optimizer(*args)))
        self._is_closed = False
        self._arm()

    def close(self) -> None:
        self._is_closed = True
        for handle in filter(None, [self._before, self._after]):
            handle.remove()

    def _arm(self) -> None:
        if self._before is None and not self._is_closed:
            self._before = register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, module: torch.nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling():  # the compiler replays this assignment on every call
            self._has_forward = True
            return
        if torch._C._current_graph_task_id() != -1 or self._before is None:  # recomputation during backward
            return
        self._has_forward = True
        self._before.remove()
        self._before = None
        self._after = torch.nn.Module.register_forward_hook(module, self._after_forward, always_call=True)

    def _after_forward(self, module: torch.nn.Module, *_: object) -> None:
        if self._after is None or torch.compiler.is_compiling():
            return
        self._after.remove()
        self._after = None
        self._arm()
        if self._leads(module):
            self._on_step(self._kind)

    def _leads(self, module: torch.nn.Module) -> bool:
        """A loop may call several modules, such as a model and a loss. Only one of them is counted."""
        leader = self._leader() if self._leader else None
        label = f"forward calls of {type(module).__name__}"
        if leader is not module:
            self._rivals[id(type(module))] += 1
            is_successor = leader is None and label == self._kind.label
            has_outrun = self._rivals[id(type(module))] > 2 * self._leader_calls + 2
            is_better = leader is not None and _has_parameters(module) and not _has_parameters(leader)
            is_worse = leader is not None and _has_parameters(leader) and not _has_parameters(module)
            if not (self._leader is None or is_successor or is_better or (has_outrun and not is_worse)):
                return False
            self._leader = weakref.ref(module)
            if not is_successor:
                self._kind = StepKind(Priority.FORWARD, label, self._kind.generation + 1)
                self._leader_calls = 0
        self._leader_calls += 1
        self._rivals.clear()
        return True

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_closed:  # not removed, since it may be closed from inside torch's loop over the hooks
            return
        self._has_had_forward |= self._has_forward
        if self._first_optimizer is None or self._first_optimizer() is None:
            self._first_optimizer = weakref.ref(optimizer)
        # Code without modules has no forward calls to go by.
        is_step = self._has_forward if self._has_had_forward else self._first_optimizer() is optimizer
        self._has_forward = False
        self._arm()
        if is_step:
            self._on_step(_OPTIMIZER_STEPS)


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(torch.nn.Module.parameters(module), None) is not None
