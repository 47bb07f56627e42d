"""Gives each block of a window its category, module, line and phase."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from memleak.agent.diagnosis.breakdown.journal import NEVER, Context, Entry, Kind, Window
from memleak.model.places import Places
from memleak.system.stacks import Frame, Stack, is_user_file

Label = tuple[str, str]  # a category and a module
_SAVING = re.compile(r"torch/serialization\.py|torch/distributed/checkpoint/|safetensors/")
_SAVES = ("save", "_save", "_legacy_save", "save_file", "async_save")
_BUILDS = ("__init__", "_apply")
# Operators whose libraries ask for scratch memory.
_HAS_WORKSPACE = re.compile(r"cudnn|mkldnn|conv(olution|\dd)|flash|efficient_attention|_fft_|linalg|sort")


class Maker(NamedTuple):
    """What is known of the blocks of one context."""

    phase: str
    module: str
    frame: Frame | None
    context: Context
    origin: Context  # in backward the forward operator's, and otherwise the same
    builds_module: bool

    @property
    def is_recomputed(self) -> bool:
        """Whether activation checkpointing made them again."""
        inside = (
            _inside_backward(self.context.stack)
            if self.context.is_backward and self.context.has_graph
            else ()
        )
        return any(file.endswith("torch/utils/checkpoint.py") for file, _, _ in inside)


class SortedBlock(NamedTuple):
    size: int
    born: int
    died: int
    category: str
    module: str
    maker: Maker

    def is_alive(self, time: int) -> bool:
        return self.born <= time < self.died


def _phase(context: Context) -> str:
    if context.is_backward:
        return "backward"
    if context.modules or context.has_graph:  # even in an optimizer's closure
        return "forward"
    return phase_outside_model(context.stack)


def phase_outside_model(stack: Stack) -> str:
    for file, _, function in stack:
        if function == "state_dict" or (function in _SAVES and _SAVING.search(file)):
            return "save"
        if "torch/optim/" in file or file.endswith("torch/amp/grad_scaler.py"):
            return "optimizer"
    return "other"


def _inside_backward(stack: Stack) -> Stack:
    return tuple(takewhile(lambda frame: frame[2] != "_engine_run_backward", stack))


class Sorter:
    """Sorts the entries of windows. `labels` are those of the census, by the number on an entry."""

    def __init__(
        self, contexts: Sequence[Context], names: Mapping[tuple[int, str], str], labels: Sequence[Label]
    ) -> None:
        self.contexts, self._names, self._labels = contexts, names, labels
        self._places = Places()
        self._makers: dict[int, Maker] = {}

    def _module(self, context: Context) -> str:
        """Modules that were gone before they could be named go by their classes."""
        known = next((self._names[key] for key in reversed(context.modules) if key in self._names), None)
        return known or ".".join(name for _, name in context.modules)

    def _maker(self, number: int) -> Maker:
        if number not in self._makers:
            context = self.contexts[number]
            origin = self.contexts[context.origin] if context.origin else context
            # Recomputation, and a backward function in Python, have lines of their own.
            has_line = any(is_user_file(file) for file, _, _ in _inside_backward(context.stack))
            is_recomputed = context.has_graph and bool(context.modules)
            own = context if has_line else origin
            module = self._module(context if is_recomputed else origin)
            builds = any(name in _BUILDS and "torch/nn/modules/" in file for file, _, name in context.stack)
            frame = self._places.of(own.stack).frame
            self._makers[number] = Maker(_phase(context), module, frame, context, origin, builds)
        return self._makers[number]

    def blocks(self, window: Window, *, has_failed: bool = False) -> list[SortedBlock]:
        """Return the tensors' blocks, in the order in which they came."""
        blocks = []
        for entry in window.entries:
            if entry.kind == Kind.TENSOR:
                maker = self._maker(entry.context)
                category, module = self._labels[entry.label]
                category = category or _category(entry, maker, window.start, has_failed)
                blocks.append(
                    SortedBlock(entry.size, entry.born, entry.died, category, module or maker.module, maker)
                )
        return blocks


def _category(entry: Entry, maker: Maker, start: int, has_failed: bool) -> str:
    """Sort a block that no module or optimizer claimed, by who made it and how long it lived."""
    context, is_brief = maker.context, entry.born > start and entry.died != NEVER
    if entry.call == -1:
        return "workspaces" if any(map(_HAS_WORKSPACE.search, context.operators)) else "temporaries"
    if context.is_backward and not context.has_graph:
        # An exception takes the gradients that were in flight out of the backward pass with it.
        return "temporaries" if entry.died_in_backward or (has_failed and is_brief) else "gradients"
    if maker.phase in ("forward", "backward"):
        return "activations"
    if maker.builds_module:
        return "parameters"
    if is_brief:
        return "temporaries"
    return "optimizer" if maker.phase == "optimizer" else "other"
