"""Reports the returns of modules and optimizer steps, and leaves nothing on any of them."""

import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from memleak.agent.diagnosis.walk import in_flight
from memleak.agent.step_kinds import optimizer_classes
from memleak.system.native.cache import declare, load_library
from memleak.system.native.compiler import BuildError

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
# An optimizer passes through one of these before its first step, even if it was unpickled.
_INTRODUCTIONS = (Optimizer.add_param_group, Optimizer.zero_grad, Optimizer.__setstate__)
_ShortWay = Callable[[Any], bool]  # says whether it has dealt with a return, in place of the listener


@functools.cache
def _library() -> Any:
    try:
        library = load_library(Path(__file__).with_suffix(".cpp"), list)
    except BuildError:
        return None
    declare(library, ["shield_with"], ctypes.py_object)
    declare(library, ["observe_calls"], ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)
    library.memleak_shield_with(set_eval_frame)
    return library


def _telling(listener: Callable[[Any], None], short_way: _ShortWay | None) -> Callable[..., None]:
    is_compiling, is_jit_tracing = torch.compiler.is_compiling, torch._C._is_tracing
    tracing_context = torch._guards.TracingContext.try_get

    short_way = short_way if _library() else None  # or torch.compile would see it

    def tell(result: object, owner: object, *arguments: object) -> None:
        if short_way and short_way(owner):
            return
        if not (is_compiling() or is_jit_tracing() or tracing_context()):  # or it is being made a graph
            in_flight.append((result, arguments))
            try:
                listener(owner)
            finally:
                in_flight.pop()

    return tell


class Calls(contextlib.ExitStack):
    """Reports until it is closed. Without a C++ compiler it has to use a wrapper and a hook of torch's."""

    def _observe(
        self, function: object, tell: Callable[..., None], *, is_outermost_only: bool = False
    ) -> None:
        if inspect.isfunction(function):
            _library().memleak_observe_calls(function, id(tell), is_outermost_only)
            self.callback(_library().memleak_observe_calls, function, None, False)

    def of_method(self, function: object, listener: Callable[[Any], None]) -> None:
        """Report the owner of a special method, such as `__init__`. Without a compiler nothing is."""
        if _library():
            self._observe(function, _telling(listener, None))

    def of_modules(
        self,
        listener: Callable[[Module], None],
        short_way: _ShortWay | None = None,
        *,
        is_outermost_only: bool,
    ) -> None:
        tell, original, inside = _telling(listener, short_way), Module.__call__, set[int]()
        if _library():
            self._observe(Module._wrapped_call_impl, tell, is_outermost_only=is_outermost_only)
            return

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (thread := threading.get_ident()) in inside:
                return original(module, *args, **kwargs)
            inside.update([thread] * is_outermost_only)
            try:
                result = original(module, *args, **kwargs)
            finally:
                inside.discard(thread)
            tell(result, module, *args, *kwargs.values())
            return result

        Module.__call__ = call  # type: ignore[method-assign]
        self.callback(setattr, Module, "__call__", original)

    def of_optimizers(self, listener: Callable[[Optimizer], None], short_way: _ShortWay) -> None:
        tell, known = _telling(listener, short_way), set[int]()
        if not _library():  # the hook is only switched off, since torch may be in its loop over the hooks
            self.callback(known.add, 0)
            register_optimizer_step_post_hook(lambda optimizer, *_: None if known else tell(None, optimizer))
            return

        # torch puts a wrapper around each class's `step`, and that calls the original from C.
        def meet(kind: type[Optimizer]) -> None:
            step = kind.step
            while getattr(step, "hooked", False):
                step = step.__wrapped__  # type: ignore[attr-defined]
            if step is not kind.step and id(step) not in known:
                known.add(id(step))
                self._observe(step, tell)

        def introduce(_: object, optimizer: Optimizer, *rest: object) -> None:
            if (step := type(optimizer).step) not in met:
                met.add(step)
                meet(type(optimizer))

        met = set[object]()
        for function in _INTRODUCTIONS:
            self._observe(inspect.unwrap(function), introduce)
        for kind in optimizer_classes():
            meet(kind)
