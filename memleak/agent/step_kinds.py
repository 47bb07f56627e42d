"""What can count as a step. Nothing here imports torch."""

import enum
import sys
from typing import Any, NamedTuple


class Priority(enum.IntEnum):
    """From the lowest. The first three are for children that run no model."""

    PAUSE = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()
    SECOND = enum.auto()
    FORWARD = enum.auto()
    GENERATION = enum.auto()
    REQUEST = enum.auto()
    OPTIMIZER = enum.auto()
    BY_HAND = enum.auto()
    CHOSEN = enum.auto()


class StepKind(NamedTuple):
    """What is counted. The count starts again when a kind of higher priority turns up."""

    priority: Priority
    label: str
    generation: int = 0


def optimizer_classes(kind: Any = None) -> list[Any]:
    kind = kind or sys.modules["torch"].optim.Optimizer
    return [kind, *(below for child in kind.__subclasses__() for below in optimizer_classes(child))]


def has_optimizer() -> bool:
    """torch hooks the `step` of each optimizer class when it is first instantiated."""
    return any(getattr(kind.step, "hooked", False) for kind in optimizer_classes())
