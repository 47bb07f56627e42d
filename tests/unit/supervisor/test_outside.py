import mmap

import psutil
import pytest

from memleak.supervisor.outside import private_bytes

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
