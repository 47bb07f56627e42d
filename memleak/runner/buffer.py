"""Sample storage of a fixed size, allocated up front so that the harness does not find its own leak."""

from array import array

CAPACITY = 4096


class Buffer:
    """When it is full, neighbours merge into their minimum, which keeps the floor that verdicts rest on."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._steps = array("q", bytes(8 * capacity))
        self._values = array("q", bytes(8 * capacity))
        self._used = 0
        self._stride = 1  # samples per slot
        self._filled = 1  # samples in the newest slot

    def add(self, step: int, value: int) -> None:
        if self._filled < self._stride:
            self._filled += 1
            if value < self._values[self._used - 1]:
                self._steps[self._used - 1], self._values[self._used - 1] = step, value
            return
        if self._used == len(self._steps):
            self._halve()
        self._steps[self._used], self._values[self._used] = step, value
        self._used += 1
        self._filled = 1

    def _halve(self) -> None:
        steps, values = self._steps, self._values
        self._used //= 2
        self._stride *= 2
        for slot in range(self._used):
            lower = 2 * slot + (values[2 * slot + 1] < values[2 * slot])
            steps[slot], values[slot] = steps[lower], values[lower]

    def contents(self) -> tuple[list[int], list[int]]:
        # A slot that is still filling has not seen its minimum yet.
        used = self._used - (self._filled < self._stride)
        return self._steps[:used].tolist(), self._values[:used].tolist()
