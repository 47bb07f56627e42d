"""One series in a fixed number of 64-bit words: the number of points, then a step and a value for each."""

from array import array


class Column:
    """Appends samples. When it is full, neighbours merge into their minimum, which keeps the floor."""

    __slots__ = ("_cells", "_lowest", "_step", "_stride", "_waiting")

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells
        self.clear()

    def clear(self) -> None:
        self._cells[0] = self._waiting = self._step = self._lowest = 0
        self._stride = 1  # samples for each point

    def add(self, step: int, value: int) -> None:
        if not self._waiting or value < self._lowest:
            self._step, self._lowest = step, value
        self._waiting = (self._waiting + 1) % self._stride
        if not self._waiting:
            cells = self._cells
            if 2 * cells[0] + 1 == len(cells):  # a signal handler raised in the middle of the last fold
                self._fold()
            end = 2 * cells[0] + 2
            cells[end - 1], cells[end] = self._step, self._lowest
            cells[0] = end // 2  # last, so that a reader needs no lock
            if end + 1 == len(cells):
                self._fold()

    def extend(self, steps: range, first: int, gain: int = 0) -> None:
        """Add a sample for each step, with values that start at `first`."""
        cells, values = (
            self._cells,
            range(first, first + gain * len(steps), gain) if gain else [first] * len(steps),
        )
        start, end = 1 + 2 * cells[0], 1 + 2 * (cells[0] + len(steps))
        if self._stride == 1 and end < len(cells):
            cells[start:end:2], cells[start + 1 : end : 2] = array("q", steps), array("q", values)
            cells[0] = end // 2
        else:
            for step, value in zip(steps, values, strict=True):
                self.add(step, value)

    def _fold(self) -> None:
        cells, kept = self._cells, array("q")
        for first in range(1, len(cells), 4):
            lower = first + 2 * (cells[first + 3] < cells[first + 1])
            kept.extend(cells[lower : lower + 2])
        cells[: 1 + len(kept)] = array("q", [len(kept) // 2]) + kept
        self._stride *= 2


def read_column(cells: memoryview) -> tuple[list[int], list[int]]:
    """Return the steps and the values of the column at the start of `cells`."""
    end = 1 + 2 * cells[0]
    return cells[1:end:2].tolist(), cells[2:end:2].tolist()
