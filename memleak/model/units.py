"""Sizes as people write and read them."""

import math
import re

from memleak.system.errors import UsageError, suggest

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_QUANTITY = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)\s*", re.IGNORECASE)


def parse_size(value: object) -> float:
    """Read a number or a size such as `64MiB`, `64 MB` or `1.5gib`. Whole values come back as int."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = float(value)
    elif isinstance(value, str) and (match := _QUANTITY.fullmatch(value)):
        unit = match[2].lower()
        if unit not in _UNITS:
            advice = suggest(match[2].upper(), ["B", "KB", "KiB", "MB", "MiB", "GB", "GiB", "TB", "TiB"])
            raise UsageError(f"Unknown unit {match[2]!r} in {value!r}. {advice}")
        number = float(match[1].replace("_", "")) * _UNITS[unit]
    else:
        raise UsageError(f"{value!r} is not a number or a size such as 4096, 64MiB or 1.5 GB.")
    if not 0 <= number < math.inf:
        raise UsageError(f"{value!r} must be a finite number, zero or more.")
    return int(number) if number.is_integer() else number


def parse_share(value: object) -> float:
    """Read a percentage such as `5%` as a fraction."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return parse_size(value.strip()[:-1]) / 100
    raise UsageError(f"{value!r} is not a percentage such as '5%'.")


def format_bytes(size: float) -> str:
    """Write a size for a person, such as `512 B`, `4 KiB` or `11.72 KiB`."""
    if not math.isfinite(size):
        return str(size)
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024:
            break
        size, unit = size / 1024, larger
    return f"{round(size, 2):g} {unit}"


def format_exact_bytes(size: float) -> str:
    """As `format_bytes`, with the exact count added where rounding would hide it."""
    short = format_bytes(size)
    if not 1024 <= abs(size) < math.inf or parse_size(short.lstrip("-")) == abs(size):
        return short
    return f"{short} ({size:,.0f} B)"


def format_metric(name: str, value: float) -> str:
    """Write a metric's value: as a size if its name ends in `_bytes`."""
    return format_bytes(value) if name.endswith("_bytes") else f"{value:.4g}"
