"""What a change did to a metric's parts, compared in a form that survives moved lines."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from os.path import basename

from memleak.model.breakdown import Level, Part
from memleak.model.results import Result

Digest = Mapping[str, int]
_SEPARATOR = " | "
_LEAST_SHARE = 0.001  # of the level. Smaller parts would only make a baseline long


def _key(part: Part) -> str:
    """A line goes by its text and function. Neither its number nor its folder is the same everywhere."""
    site = part.site
    return _SEPARATOR.join([part.category, part.module, basename(site.file), site.function, site.source])


def _place(key: str) -> list[str]:
    """Return a key's category, module, file and function."""
    return [*key.split(_SEPARATOR), "", "", ""][:4]


def levels_of(result: Result) -> dict[str, Level]:
    """Return them by metric. A result of an earlier release has at most a breakdown."""
    breakdown, levels = result.breakdown, {level.metric: level for level in result.levels}
    if breakdown and breakdown.moment == "peak":
        levels.setdefault("peak_bytes", Level("peak_bytes", breakdown.bytes, breakdown.parts))
    return levels


def _sizes(level: Level) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for part in level.parts:
        sizes[_key(part)] += part.site.bytes
    return sizes


def digest_of(level: Level) -> dict[str, int]:
    """Return what a baseline keeps of a level: a row of text and bytes for each notable part."""
    return {key: size for key, size in _sizes(level).items() if size >= _LEAST_SHARE * level.bytes}


def bytes_in(digest: Digest, module: str) -> int:
    """Return those of a module and of all below it."""
    return sum(size for key, size in digest.items() if f"{_place(key)[1]}.".startswith(f"{module}."))


def changes_since(before: Digest, level: Level) -> list[Part]:
    """Return today's parts that have changed, each with the change as its bytes, the largest rise first."""
    parts, now = {_key(part): part for part in reversed(level.parts)}, _sizes(level)
    gone = {key: size for key, size in before.items() if key not in now}
    changes = {key: size - before[key] for key, size in now.items() if key in before}
    least = _LEAST_SHARE * sum(before.values())
    for key in (key for key, size in now.most_common() if key not in before and size > least):
        changes[key] = now[key] - gone.pop(_former_self(key, now[key], gone), 0)
    found = [replace(parts[key], site=replace(parts[key].site, bytes=n)) for key, n in changes.items() if n]
    return sorted(found, key=lambda part: -part.site.bytes)


def _former_self(key: str, size: int, gone: Digest) -> str:
    """Return the part that this one was before its line was edited or its module renamed, if any."""
    category, _, *function = place = _place(key)
    source = key.removeprefix(_SEPARATOR.join(place))
    kin = [old for old in gone if _place(old)[:1] == [category]]
    neighbours = {old.removeprefix(_SEPARATOR.join(place)): old for old in kin if _place(old) == place}
    edited = [neighbours[text] for text in get_close_matches(source, neighbours, n=1)]
    moved = [
        old for old in kin if gone[old] == size and (old.endswith(source) or _place(old)[2:] == function)
    ]
    return next(iter(moved + edited), "")
