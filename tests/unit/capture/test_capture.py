import pytest
from captures import capture_of

from memleak.capture.file import answer, read_capture
from memleak.system.errors import UsageError


@pytest.fixture
def capture(tmp_path):
    return capture_of(100, path=tmp_path / "a.capture", tensor=lambda step: 3 * step)


def test_a_reader_sees_samples_at_once_and_the_status_once_it_is_published(capture):
    capture.column("tensor", "cpu", 4096).add(101, 7)
    capture.status.room.danger = "x" * 100_000
    assert read_capture(capture.path).series[0].values[-2:] == [300, 7]
    assert read_capture(capture.path).status.room.danger is None
    capture.publish()
    assert read_capture(capture.path).status == capture.status


def test_its_size_is_bounded(capture):
    capture.publish()
    size, column = capture.path.stat().st_size, capture.column("tensor", "cpu", 4096)
    for step in range(101, 50_000):
        column.add(step, step)
        if step % 1000 == 0:
            capture.publish()
    assert capture.path.stat().st_size == size


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-3], "cut short"),
        (lambda data: b"PK" + data[2:], "damaged"),
        (lambda data: data[:8] + b"\x63" + data[9:], "newer memleak"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(capture, tmp_path, damage, cause):
    (other := tmp_path / "b.capture").write_bytes(damage(capture.path.read_bytes()))
    with pytest.raises(UsageError, match=cause):
        read_capture(other)


def test_an_answer_too_large_for_its_slot_never_reaches_the_samples(capture):
    capture.publish()
    before = capture.path.read_bytes()
    with pytest.raises(ValueError, match="would overwrite"):
        answer(capture.path, 1, ["x" * 40_000])
    assert capture.path.read_bytes() == before
