"""What can count as a step."""

import enum
from typing import NamedTuple

# From the lowest. The first three are for children that run no model.
Priority = enum.IntEnum("Priority", ["PAUSE", "SEND", "RECEIVE", "FORWARD", "OPTIMIZER", "BY_HAND", "CHOSEN"])


class StepKind(NamedTuple):
    """What is counted. The count starts again when a kind of higher priority turns up."""

    priority: Priority
    label: str
    generation: int = 0
