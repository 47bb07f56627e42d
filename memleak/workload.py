"""What a workload itself calls: `scenario`, `record` and `step`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat, TypeVar, overload

from memleak.model.results import BUILT_IN_METRICS, KINDS, RESOURCES, RETAINED
from memleak.settings import Settings
from memleak.system.errors import UsageError, suggest

F = TypeVar("F", bound=Callable[..., Any])
MARK = "_memleak_scenario"

# Whoever is measuring listens here. With no listener, `record` and `step` do nothing.
recorders: list[Callable[[str, float], None]] = []
step_listeners: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Mark:
    """What `scenario` attaches to a function."""

    expect: list[str] = field(default_factory=list)
    steps: int | None = None
    ranks: int | None = None
    limits: dict[str, float] = field(default_factory=dict)
    tolerate: dict[str, float] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    needs_device: bool = False
    requires: list[str] = field(default_factory=list)
    strict: bool | None = None


@overload
def scenario(function: F, /) -> F: ...
@overload
def scenario(
    *,
    expect: Sequence[str] = (),
    steps: int | None = None,
    ranks: int | None = None,
    limits: Mapping[str, float | str] | None = None,
    tolerate: Mapping[str, float | str] | None = None,
    ignore: Sequence[str] = (),
    needs_device: bool = False,
    requires: Sequence[str] = (),
    strict: bool | None = None,
) -> Callable[[F], F]: ...
def scenario(
    function: F | None = None,
    /,
    *,
    expect: Sequence[str] = (),
    steps: int | None = None,
    ranks: int | None = None,
    limits: Mapping[str, float | str] | None = None,
    tolerate: Mapping[str, float | str] | None = None,
    ignore: Sequence[str] = (),
    needs_device: bool = False,
    requires: Sequence[str] = (),
    strict: bool | None = None,
) -> F | Callable[[F], F]:
    """Mark a workload for discovery. The function itself is not changed.

    Args:
        expect: The findings that it must produce and no others, such as `"limit:gradient_error"`.
        steps: Run exactly this many measured steps.
        ranks: Run it on this many ranks.
        limits: Metric name to highest value.
        tolerate: Resource to the growth per step that is accepted.
        ignore: Allocation sites whose growth is only noted, such as `"vendor/cache.py:31"`.
        needs_device: It needs a device other than the host: CUDA when present, and `sim` otherwise.
        requires: pip requirements, such as `"deepspeed==0.9.1"`. It is skipped while one is not met.
        strict: Fail on plain Python data that grows at any rate.
    """
    checked = Settings().updated(steps=steps, ranks=ranks, limits=limits, strict=strict)
    checked = checked.updated(tolerate=tolerate, ignore=ignore)
    expected = [_checked_expectation(item) for item in _as_list(expect)]
    mark = Mark(expected, steps, ranks, needs_device=needs_device, requires=_as_list(requires), strict=strict)
    mark = replace(mark, limits=checked.limits, tolerate=checked.tolerate, ignore=checked.ignore)

    def attach(target: F) -> F:
        if not callable(target):
            raise UsageError(f"scenario() takes keyword arguments only, but was given {target!r}.")
        setattr(target, MARK, mark)
        return target

    return attach if function is None else attach(function)


def _as_list(items: Sequence[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


def _checked_expectation(expectation: str) -> str:
    kind, _, detail = expectation.partition(":")
    if kind not in KINDS:
        raise UsageError(f"Unknown finding {kind!r} in expect. {suggest(kind, KINDS)}")
    if kind == "growth" and detail and detail not in RESOURCES:
        raise UsageError(f"Unknown resource {detail!r} in expect. {suggest(detail, RESOURCES)}")
    return expectation


def record(name: str, value: SupportsFloat) -> None:
    """Add a metric from inside a step. The highest value after warm-up counts, and NaN fails."""
    if name in BUILT_IN_METRICS and name != RETAINED:  # which an earlier release left free
        raise UsageError(f"memleak measures {name!r} itself. Record yours under another name.")
    if recorders:
        recorders[-1](name, float(value.detach() if hasattr(value, "detach") else value))


def step() -> None:
    """Mark the end of a step under `memleak watch`. Anywhere else, do nothing."""
    if step_listeners and not is_being_compiled():
        for listener in step_listeners:
            listener()


def is_being_compiled() -> bool:
    """Say whether torch.compile is tracing the caller. It must not get to see memleak's own work."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()
