"""Reads `--vary NAME=LOW..HIGH[:STEP]`."""

import re
from dataclasses import dataclass

from memleak.system.errors import UsageError

_NUMBER = r"\s*(\d{1,15})\s*"


@dataclass(frozen=True)
class Span:
    """A parameter, and the values that it may take."""

    name: str
    values: range

    @property
    def placeholder(self) -> str:
        """What stands for the value in a script's arguments."""
        return f"{{{self.name}}}"

    def at(self, value: int) -> str:
        return f"{self.name}={value}"


def parse_span(text: str) -> Span:
    match = re.fullmatch(rf"([^\W\d][\w-]*)={_NUMBER}\.\.{_NUMBER}(?::{_NUMBER})?", text.strip())
    if not match:
        form = "NAME=LOW..HIGH or NAME=LOW..HIGH:STEP in whole numbers, such as batch_size=1..512"
        raise UsageError(f"--vary takes {form}, not {text!r}.")
    low, high, step = int(match[2]), int(match[3]), int(match[4] or 1)
    if low > high:
        raise UsageError(f"--vary {text} is an empty range: {low} is above {high}.")
    if not step:
        raise UsageError(f"--vary {text} has a step of 0. It must be 1 or more.")
    return Span(match[1], range(low, high + 1, step))
