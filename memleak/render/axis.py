"""Where values fall on a chart, and the round ones that label it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """The range of values along one side of a chart."""

    start: float  # the value at the left, or at the top
    end: float

    def percent(self, value: float) -> float:
        return round(100 * (value - self.start) / (self.end - self.start), 2)

    def ticks(self, most: int, scale: float = 1) -> list[tuple[float, str]]:
        """The positions and labels of round multiples of `scale`, with up to `most` gaps between them."""
        low, high = sorted((self.start / scale, self.end / scale))
        least = max((high - low) / most, 1 / scale)  # steps, counts and bytes are whole
        gap = min(n * 10 ** math.ceil(math.log10(least / n)) for n in (1, 2, 5))
        places = max(0, -math.floor(math.log10(gap)))
        values = [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
        return [(self.percent(n * scale), f"{n:,.{places}f}".replace("-", "\N{MINUS SIGN}")) for n in values]
