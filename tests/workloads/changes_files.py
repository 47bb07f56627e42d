"""Changes the files in its folder at random, in every way that a program can. The argument is a seed."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile

choice = random.Random(int(sys.argv[1])).choice
# A large file that is overwritten parts from its other names, so a run has either links or large files.
HAS_LINKS = int(sys.argv[1]) % 2
NAMES = [
    "a.pt",
    "large.pt",
    "log.txt",
    "new.pt",
    "link.pt",
    "old",
    "old/b.pt",
    "old/deep",
    "old/deep/large.pt",
]
NAMES += ["fresh", "fresh/c.pt", "twin.pt"]


def write(path, mode):
    with open(path, mode) as file:
        file.write(b"zeros" * choice([1, 100 if HAS_LINKS else 300_000]))


def cut_while_appending(path, _):
    with open(path, "ab") as file:
        file.write(b"more")
        file.truncate(2)


def replace_atomically(path, _):
    descriptor, temporary = tempfile.mkstemp(".pt", dir=".")
    os.write(descriptor, b"zeros")
    os.close(descriptor)
    os.replace(temporary, path)


def shell(command):
    return lambda *paths: subprocess.run(["sh", "-c", command, "sh", *paths], capture_output=True)


CHANGES = [
    *(lambda path, _, mode=mode: write(path, mode) for mode in ("wb", "ab", "r+b", "xb")),
    *(
        lambda path, _, call=call: call(path)
        for call in (os.remove, os.mkdir, os.rmdir, shutil.rmtree, os.utime)
    ),
    *(os.rename, os.rename, os.symlink, shutil.copy2, cut_while_appending, replace_atomically),
    lambda path, _: os.truncate(path, choice([0, 3])),
    lambda path, _: os.chmod(path, 0o700),
    *map(shell, ['echo zeros >> "$1"', 'sed -i s/e/0/ "$1"', 'cp "$1" "$2"', 'mv "$1" "$2"', 'rm -r "$1"']),
]
CHANGES += [os.link] * HAS_LINKS
for _ in range(40):
    with contextlib.suppress(OSError):
        choice(CHANGES)(choice(NAMES), choice(NAMES))
