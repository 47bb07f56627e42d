"""The one filter for text that comes from users and their files."""

import re

# Controls, line separators, direction overrides, lone surrogates and the non-characters that XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def without_commands(lines: str) -> str:
    """Split a `::` at the start of a line, which GitHub's runner would take for a command."""
    return re.sub(r"(?m)^ ?([^\S\n]*)::", r"\1: :", lines)


def shown_key(key: str) -> str:
    """Return a checkpoint's key, unless it is an address. The rest pass for the names of modules."""
    return "(key)" if "@" in key else key


def printable(text: object, width: int | None = None) -> str:
    """Spell out each character that could act on a terminal or break a file. `width` cuts out the middle."""
    shown = str(text)
    if width and len(shown) > width:
        shown = f"{shown[: width // 2]}...{shown[3 - width // 2 :]}"
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], shown)


def listed(words: list[str]) -> str:
    """Write `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
