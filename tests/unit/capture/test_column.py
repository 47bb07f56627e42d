from array import array

from memleak.capture.column import Column, read_column


def test_a_full_column_keeps_its_size_and_the_floor():
    cells = memoryview(array("q", [0] * (1 + 2 * 64)))
    column = Column(cells)
    for step in range(100_000):
        column.add(step, 7 * (step // 10) + 1000 * (step % 10))
    steps, values = read_column(cells)
    assert 32 <= len(values) <= 64
    assert values == [7 * (step // 10) for step in steps]


def test_a_fold_that_was_interrupted_is_made_up_for():
    cells = memoryview(bytearray(8 * 9)).cast("q")
    column = Column(cells)
    cells[:] = array("q", [4, 0, 5, 1, 3, 2, 7, 3, 9])
    column.add(4, 8)
    assert read_column(cells) == ([1, 2, 4], [3, 7, 8])


def test_many_samples_at_once_are_as_if_added_in_turn():
    one, other = (memoryview(bytearray(8 * 65)).cast("q") for _ in range(2))
    at_once, in_turn = Column(one), Column(other)
    for start in range(0, 200, 10):
        at_once.extend(range(start, start + 10), 3 * start, start % 3)
        for index in range(10):
            in_turn.add(start + index, 3 * start + index * (start % 3))
        assert read_column(one) == read_column(other)
