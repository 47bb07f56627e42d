"""Notes each save, and each pass over the training data, for the chart of memory against the clock."""

import weakref
from typing import Any

import torch

from memleak.agent.steps.calls import Calls
from memleak.capture.file import Capture


class Marks(Calls):
    """The training data is what the program began to go through last before its first optimizer step."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture, self._trains = capture, False
        self._loader: weakref.ref[Any] | None = None
        writer = torch.serialization._open_zipfile_writer_file
        self.of_method(writer.__init__, lambda _: capture.mark("save"))
        self.of_method(torch.utils.data.DataLoader.__iter__, self._on_pass)

    def training_began(self) -> None:
        self._trains = True

    def _on_pass(self, loader: object) -> None:
        if not self._trains:
            self._loader = weakref.ref(loader)
        elif self._loader and self._loader() is loader:
            self._capture.mark("epoch")
