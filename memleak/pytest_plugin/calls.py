"""Puts a measurement around the call of a test, whatever its style, and fails the test within that call."""

import asyncio
import contextlib
import functools
import inspect
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from memleak.model.documents import to_plain
from memleak.model.results import UNDECIDED, Result, decide
from memleak.pytest_plugin import RESULTS
from memleak.pytest_plugin.fixture import Probe
from memleak.pytest_plugin.markers import read_markers
from memleak.pytest_plugin.measured_test import MeasuredTest
from memleak.pytest_plugin.suite import suite_of
from memleak.render.text import describe
from memleak.system.errors import UsageError


@contextlib.contextmanager
def measured_call(item: pytest.Item) -> Iterator[None]:
    __tracebackhide__ = True
    problem = None
    try:
        options = read_markers(item, suite_of(item.config).settings)
        is_marked = options.repeats or options.inspects_checkpoints or options.measures_once
        test = MeasuredTest(item, options) if is_marked and isinstance(item, pytest.Function) else None
    except UsageError as error:
        problem = str(error)
    if problem:
        pytest.fail(f"memleak: {problem}", pytrace=False)
    probe = getattr(item, "funcargs", {}).get("memleak_probe")
    results: list[Result] = []
    try:
        with pytest.MonkeyPatch.context() as patches:
            if test and isinstance(item, pytest.Function):
                _intercept(item, test, patches)
            yield
        # unittest keeps a failure or a skip to itself until the report is made.
        if is_marked and not getattr(item, "_excinfo", None):
            results.append(test.result() if test and test.has_run else _unmeasured(item))
        # Nobody asked for this very test to be repeated, so without a finding it keeps its outcome.
        is_excused = options.is_suite_wide and not (options.measures_once or options.inspects_checkpoints)
        failures = [result for result in results if result.findings or not (result.ok or is_excused)]
    finally:
        _attach(item, results + (probe.results if isinstance(probe, Probe) else []))
    failures += probe.against_baseline if isinstance(probe, Probe) else []
    if failures:
        pytest.fail("\n\n".join(map(describe, failures)), pytrace=False)


def _unmeasured(item: pytest.Item) -> Result:
    if not isinstance(item, pytest.Function):
        cause = "it is not a Python function"
    elif "benchmark" in item.fixturenames:
        cause = "it never called the benchmark fixture"
    else:
        cause = "another plugin ran it without calling its function"
    return decide(Result(item.nodeid, UNDECIDED), doubt=f"The test could not be measured: {cause}.")


def _attach(item: pytest.Item, results: list[Result]) -> None:
    setattr(item, RESULTS, to_plain(results))
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    for number, result in enumerate(results, start=1):
        rates = {f"{f.resource}_per_step": f.per_step for f in result.findings if f.per_step is not None}
        figures = {"verdict": result.verdict, "device": result.device, "steps": result.steps}
        if result.emulated:
            figures |= {"emulated": True, "gpu": result.gpu, "values": result.values}
        figures = to_plain(figures | result.metrics | rates)
        prefix = "memleak_" if number == 1 else f"memleak_{number}_"
        item.user_properties += [(prefix + name, value) for name, value in figures.items()]
        if hasattr(benchmark, "extra_info"):
            benchmark.extra_info |= {prefix + name: value for name, value in figures.items()}  # type: ignore[union-attr]


def _intercept(item: pytest.Function, test: MeasuredTest, patches: pytest.MonkeyPatch) -> None:
    benchmark = item.funcargs.get("benchmark")
    if hasattr(benchmark, "pedantic") and (test.options.repeats or test.options.measures_once):
        _intercept_benchmark(benchmark, test)
        return
    is_async = inspect.iscoroutinefunction(item.obj)
    measured = _measured_async(item.obj, test) if is_async else _measured(item.obj, test)
    if isinstance(item.instance, unittest.TestCase) and is_async:  # these are looked up on the instance
        patches.setattr(item.instance, item.name, measured)
    patches.setattr(item, "obj", measured)


def _like(body: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    functools.update_wrapper(wrapper, body)
    if inspect.ismethod(body):  # pytest takes the test's instance from here
        vars(wrapper)["__self__"] = body.__self__
    return wrapper


def _measured(body: Callable[..., Any], test: MeasuredTest) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call, value = functools.partial(body, *args, **kwargs), None
        with test.attempts(call) as attempts:
            for attempt in attempts:
                value = None  # the last run's result must not count towards this run's peak
                with attempt:
                    value = call()
                if inspect.isawaitable(value):  # a plugin will run it later, out of our sight
                    test.has_run = False
                    break
        return value

    return _like(body, run)


def _measured_async(body: Callable[..., Any], test: MeasuredTest) -> Callable[..., Any]:
    async def run(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        call = functools.partial(body, *args, **kwargs)
        with test.attempts(call) as attempts:
            for attempt in attempts:
                with attempt:
                    await call()
                with contextlib.suppress(RuntimeError):  # the loop is not asyncio's
                    asyncio.get_running_loop()
                    await asyncio.sleep(0)  # lets it drop finished tasks and cancelled timers

    return _like(body, run)


def _intercept_benchmark(benchmark: Any, test: MeasuredTest) -> None:
    """Memory gets a pass of its own, before calibration can multiply a leak."""

    class Measured(type(benchmark)):  # type: ignore[misc]
        def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
            def one_round() -> None:  # a result that outlived its step would hide the next step's peak
                function(*args, **kwargs)

            _measured(one_round, test)()
            return super().__call__(function, *args, **kwargs)

        def pedantic(
            self, target: Any, args: Any = (), kwargs: Any = None, setup: Any = None, *rest: Any, **more: Any
        ) -> Any:
            def one_round() -> None:
                round_args, round_kwargs = (setup and setup()) or (args, kwargs or {})
                target(*round_args, **round_kwargs)
                if teardown := more.get("teardown"):
                    teardown(*round_args, **round_kwargs)

            _measured(one_round, test)()
            return super().pedantic(target, args, kwargs, setup, *rest, **more)

    benchmark.__class__ = Measured
