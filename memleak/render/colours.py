"""A colour for each variant: warm for those with findings, cool for the others, and none twice."""

import colorsys
from collections.abc import Iterator
from itertools import count

# Each has a contrast of at least 3 to 1 on the light page and on the dark one.
_WARM = ("#e5484d", "#cc7a00", "#c44fc9", "#a06a48", "#e8629f")
_COOL = ("#1f9d6b", "#3b82f6", "#109cb0", "#8f6fe8", "#7d9420", "#6b7a90", "#2f7d32")
_WARM_HUES, _COOL_HUES = (-60, 45), (80, 270)  # degrees
_LUMINANCES = (0.15, 0.27)  # between which that contrast holds
# Multiples of these never fall on each other, and fill a range evenly.
_HUE_STRIDE, _LUMINANCE_STRIDE = 0.7548776662, 0.5698402910


def colours(*, has_findings: bool) -> Iterator[str]:
    """Yield the chosen colours, and then as many more of their kind as are asked for."""
    yield from _WARM if has_findings else _COOL
    for n in count(1):
        hue = _between(*(_WARM_HUES if has_findings else _COOL_HUES), n * _HUE_STRIDE % 1)
        yield _colour(hue, _between(*_LUMINANCES, n * _LUMINANCE_STRIDE % 1))


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def _colour(hue: float, luminance: float) -> str:
    """The darkest colour of the hue that is as luminous as that."""
    for lightness in range(1, 100):
        channels = colorsys.hls_to_rgb(hue / 360 % 1, lightness / 100, 0.65)
        red, green, blue = (channel**2.2 for channel in channels)
        if 0.2126 * red + 0.7152 * green + 0.0722 * blue >= luminance:
            break
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
