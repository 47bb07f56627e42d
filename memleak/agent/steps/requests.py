"""Finds the steps of a server or a worker: the requests that it answers, or its calls of `generate`."""

import contextlib
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from memleak.agent.diagnosis.walk import in_flight
from memleak.agent.probes import registry
from memleak.agent.step_kinds import Priority, StepKind
from memleak.workload import is_being_compiled

_REQUESTS = StepKind(Priority.REQUEST, "requests")
_GENERATIONS = StepKind(Priority.GENERATION, "calls of generate()")
# The methods that span one, by module. Frameworks such as FastAPI, Flask and Django run inside these.
_SPANS = {
    "http.server": ("BaseHTTPRequestHandler", "handle_one_request", _REQUESTS),
    "wsgiref.handlers": ("BaseHandler", "run", _REQUESTS),
    "uvicorn.protocols.http.h11_impl": ("RequestResponseCycle", "run_asgi", _REQUESTS),
    "uvicorn.protocols.http.httptools_impl": ("RequestResponseCycle", "run_asgi", _REQUESTS),
    "gunicorn.workers.sync": ("SyncWorker", "handle_request", _REQUESTS),
    "gunicorn.workers.gthread": ("ThreadWorker", "handle_request", _REQUESTS),
    "aiohttp.web_protocol": ("RequestHandler", "_handle_request", _REQUESTS),
    "tornado.web": ("RequestHandler", "_execute", _REQUESTS),
    "transformers.generation.utils": ("GenerationMixin", "generate", _GENERATIONS),
}
_FEWEST = 5  # in a row, with no forward call outside them. A job that only shows its progress has others


class Requests(contextlib.ExitStack):
    """Reports those in which a tensor was allocated, so a health check is no step. Closing it undoes all."""

    def __init__(self, count: Callable[[StepKind, int], None], *, waits_for_imports: bool) -> None:
        """`count` is also told how many came before, which it has not heard of."""
        super().__init__()
        self._count, self._is_open = count, True
        self._live = self._forwards = 0
        self._served: Counter[StepKind] = Counter()
        self._counted: set[StepKind] = set()
        self._inside: set[tuple[StepKind, int]] = set()  # with the thread
        self._wrappers: set[object] = set()
        self.callback(setattr, self, "_is_open", False)
        for name in _SPANS:
            if waits_for_imports:
                wrapt.register_post_import_hook(self._wrap_in, name)
            elif name in sys.modules:
                self._wrap_in(sys.modules[name])

    @property
    def may_take_over(self) -> bool:
        """Whether the latest forward calls were those of requests."""
        return self._is_open and bool(self._live or self._served)

    def after_forward(self) -> None:
        self._forwards += 1
        if not self._live:
            self._served.clear()

    def meet_model(self, model: object) -> None:
        """Count the calls of its `generate`, whoever wrote that."""
        owner = next((kind for kind in type(model).__mro__ if "generate" in vars(kind)), None)
        self._wrap(owner, "generate", _GENERATIONS)

    def _wrap_in(self, module: ModuleType) -> None:
        owner, name, kind = _SPANS[module.__name__]
        self._wrap(getattr(module, owner, None), name, kind)

    def _wrap(self, owner: type | None, name: str, kind: StepKind) -> None:
        original = vars(owner).get(name) if owner and self._is_open else None
        if not inspect.isfunction(original) or original in self._wrappers:
            return
        inner = inspect.unwrap(original)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            return  # its work comes after it has returned
        wrap = self._asynchronous if inspect.iscoroutinefunction(original) else self._synchronous
        self._wrappers.add(wrapper := functools.wraps(original)(wrap(original, kind)))
        setattr(owner, name, wrapper)
        self.callback(lambda: setattr(owner, name, original) if vars(owner)[name] is wrapper else None)

    def _synchronous(self, original: Callable[..., Any], kind: StepKind) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_being_compiled() or (key := (kind, threading.get_ident())) in self._inside:
                return original(*args, **kwargs)
            start, result, is_served = self._work(), None, False
            try:
                self._inside.add(key)
                self._live += 1
                result = original(*args, **kwargs)
                # http.server calls it once more, to find that the client has gone.
                is_served = not args or bool(getattr(args[0], "__dict__", {}).get("raw_requestline", True))
                return result
            except Exception:  # one that fails can leak too
                is_served = True
                raise
            finally:
                self._live -= 1
                self._inside.discard(key)
                if is_served:
                    self._after(kind, start, result)

        return call

    def _asynchronous(self, original: Callable[..., Any], kind: StepKind) -> Callable[..., Any]:
        async def call(*args: Any, **kwargs: Any) -> Any:
            start, result, is_served = self._work(), None, True
            try:
                self._live += 1
                return (result := await original(*args, **kwargs))
            except (KeyboardInterrupt, SystemExit, GeneratorExit):  # one that fails or is cancelled counts
                is_served = False
                raise
            finally:
                self._live -= 1
                if is_served:
                    self._after(kind, start, result)

        return call

    def _work(self) -> int:
        return self._forwards + registry.allocations() if self._is_open else 0

    def _after(self, kind: StepKind, start: int, result: object) -> None:
        if not self._is_open or self._work() == start:
            return
        self._served[kind] += 1
        is_counted = kind in self._counted
        if is_counted or self._served[kind] >= _FEWEST:
            self._counted.add(kind)
            in_flight.append(result)
            try:
                self._count(kind, 0 if is_counted else _FEWEST - 1)
            finally:
                in_flight.pop()
