"""Tensor bytes on the CPU in pure Python, for machines without a C++ compiler."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from memleak.agent.probes.cpu import HostTensorProbe
from memleak.agent.probes.ledger import Ledger
from memleak.agent.probes.tensors import existing_storages, storages_of


class PythonProbe(Ledger, HostTensorProbe):
    name = "python"

    def __init__(self, reason: str) -> None:
        super().__init__()
        cause = f"because the counting allocator is not available: {reason}"
        misses = "It misses temporaries inside kernels and tensors made on other threads."
        self.caveat = f"The pure-Python probe counted CPU tensors, {cause}. {misses}"
        self._depth = 0

    def adopt(self, storage: torch.UntypedStorage) -> None:
        self.enter(storage)

    def disown(self, storage: torch.UntypedStorage) -> None:
        self.strike(storage._cdata)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Operators are seen only in here, so each entry first catches up on what exists."""
        with contextlib.ExitStack() as stack:
            if not self._depth:
                for storage in existing_storages():
                    self.adopt(storage)
                stack.enter_context(_Listener(self))
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1


class _Listener(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, probe: PythonProbe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._probe = probe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        for tensor in (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)):
            for storage in storages_of(tensor):
                if storage.device.type == "cpu":
                    self._probe.enter(storage)
        return output
