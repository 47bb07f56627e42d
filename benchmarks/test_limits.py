"""How soon `memleak inspect` refuses a file that is just beyond each limit, with 1 GiB of address space."""

import pickle
import resource
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from commands import GIB, MEMLEAK, MIB, report

OVER = 1_000_001
CAP = f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({GIB}, {GIB})); "
# What torch writes for one more row of a storage.
TENSOR = b"h\x01((h\x02h\x03h\x04h\x05K\x01tr....QK\x00K\x01\x85r....K\x01\x85r...."
TENSOR += b"\x89h\x06)Rr....tr....Rr...."
MEMO = b"N" + b"".join(b"q%c" % index for index in range(1, 7))


def zipped(path, body, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + body + b".")


def legacy(path, body):
    head = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    path.write_bytes(head + b"\x80\x02" + body + b".")


def safetensors(path, header):
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def members(template):
    return b"{%s}" % b",".join(template % index for index in range(OVER))


def records(path, count):
    entry = struct.pack("<4s24xH16x", b"PK\x01\x02", 1) + b"a"
    end = struct.pack("<4s8xII2x", b"PK\x05\x06", len(entry) * count, 4)
    path.write_bytes(b"PK\x03\x04" + entry * count + end)


def overlapping(path):
    base = torch.zeros(2**26, dtype=torch.uint8)
    torch.save([base[::step] for step in (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)], path)


def batches(item, count):
    return b"]" + (b"(" + item * 1000 + b"e") * (count // 1000 + 1)


EMPTY_TENSOR = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
FILES = {
    "instructions": (lambda path: zipped(path, batches(b"M\x01\x01", 50_000_000)), "0 instructions"),
    "legacy instructions": (lambda path: legacy(path, b"N0" * 25_100_000), "0 instructions"),
    "references": (lambda path: zipped(path, MEMO + batches(b"h\x01", 50_000_000)), "0 instructions"),
    "instructions among arrays": (lambda path: zipped(path, batches(b"G" * 9, 30_000_000)), "0 instructions"),
    "pickle bytes": (lambda path: legacy(path, batches(b"G" * 9, 30_000_000)), "456 bytes"),
    "pickled tensors": (lambda path: zipped(path, MEMO + batches(TENSOR, OVER)), "0 tensors"),
    "unfinished objects": (lambda path: zipped(path, b"N" * 4_100_000), "unfinished objects"),
    "nesting": (lambda path: zipped(path, b"(" * 1_000_000), "levels of nesting"),
    "inflation": (lambda path: zipped(path, b"N0" * 50 * MIB, zipfile.ZIP_DEFLATED), "fold compression"),
    "zip records": (lambda path: records(path, OVER + 16), "0 tensors"),
    "zip directory": (lambda path: records(path, 6_000_000), "456 bytes"),
    "safetensors": (lambda path: safetensors(path, members(EMPTY_TENSOR)), "0 tensors"),
    "header bytes": (lambda path: safetensors(path, b"{ " + b" " * 100 * MIB + b"}"), "0 bytes"),
    "header values": (lambda path: safetensors(path, b'{"a":[%s0]}' % (b"[]," * 30_000_000)), "0 values"),
    "index": (lambda path: path.write_bytes(b'{"weight_map":%s}' % members(b'"%d":"a.bin"')), "0 tensors"),
    "overlap": (overlapping, "steps"),
}


@pytest.mark.parametrize(("write", "cause"), FILES.values(), ids=FILES)
def test_each_limit_refuses_within_2_seconds(benchmark, tmp_path, write, cause):
    write(path := tmp_path / "file")
    seconds = []

    def refuse():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-c", CAP + MEMLEAK, "inspect", path, "--json", "-"]
        done = subprocess.run(command, capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        assert done.returncode == 2 and cause in done.stdout, done.stderr

    try:
        benchmark.pedantic(refuse, rounds=3)
    finally:
        path.unlink()
    report(benchmark, cpu_seconds=round(min(seconds), 2))
    assert min(seconds) < 2
