"""What a peak is made of: plain frozen data, whose field names are those of the JSON form."""

from dataclasses import dataclass, field
from typing import Literal

from memleak.model.site import Site

CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "temporaries", "workspaces", "other")
# Each is the highest level of one category, whenever in a step that comes. A cause stands before its effects.
CATEGORY_METRICS = {
    "parameter_bytes": "parameters",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer",
    "activation_bytes": "activations",
    "other_bytes": "other",
}
HOST_PEAK = "host_peak_bytes"
REST = "(rest)"  # the name of the last row, with which the rows sum to the peak
Moment = Literal["peak", "setup", "out-of-memory", "after-out-of-memory"]


@dataclass(frozen=True)
class ModuleBytes:
    """A module's own bytes, without those of its children. Repeated layers share a row."""

    name: str
    bytes: int


@dataclass(frozen=True)
class Part:
    """The bytes of one category, module and line. Two breakdowns are compared by these."""

    category: str
    module: str
    site: Site


@dataclass(frozen=True)
class Level:
    """What a metric's bytes are made of, at the moment when they are highest."""

    metric: str
    bytes: int
    parts: list[Part]


@dataclass(frozen=True)
class Advice:
    kind: str
    message: str
    saves_bytes: int  # an estimate, which allows for the peak's moving elsewhere in the step
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Timeline:
    """The step of the peak. Its points are evenly spaced in allocations and frees, and not in time."""

    categories: dict[str, list[int]]
    phases: list[str]
    peak: int  # the index of a point


@dataclass(frozen=True)
class Breakdown:
    """The tensor bytes that were alive at a peak. Categories, modules and sites each sum to `bytes`."""

    bytes: int
    phase: str  # forward, backward, optimizer, save or other
    categories: dict[str, int]
    modules: list[ModuleBytes]
    sites: list[Site]
    moment: Moment = "peak"
    parts: list[Part] = field(default_factory=list, repr=False)
    reserved: dict[str, int] = field(default_factory=dict)  # the parts of what CUDA's allocator held
    refused_bytes: int | None = None  # the request that ran out of memory
    advice: list[Advice] = field(default_factory=list)
    timeline: Timeline | None = field(default=None, repr=False)
