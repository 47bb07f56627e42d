"""memleak: a memory regression harness for PyTorch.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memleak.api import check, holders, measure
    from memleak.checkpoints.compaction import compact
    from memleak.checkpoints.inspection import inspect_checkpoint
    from memleak.model import __version__ as __version__
    from memleak.model.results import Finding, Result
    from memleak.system.errors import CheckFailed, UsageError
    from memleak.workload import record, scenario, step

__all__ = [
    "CheckFailed",
    "Finding",
    "Result",
    "UsageError",
    "check",
    "compact",
    "holders",
    "inspect_checkpoint",
    "measure",
    "record",
    "scenario",
    "step",
]

# Imported on first use, so that the command line and the pytest plugin start without torch.
_EXPORTS = {
    "api": ("check", "holders", "measure"),
    "checkpoints.compaction": ("compact",),
    "checkpoints.inspection": ("inspect_checkpoint",),
    "model": ("__version__",),
    "system.errors": ("CheckFailed", "UsageError"),
    "model.results": ("Finding", "Result"),
    "workload": ("record", "scenario", "step"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # a visible __getattr__ would hide users' typos from their type checker

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'memleak' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"memleak.{_HOMES[name]}"), name)
        return value


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext memleak` calls this."""
    import_module("memleak.notebook.magic").register(shell)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
