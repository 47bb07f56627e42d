"""The task of a run's process: that of `run` or `watch`, with an eye on the card. torch is imported late."""

import contextlib
import os
import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import wrapt

from memleak.agent.supervised import open_capture, refuse
from memleak.capture.card_states import CardState, add_state
from memleak.capture.folder import Folder
from memleak.capture.records import Plan
from memleak.system.tasks import Task


def preload_for_workloads() -> None:
    """The first optimizer imports Dynamo, which would take most of every run's time."""
    from memleak.agent.steps.workload_job import preload

    preload()
    with contextlib.suppress(Exception):  # a workload that needs it will say what is wrong
        import torch._dynamo  # noqa: F401


def preload_for_scripts() -> None:
    """Nothing: a script may configure the allocator before it imports torch."""


def require_gpu(plan: Plan, folder: Folder) -> None:
    import torch

    capture = open_capture(plan, folder)
    if not torch.cuda.is_available():
        advice = "Emulate a card with --gpu CARD, or give a limit such as --limit peak_bytes=8GiB."
        refuse(capture, f"There is nothing to fit into: torch {torch.__version__} finds no GPU. {advice}")
    capture.finish()
    os._exit(0)


def work(plan: Plan, folder: Folder, task: Task, states: Path, headroom: int) -> None:
    """Do the task. `headroom` is kept from the allocator, and each `CardState` is added to `states`."""

    def on_import(torch: Any) -> None:
        if torch.backends.cuda.is_built():
            torch.cuda._lazy_call(lambda: _follow_card(plan, states, headroom))

    wrapt.register_post_import_hook(on_import, "torch")
    pkgutil.resolve_name(task.function)(replace(plan, has_reduced_card=True), folder, *task.arguments)


def _follow_card(plan: Plan, states: Path, headroom: int) -> None:
    import torch

    # Only the card that the run is given is asked, because asking makes a context on it.
    chosen = plan.settings.device.partition(":")[2] if plan.settings.device.startswith("cuda") else ""
    index = int(chosen or plan.rank or 0) % torch.cuda.device_count()
    free, total = torch.cuda.mem_get_info(index)
    room = max(1, min(free, total - headroom))
    if headroom:
        torch.cuda.set_per_process_memory_fraction(room / total, index)
    add_state(states, CardState(index, room))

    def on_refusal(device: int, requested: int, _: int, free: int) -> None:
        allocated = torch.cuda.memory_allocated(device)
        unreserved = min(free, max(0, room - torch.cuda.memory_reserved(device)))
        add_state(
            states, CardState(device, room, requested, allocated, max(0, room - allocated - unreserved))
        )

    # This also sees the errors that a program catches, as one does that skips a batch.
    if torch.cuda.get_allocator_backend() == "native":
        torch._C._cuda_attach_out_of_memory_observer(on_refusal)  # type: ignore[attr-defined]
