"""The counters where /proc is gVisor's, which has no RssShmem and no smaps_rollup."""

import mmap

import pytest

from memleak.agent.probes import host

STATUS = b"Name:\tpython\nFDSize:\t64\nVmSize:\t9000 kB\nVmRSS:\t4000 kB\nVmData:\t5000 kB\nThreads:\t3\n"


@pytest.fixture
def probe(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_read", lambda path: STATUS)
    monkeypatch.setattr(host, "_MEMORY_TOTALS", tmp_path / "smaps_rollup")
    monkeypatch.setattr(host.Collector, "has_inherited", True)
    return host.HostProbe()


def test_shared_memory_is_followed_without_a_resident_figure(probe):
    before = probe.read()
    assert (before["rss"], before["thread"]) == (4000 * 1024, 3)
    with mmap.mmap(-1, 2**20):
        assert probe.read()["shared"] == probe.readers["shared"]() == before["shared"] + 2**20
    assert probe.read()["shared"] == before["shared"]


def test_copied_pages_are_left_out_rather_than_read_as_zero(probe):
    assert "python" in probe.heaps and "copied" not in probe.heaps
