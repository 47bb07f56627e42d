"""Which of the files in a folder are taken for checkpoints."""

import re
from pathlib import Path

from memleak.checkpoints.formats import identify, opened
from memleak.checkpoints.streams import LOCAL_HEADER
from memleak.system.errors import UsageError

SKIPPED_FOLDER = re.compile(r"\.git|\.cache|site-packages|\..*\.tmp")
# Content decides what a file is. Its name only decides whether one that is nothing is worth an error.
CHECKPOINT_NAME = re.compile(r".*\.(pt|pth|pth\.tar|ckpt|safetensors)|.*(pytorch|adapter)_model.*\.bin")
_FIRST_RECORD = re.compile(rb"[^/]*/(data\.pkl|data/\d+|version|byteorder|code/__torch__.*|extra/.*|\..+)")


def is_transient(path: Path) -> bool:
    """Say whether it is a write in progress, or a macOS resource fork."""
    return bool(re.fullmatch(r"\..*\.tmp|\._.*", path.name))


def is_checkpoint(path: Path) -> bool:
    if is_transient(path):
        return False
    is_named_so = bool(CHECKPOINT_NAME.fullmatch(path.name))
    try:
        with opened(path) as window:
            kind = identify(window)
            if window.length < 8:  # too short to tell
                return is_named_so
            if kind == "zip":
                head = window.read(1024).ljust(LOCAL_HEADER.size)
                first_record = head[LOCAL_HEADER.size :][: LOCAL_HEADER.unpack_from(head)[1]]
                tail = window.read_at(max(window.length - 4096, 0), 4096)
                return is_named_so or bool(_FIRST_RECORD.fullmatch(first_record)) or b"/data.pkl" in tail
    except UsageError:
        return is_named_so
    return kind in ("legacy", "safetensors") or (is_named_so and kind != "pickle")
