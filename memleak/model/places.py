"""From stacks to the user's lines."""

import fnmatch
import linecache
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from memleak.model.site import Site
from memleak.system.notebook import cell_name
from memleak.system.stacks import BACKWARD, Frame, Stack, is_generated, is_user_file, without_harness

MAX_SITES = 20

_STARTING_FOLDER = os.path.join(os.getcwd(), "")  # a workload may change folder


def shown_path(file: str) -> str:
    return cell_name(file) or file.removeprefix(_STARTING_FOLDER)


class Place(NamedTuple):
    """The frame that a stack is blamed on."""

    frame: Frame | None
    is_ignored: bool


class Places:
    """Groups stacks by the innermost frame in the user's own code."""

    def __init__(self, ignore: Sequence[str] = (), *, read_source: bool = True) -> None:
        self._ignore = ignore
        self._read_source = read_source
        self._places: dict[Stack, Place] = {}
        self._via: dict[Place, str] = {}

    def of(self, stack: Stack) -> Place:
        if stack not in self._places:
            frames = without_harness(stack)
            real = [index for index, frame in enumerate(frames) if frame[0] != BACKWARD]
            depth = next((i for i in real if is_user_file(frames[i][0])), real[0] if real else None)
            place = Place(None, False)
            if depth is not None:
                is_ignored = any(_matches(pattern, frames, depth) for pattern in self._ignore)
                place = Place(frames[depth], is_ignored)
                self._via.setdefault(place, _describe_library_frame(frames[0]) if depth else "")
            self._places[stack] = place
        return self._places[stack]

    def prefer(self, stack: Stack) -> None:
        """One line can lead to many library frames. Show this stack's."""
        self._via.pop(self.of(stack), None)
        del self._places[stack]
        self.of(stack)

    def group(self, by_stack: Mapping[Stack, int]) -> Counter[Place]:
        totals: Counter[Place] = Counter()
        for stack, size in by_stack.items():
            totals[self.of(stack)] += size
        return totals

    def sites(self, sizes: Mapping[Place, int], *, ignored: bool | None = None) -> list[Site]:
        """Return the sites, largest first. `ignored` picks those that are, or are not."""
        sites: list[Site] = []
        for place, size in sorted(sizes.items(), key=lambda item: -item[1]):
            if place.frame and size > 0 and ignored in (None, place.is_ignored) and len(sites) < MAX_SITES:
                file, line, function = place.frame
                source = linecache.getline(file, line).strip()[:200] if self._read_source else ""
                shown = shown_path(file)
                sites.append(Site(shown, line, size, function, source, self._via.get(place, "")))
        return sites


def _describe_library_frame(frame: Frame) -> str:
    file, line, function = frame
    if file == BACKWARD:
        return f"the backward pass ({function})" if function else "the backward pass"
    if is_generated(file):
        return "torch.compile"
    short = re.split(r"-packages/|/lib/python[0-9.]+/", file)[-1]
    return f"{short}:{line}"


def _matches(pattern: str, frames: Sequence[Frame], depth: int) -> bool:
    """Match `file.py:LINE` anywhere in the stack, and a file, folder or module up to the blamed frame.

    Further out, a framework's training loop would match every leak of its users.
    """
    path, _, line = pattern.rpartition(":") if re.search(r":\d+$", pattern) else (pattern, "", "")
    path = path.removeprefix("./").strip("/")
    spellings = {path, path if path.endswith(".py") else path.replace(".", "/")}
    globs = [f"*/{spelling}{ending}" for spelling in spellings for ending in ("", ".py", "/*")]
    searched = frames if line else frames[: depth + 1]
    files = (f"/{file}" for file, number, _ in searched if line in ("", str(number)))
    return any(fnmatch.fnmatch(file, glob) for file in files for glob in globs)
