"""Import any release of DeepSpeed so that it trains on the given device, a CPU included."""

import contextlib
import importlib.metadata
import logging
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .._training import BATCH

MEMORY_COUNTERS = (
    "memory_allocated",
    "max_memory_allocated",
    "memory_reserved",
    "max_memory_reserved",
    "memory_cached",
    "max_memory_cached",
)
# What the CUDA accelerator of 0.9.x has to answer in order to drive a CPU. No arithmetic is replaced.
ANSWERS_ON_A_CPU: dict[str, object] = {
    "communication_backend_name": "gloo",
    "device_count": 1,
    "is_available": True,
    "on_accelerator": False,
    "stream": contextlib.nullcontext(),
    "total_memory": 2**34,
    **dict.fromkeys(("device_name", "current_device", "current_device_name"), "cpu"),
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "range_push", "range_pop"), None),
    **dict.fromkeys(("memory_stats", "reset_peak_memory_stats"), None),
    **dict.fromkeys(MEMORY_COUNTERS, 0),
}


def _returning(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


class _AlwaysDone:
    """A stream or an event on a CPU, where there is never anything to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    query = record = synchronize = wait = wait_event = wait_stream = _returning(True)


def _point_cuda_accelerator_at_cpu(deepspeed: Any) -> None:
    accelerator = deepspeed.accelerator.get_accelerator()
    for name, answer in ANSWERS_ON_A_CPU.items():
        setattr(accelerator, name, _returning(answer))
    accelerator.current_stream = accelerator.default_stream = _AlwaysDone
    accelerator.pin_memory = lambda tensor: tensor
    kind = type(accelerator)
    kind.Stream = kind.Event = _AlwaysDone
    kind.FloatTensor, kind.ByteTensor = torch.FloatTensor, torch.ByteTensor
    torch.Tensor.record_stream = _returning(None)  # type: ignore[assignment, method-assign]


def _skip_building_flatten() -> None:
    """The C++ extension of 0.9.x only wraps two functions that torch has."""
    from deepspeed.ops.op_builder import UtilsBuilder

    UtilsBuilder.load = _returning(
        SimpleNamespace(
            flatten=torch._utils._flatten_dense_tensors, unflatten=torch._utils._unflatten_dense_tensors
        )
    )


def import_deepspeed(device: torch.device) -> Any:
    on_gpu = device.type == "cuda"
    from_2023 = importlib.metadata.version("deepspeed").startswith("0.9.")
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu or from_2023 else "cpu"
    if from_2023:
        import numpy

        vars(numpy).setdefault("BUFSIZE", 8192)  # gone in NumPy 2
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    if from_2023:
        _skip_building_flatten()
        if not on_gpu:
            _point_cuda_accelerator_at_cpu(deepspeed)
    else:
        # Its shared-memory all-reduce takes a minute to compile, and gloo does the same job.
        getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


def config(**zero_optimization: int) -> dict[str, Any]:
    # The default buckets have 500 million elements each.
    buckets = {"reduce_bucket_size": 2**20, "allgather_bucket_size": 2**20}
    return {
        "train_micro_batch_size_per_gpu": BATCH,
        "steps_per_print": 10**9,
        "zero_optimization": buckets | zero_optimization,
    }


def start_engine(deepspeed: Any, model: nn.Module, settings: dict[str, Any]) -> Any:
    optimizer = torch.optim.Adam(parameter for parameter in model.parameters() if parameter.requires_grad)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    return engine
