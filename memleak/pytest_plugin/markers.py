"""Reads and validates the markers on a test."""

from dataclasses import dataclass, field
from typing import Any

import pytest

from memleak.model.units import parse_size
from memleak.pytest_plugin import option
from memleak.settings import Settings
from memleak.system.errors import UsageError, suggest

_ARGUMENTS = {
    "memleak": ("steps", "device", "limits", "warmup", "max_time", "tolerate", "ignore", "strict"),
    "memleak_freed": ("limit", "device"),
    "memleak_peak": ("limit", "device"),
    "memleak_checkpoint": ("max_waste_share", "max_waste_bytes", "limits"),
}


@dataclass
class MarkerOptions:
    """What the markers on one test ask for."""

    settings: Settings
    repeats: bool = False
    is_suite_wide: bool = False  # it repeats only because of --memleak-all
    peak_limit: float | None = None
    retained_limit: float | None = None
    inspects_checkpoints: bool = False
    own_limits: list[str] = field(default_factory=list)

    @property
    def measures_once(self) -> bool:
        return self.peak_limit is not None or self.retained_limit is not None


def _marks_by_level(item: pytest.Item) -> list[list[pytest.Mark]]:
    """Return the marks of the module, the class, the function and the parameter, in that order."""
    of_parameter = list(getattr(getattr(item, "callspec", None), "marks", ()))
    taken = set(map(id, of_parameter))
    levels = [[mark for mark in node.own_markers if id(mark) not in taken] for node in item.listchain()]
    return [[mark for mark in level if mark.name in _ARGUMENTS] for level in [*levels, of_parameter]]


def _arguments(mark: pytest.Mark) -> dict[str, Any]:
    arguments, known = dict(mark.kwargs), _ARGUMENTS[mark.name]
    if mark.name == "memleak_peak":
        if len(mark.args) + ("limit" in arguments) != 1:
            raise UsageError('memleak_peak takes one limit, as in memleak_peak("64 MiB").')
        arguments["limit"] = parse_size(arguments.get("limit", *mark.args))
    elif mark.args:
        raise UsageError(f"{mark.name} takes keyword arguments only: {', '.join(known)}.")
    for name in arguments:
        if name not in known:
            raise UsageError(f"{mark.name} has no argument {name!r}. {suggest(name, known)}")
    return arguments


def read_markers(item: pytest.Item, settings: Settings) -> MarkerOptions:
    """Nearer markers win. Of two peak limits side by side, the lower counts."""
    options = MarkerOptions(settings)
    for level in _marks_by_level(item):
        peaks = []
        for mark in level:
            arguments = _arguments(mark)
            if mark.name == "memleak_peak":
                peaks.append(arguments.pop("limit"))
            elif mark.name == "memleak_freed":
                options.retained_limit = parse_size(arguments.pop("limit", 0))
            options.settings = options.settings.updated(**arguments)
            options.own_limits += arguments.get("limits") or ()
            options.repeats |= mark.name == "memleak"
            options.inspects_checkpoints |= mark.name == "memleak_checkpoint"
        options.peak_limit = min(peaks, default=options.peak_limit)
    measures_itself = "memleak_probe" in getattr(item, "fixturenames", ())
    if option(item.config, "all") and not options.repeats and not measures_itself:
        options.repeats = options.is_suite_wide = True
    return options
