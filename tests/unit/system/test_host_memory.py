"""Control groups as the kernel lays them out, in a made-up /proc and /sys."""

from types import SimpleNamespace

import psutil
import pytest
from support import write

from memleak.system import host_memory

MACHINE, UNLIMITED = 10**9, 9223372036854771712


def v2(limit, used=100):
    statistics = "anon 70\nfile 30\ninactive_file 20\nactive_file 3\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": statistics}


def v1(limit, used=100, inherited=UNLIMITED):
    statistics = f"inactive_file 1\nactive_file 1\nhierarchical_memory_limit {min(limit, inherited)}\n"
    statistics += "total_inactive_file 20\ntotal_active_file 3\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": statistics}


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
GVISOR = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 100}
LAYOUTS = {
    "v2 in a namespace": ("0::/", "/", V2, {"": v2(1000)}, 923),
    "v2 nested": ("0::/job/step", "/", V2, {"job": v2("max"), "job/step": v2(1000)}, 923),
    "v2 limited above": ("0::/job/step", "/", V2, {"job": v2(1000, 600), "job/step": v2("max")}, 423),
    "v2 with a busy sibling": ("0::/job/step", "/", V2, {"job": v2(2000, 1900), "job/step": v2(1000)}, 123),
    "v2 without a limit": ("0::/job", "/", V2, {"job": v2("max")}, MACHINE),
    "v2 over its limit": ("0::/", "/", V2, {"": v2(1000, 2000)}, 0),
    "v1 on a host": ("5:cpu:/x\n4:memory:/job\n0::/", "/", V1, {"": v1(UNLIMITED), "job": v1(1000)}, 923),
    "v1 in Docker": ("4:memory:/docker/ab", "/docker/ab", V1, {"": v1(1000)}, 923),
    "v1 limited above its mount": ("4:memory:/p/a", "/p/a", V1, {"": v1(UNLIMITED, inherited=500)}, 423),
    "v1 shared with others": ("4:cpu,memory:/a:b", "/", f"{V1},cpu", {"a:b": v1(1000)}, 923),
    "v1 without a limit": ("4:memory:/", "/", V1, {"": v1(UNLIMITED)}, MACHINE),
    "gVisor": ("1:memory:/sandbox", "/", "cgroup none rw,memory", {"": GVISOR}, 900),
}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))


@pytest.mark.parametrize(("membership", "root", "system", "groups", "room"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_group_decides(tmp_path, membership, root, system, groups, room):
    write(tmp_path / "cgroup", f"{membership}\n")
    mount = rf"40 36 0:36 {root} {tmp_path}/my\040groups rw,relatime shared:9 - {system}"
    write(tmp_path / "mountinfo", f"36 27 0:32 / /sys rw - sysfs sysfs rw\n{mount}\n")
    for group, files in groups.items():
        for name, content in files.items():
            write(tmp_path / "my groups" / group / name, f"{content}\n")
    assert host_memory.available_bytes() == room


def test_without_groups_the_machine_decides():
    assert host_memory.available_bytes() == MACHINE
