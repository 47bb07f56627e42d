"""Tells whether a new file may hold weights. In doubt it does: it is only moved, and zeros would do harm."""

import contextlib
import os
import re
from pathlib import Path

from memleak.checkpoints.formats import format_of
from memleak.checkpoints.recognition import CHECKPOINT_NAME, is_checkpoint
from memleak.system.errors import UsageError

_MODEL_FILE = re.compile(r".*\.(onnx|onnx[._]data|gguf|distcp|pt2|pte|nemo|keras|msgpack|index\.json)")
_POINTER = re.compile(
    r"latest|latest_checkpointed_iteration\.txt|last[-_]checkpoint"
)  # to the newest checkpoint
_CONTAINER = re.compile(r".*\.(np[yz]|h5|hdf5|p|pkl|pickle|joblib|bin|dat|zip|tar|t?gz|bz2|xz|zst|lz4)")
_WORD = re.compile(
    r"model|weight|param|ckpt|checkpoint|state|optim|adapter|agent|policy|epoch|step|best|last|\.pt|safetensors",
    re.IGNORECASE,
)
_PICKLE_HEAD = 1024**2


def has_name_of_weights(path: Path, project: Path | None = None) -> bool:
    if any(rule.fullmatch(path.name) for rule in (CHECKPOINT_NAME, _MODEL_FILE, _POINTER)):
        return True
    named = path.relative_to(project) if project and path.is_relative_to(project) else Path(*path.parts[-2:])
    return bool(_CONTAINER.fullmatch(path.name) and _WORD.search(str(named)))


def may_hold_weights(path: Path, project: Path | None = None) -> bool:
    """The names of its folders within the `project` count too."""
    if os.path.isdir(path) and not path.is_symlink():
        return False
    if has_name_of_weights(path, project) or is_checkpoint(path):
        return True
    with contextlib.suppress(UsageError, OSError):
        if format_of(path) == "pickle":
            with path.open("rb") as file:
                return b"torch." in file.read(_PICKLE_HEAD)
    return False
