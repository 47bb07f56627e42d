from array import array

from memleak.recording.column import Column, read_column


def test_a_full_column_keeps_its_size_and_the_floor():
    cells = memoryview(array("q", [0] * (1 + 2 * 64)))
    column = Column(cells)
    for step in range(100_000):
        column.add(step, 7 * (step // 10) + 1000 * (step % 10))
    steps, values = read_column(cells)
    assert 32 <= len(values) <= 64
    assert values == [7 * (step // 10) for step in steps]
