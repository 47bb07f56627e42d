"""A line of the user's code."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """A line, and how much of the growth or the peak it allocated."""

    file: str
    line: int
    bytes: int  # a count for descriptors, threads and processes
    function: str = ""
    source: str = ""
    via: str = ""  # the library frame below it that made the allocation, if any


def share_a_line(some: Sequence[Site], others: Sequence[Site]) -> bool:
    return bool({(site.file, site.line) for site in some} & {(site.file, site.line) for site in others})
