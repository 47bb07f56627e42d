"""The two exceptions that memleak raises on purpose."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad usage or unreadable input. The command line prints it on one line and exits 2."""


class CheckFailed(AssertionError):
    """A result has findings, or no verdict."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `choices`, or lists them when none is near."""
    known = sorted(set(choices))
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else ""
