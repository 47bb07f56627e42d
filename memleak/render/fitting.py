"""Shortens Markdown to what GitHub takes. It drops a longer step summary whole."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

# GitHub's limit is 1 MiB. The rest is for what the step writes before and after.
MAX_BYTES = 1_000_000
T = TypeVar("T")


def size_of(blocks: Iterable[str]) -> int:
    return sum(len(block.encode("utf-8", "backslashreplace")) + 2 for block in blocks)


def leading(items: Sequence[T], render: Callable[[Sequence[T]], list[str]], room: int) -> Sequence[T]:
    """Return as many of the first items as can be rendered in `room` bytes."""
    low, high = 0, len(items)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if size_of(render(items[:middle])) <= room else (low, middle - 1)
    return items[:low]


def clipped(text: str, room: int) -> str:
    """Return the start and the end of a text, since a traceback has its cause last."""
    data = text.encode("utf-8", "backslashreplace")
    if len(data) <= room:
        return text
    return (data[: room // 2] + b"\n[...]\n" + data[-room // 2 :]).decode(errors="ignore")
