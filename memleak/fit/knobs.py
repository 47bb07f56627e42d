"""Reads `--vary NAME=LOW..HIGH[:STEP]` and `--vary NAME=A,B,C`."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from memleak.system.errors import UsageError

MOST_COMBINATIONS = 64
_NUMBER = r"\s*(\d{1,15})\s*"
Choices = tuple[tuple[str, str | int], ...]  # a value for each of some names


@dataclass(frozen=True)
class Span:
    """A parameter, and the values among which the largest that fits is sought."""

    name: str
    values: range

    def at(self, value: int) -> str:
        return f"{self.name}={value}"


@dataclass(frozen=True)
class Knobs:
    """The last range is searched, for each combination of the other knobs."""

    names: list[str]
    span: Span | None
    combinations: list[Choices]


def describe(choices: Choices) -> str:
    return " ".join(f"{name}={value}" for name, value in choices)


def parse_knobs(texts: Sequence[str]) -> Knobs:
    knobs: dict[str, Sequence[str | int]] = {}
    for name, values in map(_parse, texts):
        if knobs.setdefault(name, values) is not values:
            raise UsageError(f"--vary {name} is given twice.")
    spans = [Span(name, values) for name, values in knobs.items() if isinstance(values, range)]
    others = {name: values for name, values in knobs.items() if not spans or name != spans[-1].name}
    if (count := math.prod(map(len, others.values()))) > MOST_COMBINATIONS:
        problem = f"The values of {' and '.join(others)} make {count:,} combinations"
        advice = (
            "Only the last range is searched, so list a few values for the others, as in length=512,2048."
        )
        raise UsageError(f"{problem}, and the most is {MOST_COMBINATIONS}. {advice}")
    combinations = [tuple(zip(others, values, strict=True)) for values in itertools.product(*others.values())]
    return Knobs([*knobs], spans[-1] if spans else None, combinations)


def _parse(text: str) -> tuple[str, Sequence[str | int]]:
    name, _, rest = (part.strip() for part in text.partition("="))
    span = re.fullmatch(rf"{_NUMBER}\.\.{_NUMBER}(?::{_NUMBER})?", rest)
    items = [item.strip() for item in rest.split(",")]
    is_list = len(items) > 1 and all(items) and not re.search(r"\d\s*\.\.", rest)
    if not (re.fullmatch(r"[^\W\d][\w-]*", name) and (span or is_list)):
        form = "NAME=LOW..HIGH or NAME=LOW..HIGH:STEP in whole numbers, such as batch_size=1..512"
        raise UsageError(f"--vary takes {form}, or a list such as dtype=bf16,fp32, not {text!r}.")
    if not span:
        return name, [
            int(one) if re.fullmatch(r"0|-?[1-9][0-9]{0,14}", one) else one for one in dict.fromkeys(items)
        ]
    low, high, step = int(span[1]), int(span[2]), int(span[3] or 1)
    if low > high:
        raise UsageError(f"--vary {text} is an empty range: {low} is above {high}.")
    if not step:
        raise UsageError(f"--vary {text} has a step of 0. It must be 1 or more.")
    return name, range(low, high + 1, step)
