import mmap
import os

import psutil
import pytest

from memleak.supervisor.outside import OutsideSampler, private_bytes

MIB = 2**20


class UnderGvisor(psutil.Process):
    def memory_info(self):
        return super().memory_info()._replace(shared=0)


@pytest.mark.parametrize("kind", [psutil.Process, UnderGvisor])
@pytest.mark.parametrize(("flags", "counted"), [(mmap.MAP_PRIVATE, 64 * MIB), (mmap.MAP_SHARED, 0)])
def test_only_a_child_s_own_pages_count(kind, flags, counted):
    before = private_bytes(kind())
    with mmap.mmap(-1, 64 * MIB, flags) as memory:
        memory[:: mmap.PAGESIZE] = b"1" * (64 * MIB // mmap.PAGESIZE)
        assert private_bytes(kind()) - before == pytest.approx(counted, abs=16 * MIB)


def test_children_are_searched_for_only_when_the_processes_change(monkeypatch):
    pids, searches = [1, 2], []
    monkeypatch.setattr(psutil, "pids", lambda: list(pids))
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: searches.append(len(pids)) or [])
    sampler = OutsideSampler(None, None)
    for step in range(1, 20):
        pids += [3] * (step == 10)
        sampler.sample(os.getpid(), step, ())
    assert searches == [2, 3]
