"""Runs a command as on a file system without hard links: the kernel refuses each."""

import ctypes
import errno
import os
import platform
import struct
import sys

LINK_CALLS = {"x86_64": [86, 265], "aarch64": [37]}[platform.machine()]
LOAD_NUMBER, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2

refusals = [
    rule for call in LINK_CALLS for rule in ((IF_EQUAL, 0, 1, call), (RETURN, 0, 0, FAIL | errno.EPERM))
]
rules = [(LOAD_NUMBER, 0, 0, 0), *refusals, (RETURN, 0, 0, ALLOW)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert not prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
assert not prctl(SECCOMP, FILTER, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0)
os.execvp(sys.argv[1], sys.argv[1:])
