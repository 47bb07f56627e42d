import types

from memleak.supervisor import history
from memleak.supervisor.history import HistoryRecorder


def test_a_long_history_keeps_its_size_its_spike_and_its_marks(monkeypatch):
    now, saved = [0.0], []
    monkeypatch.setattr(history.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        history, "_readings", lambda _: {("job", "resident", "host"): 9 if now[0] == 777 else 1}
    )
    main = types.SimpleNamespace(header=types.SimpleNamespace(marks={"evaluation": 0, "save": 0, "epoch": 0}))
    folder = types.SimpleNamespace(write_history=lambda one: saved.__setitem__(slice(None), [one]))
    recorder = HistoryRecorder(
        types.SimpleNamespace(main=main, children=[], trainers=[main], folder=folder), 0, 0
    )
    for now[0] in range(20_001):
        main.header.marks |= {"epoch": now[0], "save": now[0] // 15_000}
        recorder.sample()
    (track,) = saved[0].tracks
    assert saved[0].seconds == 20_000 and 256 <= len(track.values) <= 512
    assert [at for at, value in zip(track.seconds, track.values, strict=True) if value == 9] == [768]
    assert [one.seconds for one in saved[0].marks if one.kind == "save"] == [15_000]
    assert len(saved[0].marks) <= 513
