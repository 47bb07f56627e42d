"""The one check of a path that memleak is about to write: it may replace only its own earlier output."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from memleak.system.errors import UsageError
from memleak.system.files import is_stream, read_text, require_writable

_HEAD_BYTES = 64 * 1024
_LARGEST_REPORT = 1024**3
_MARK = "user.memleak.compacted"


class Kind(NamedTuple):
    """A kind of output."""

    description: str
    example: str  # of a file name
    is_one: Callable[[Path], object]


class Occupied(UsageError):
    """The path has something that memleak did not write."""

    def __init__(self, path: Path, kind: Kind) -> None:
        self.problem, self.kind = (
            f"This command would overwrite {path}, which is not {kind.description}.",
            kind,
        )
        super().__init__(f"{self.problem} Name a new file, or delete that one first.")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _text(start: str, *patterns: str) -> Callable[[Path], bool]:
    """A report may have been through a formatter or an editor. Only a file that starts like one is read."""

    def is_one(path: Path) -> bool:
        is_alike = _head(path).decode("utf-8-sig", "replace").lstrip().startswith(start)
        text = read_text(path) if is_alike and path.stat().st_size < _LARGEST_REPORT else ""
        return all(re.search(pattern, text) for pattern in patterns)

    return is_one


def _version(path: Path) -> bytes:
    return b"%d %d" % (path.stat().st_size, path.stat().st_mtime_ns)


def mark_compacted(path: Path) -> None:
    """Its content is like any other checkpoint's. Where this cannot be done, it is never replaced."""
    with contextlib.suppress(OSError):
        os.setxattr(path, _MARK, _version(path))


KINDS = {
    "json": Kind(
        "a memleak JSON report",
        "report.json",
        _text("{", r'"schema":\s*\d', r'"environment":\s*{', r'"results":\s*\['),
    ),
    "junit": Kind("a memleak JUnit report", "report.xml", _text("<", r'<testsuites name="memleak"')),
    "markdown": Kind(
        "a memleak Markdown report",
        "report.md",
        _text("#", r"\A\s*## \S+ memleak: ", r"\n`[^\n]*`\s*\Z"),  # with nothing added below it
    ),
    "html": Kind("a memleak HTML report", "report.html", _text("<", r"<title>\s*memleak: ")),
    "snapshot": Kind(
        "an allocator snapshot",
        "snapshot.pickle",
        lambda path: re.match(rb"(?s)\x80.{1,20}\x08segments", _head(path)),
    ),
    "baseline": Kind("a baseline", "memleak-baseline.json", _text("{", r'"schema"', r'"workloads"')),
    "compact": Kind(
        "an unchanged output of `memleak compact`",
        "compacted.pt",
        lambda path: os.getxattr(path, _MARK) == _version(path),
    ),
}


def is_job_summary(path: Path) -> bool:
    """Say whether it is the page that the steps of a GitHub job add to."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(summary) and os.path.realpath(path) == os.path.realpath(summary or "")


def require_output(path: Path, kind: str, others: Iterable[str | Path] = ()) -> None:
    """Refuse a path before any work is spent on it. `others` are what else the command reads or writes."""
    if path.is_file() and path.stat().st_size and not (kind == "markdown" and is_job_summary(path)):
        try:
            is_earlier_output = KINDS[kind].is_one(path)
        except (OSError, UsageError):
            is_earlier_output = False
        if not is_earlier_output:
            raise Occupied(path, KINDS[kind])
    if not is_stream(path) and any(_is_same(path, Path(other)) for other in others):
        raise UsageError(f"Writing to {path} would overwrite another file of this command. Name a new one.")
    require_writable(path)


def _is_same(path: Path, other: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.path.realpath(path) == os.path.realpath(other) or path.samefile(other)
    return False
