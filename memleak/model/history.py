"""Memory against the clock: plain frozen data, whose field names are those of the JSON form."""

from dataclasses import dataclass
from typing import Literal, get_args

MarkKind = Literal["evaluation", "save", "epoch"]
MARKS: tuple[MarkKind, ...] = get_args(MarkKind)


@dataclass(frozen=True)
class Track:
    """One counter of one process. Each value is the highest that was seen since the one before."""

    process: str
    name: Literal["resident", "tensor"]
    device: str
    seconds: list[float]
    values: list[int]


@dataclass(frozen=True)
class Mark:
    kind: MarkKind
    seconds: float


@dataclass(frozen=True)
class History:
    started: float  # Unix time, from which the seconds count
    seconds: float
    tracks: list[Track]
    marks: list[Mark]
