"""Imports in the fork server what each run would, so that only the first pays for it."""

import contextlib
import json
import os
import sys

from memleak.agent.steps.imports import delay_collections
from memleak.capture.fit_runs import IMPORTS
from memleak.emulator.launch import current_emulation

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # with it, asking for a GPU leaves CUDA usable in a forked child


def preload() -> None:
    """A fork cannot use CUDA once it has started. After an import that starts it, the server starts again."""
    statements: list[str] = json.loads(os.environ.pop(IMPORTS))
    was_set = _ASK_NVML in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    delay_collections()
    usable = _import(statements)
    if not was_set:
        del os.environ[_ASK_NVML]
    if usable is not None:
        os.environ[IMPORTS] = json.dumps(usable)
        os.execv(sys.executable, sys.orig_argv)
    if "torch" in sys.modules:
        from memleak.agent import session  # noqa: F401
        from memleak.agent.probes import registry

        registry.cpu_probe()


def _import(statements: list[str]) -> list[str] | None:
    """Return the statements that may be run here, unless that is all of them."""
    for count, statement in enumerate(statements):
        try:
            exec(statement, {})
        except Exception:  # the run will say what is wrong, from a clean start
            return statements[:count]
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            return statements[:count]
    if "torch" not in sys.modules:
        return None
    with contextlib.suppress(Exception):  # the first optimizer imports it, which takes seconds
        import torch._dynamo  # noqa: F401
    return None if _can_children_use_cuda() else []


def _can_children_use_cuda() -> bool:
    cuda = sys.modules["torch"].cuda
    if not (child := os.fork()):
        try:
            is_usable = not cuda._is_in_bad_fork() and (not current_emulation() or cuda.mem_get_info())
        except BaseException:
            is_usable = False
        os._exit(not is_usable)
    return os.waitpid(child, 0)[1] == 0
