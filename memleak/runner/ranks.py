"""Runs a job on several ranks of this machine, through torch's elastic launcher."""

import functools
import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from memleak.emulator.launch import current_emulation
from memleak.model.errors import UsageError
from memleak.runner.jobs import Job

LOOPBACK = "127.0.0.1"


def keep_to_loopback() -> None:
    """Ranks on one machine have no business on its network."""
    interface = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), None)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interface else ():
        os.environ.setdefault(variable, interface or "")


def quiet_flight_recorder() -> None:
    """torch logs collectives into a ring of 2,000 entries, which looks like a leak until it is full."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")


def launch(job: Job, entry: Callable[[Job], None]) -> None:
    """Fork the ranks, which saves each of them torch's import. Note the exit code of any that dies."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    keep_to_loopback()
    quiet_flight_recorder()
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # it would listen on every interface
    # The launcher asks whether there is a GPU. Asked through CUDA, that would keep every fork from using it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=len(job.ranks),
        run_id=job.folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint=str(job.folder / "rendezvous"),
        rdzv_configs={"store_type": "file"},
        local_addr=LOOPBACK,
        max_restarts=0,
        start_method="fork",
        logs_specs=DefaultLogsSpecs(log_dir=str(job.folder / "elastic")),
    )
    try:
        elastic_launch(config, entry)(job)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        job.file("exit", rank).write_text(str(failure.exitcode))


def join(job: Job, rank: int, device: str) -> str:
    """Set up the default process group, and return this rank's device."""
    size = len(job.ranks)
    if device == "sim":
        raise UsageError("Ranks cannot run on sim, which has no collectives. Use --device cpu.")
    if device.startswith("cuda"):
        first = int(device.partition(":")[2])
        if first + size <= torch.cuda.device_count():
            device = f"cuda:{first + rank}"
            torch.cuda.set_device(device)
        elif job.settings.device == "auto" and not job.mark.needs_device and not current_emulation():
            device = "cpu"
        else:
            cure = f"--gpus {first + size}" if current_emulation() else "--device cpu"
            raise UsageError(f"{size} ranks need a GPU each, from {device} on. Try {cure}.")
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    dist.init_process_group(backend, init_method=f"file://{job.folder / 'group'}", rank=rank, world_size=size)
    initialise = dist.init_process_group

    @functools.wraps(initialise)
    def initialise_once(*args: Any, **kwargs: Any) -> None:
        """A workload written for torchrun sets up the group itself."""
        if not dist.is_initialized():
            initialise(*args, **kwargs)

    dist.init_process_group = initialise_once
    return device
