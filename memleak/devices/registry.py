"""Chooses a device, and keeps the one probe that each device has."""

import torch

from memleak.devices.base import TensorProbe
from memleak.devices.cpu import CountingProbe, HostTensorProbe
from memleak.devices.cuda import CudaProbe, follow_cuda
from memleak.devices.tensors import existing_storages
from memleak.model.errors import UsageError
from memleak.native.compiler import BuildError

_probes: dict[str, TensorProbe] = {}


def add_probe(probe: TensorProbe) -> None:
    _probes[probe.device] = probe


def cpu_probe() -> HostTensorProbe:
    """Return the CPU's probe. Its first use installs it, and has the GPUs followed from their start."""
    probe = _probes.get("cpu")
    if not isinstance(probe, HostTensorProbe):
        try:
            probe = CountingProbe()
            for storage in existing_storages():
                probe.adopt(storage)
        except BuildError as error:
            from memleak.devices.fallback import PythonProbe

            probe = PythonProbe(str(error))
        add_probe(probe)
        follow_cuda()
    return probe


def resolve(device: str, *, needs_device: bool = False) -> str:
    """Turn a `--device` value into `cpu`, `sim` or `cuda:N`, without initialising CUDA."""
    if device in ("auto", "cpu"):
        if (device == "auto" or needs_device) and torch.cuda.is_available():
            return resolve("cuda")
        return "sim" if needs_device else "cpu"
    if device == "sim":
        return device
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise UsageError(
            f"Cannot use {device}: torch {torch.__version__} {cause}. Try --gpu h100, or --device cpu or sim."
        )
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = int(device.partition(":")[2] or current)
    if index >= torch.cuda.device_count():
        raise UsageError(f"Cannot use {device}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
    return f"cuda:{index}"


def probe_for(device: str) -> TensorProbe:
    """Return the probe of a resolved device."""
    if device == "cpu":
        return cpu_probe()
    if device not in _probes:
        if device == "sim":
            raise UsageError(
                "The sim device cannot be undone, so the whole process has to choose it: "
                "use `memleak run --device sim` or `pytest --memleak-device sim`."
            )
        add_probe(CudaProbe(int(device.partition(":")[2])))
    return _probes[device]


def probes_in_use() -> list[TensorProbe]:
    """Return the probes of the host and of every device that may hold tensors."""
    probes: list[TensorProbe] = [cpu_probe()]
    if "sim" in _probes:
        probes.append(_probes["sim"])
    return probes + [gpu for gpu in gpu_probes() if gpu.is_in_use()]


def gpu_probes() -> list[TensorProbe]:
    """Return a probe for each GPU, or none while CUDA has not started."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [probe_for(f"cuda:{index}") for index in range(count)]
