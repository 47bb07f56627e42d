"""Tells the driver the workspaces of a convolution, as the installed cuDNN would choose them."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from memleak.emulator.launch import CUDNN_DRIVER
from memleak.system.native.installation import installed_torch

_SECONDS = 60
_TENSOR_CORE, _DOWN_CONVERTS, _NONDETERMINISTIC = 0, 1, 4  # cuDNN's numerical notes
_FLOAT_TENSOR = '[901,1,1,"00000000"]'  # as the driver writes it
_MOST_FAILURES = 3


class Heuristics:
    """The process that has the real cuDNN. It ends when this one does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._failures = 0

    def ask(self, request: dict[str, Any]) -> list[int]:
        with self._lock:
            if self._failures >= _MOST_FAILURES:
                return []
            try:
                self._socket = self._socket or _start()
                self._socket.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
                with self._socket.makefile("rb") as answers:
                    sizes: list[int] = json.loads(answers.readline())
            except (OSError, ValueError):
                if self._socket:
                    self._socket.close()
                self._socket, self._failures = None, self._failures + 1
                return []
            return sizes


_heuristics = Heuristics()


def _start() -> socket.socket:
    libraries = installed_torch().nvidia_libraries()
    cudnn = next((path for path in libraries if path.name.startswith("libcudnn.so")), None)
    if cudnn is None:
        raise FileNotFoundError("cuDNN is not installed")
    folders = os.pathsep.join([os.environ[CUDNN_DRIVER], *sorted({str(path.parent) for path in libraries})])
    environment = {"LD_LIBRARY_PATH": folders, "CUDA_VISIBLE_DEVICES": ""}
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cudnn_heuristics.py")), str(cudnn)]
    with theirs:
        quiet = subprocess.DEVNULL
        subprocess.run(
            command,
            stdin=theirs.fileno(),
            stdout=quiet,
            stderr=quiet,
            env=environment,
            start_new_session=True,
        )
    ours.settimeout(_SECONDS)
    return ours


def workspaces_of(question: str) -> str:
    """Return their bytes, or nothing if cuDNN cannot tell. The driver gives the card and descriptors."""
    sizes = _heuristics.ask(json.loads(question) | {"unwanted": _unwanted_notes(_FLOAT_TENSOR in question)})
    return " ".join(map(str, sizes))


def _unwanted_notes(is_float: bool) -> list[int]:
    """torch passes over these engines. It cannot tell them here, since the driver's have no notes."""
    import torch

    cudnn: Any = torch.backends.cudnn
    try:
        allows_tf32 = cudnn.allow_tf32
    except RuntimeError:  # the program has used the newer setting
        allows_tf32 = cudnn.conv.fp32_precision == "tf32"
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return [
        _DOWN_CONVERTS,
        *[_NONDETERMINISTIC] * is_deterministic,
        *[_TENSOR_CORE] * (is_float and not allows_tf32),
    ]
