"""`sim`: a second device with real values and byte counts, on a machine without one.

Its tensors are ordinary tensors on torch's PrivateUse1 backend, and their bytes lie in host memory.
Each operator runs its CPU kernel on those same bytes. Registration uses private parts of torch and
cannot be undone, so a whole process has to choose it.
"""

import contextlib
import functools
from typing import Any

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

from memleak.agent.probes import registry
from memleak.agent.probes.ledger import Ledger
from memleak.model import routine_notes
from memleak.system.errors import UsageError

_aten = torch.ops.aten
_C: Any = torch._C
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_libraries: list[torch.library.Library] = []  # a library's kernels go when it is freed


class SimProbe(Ledger):
    device = "sim"
    name = "sim"
    caveat = routine_notes.ON_SIM


_probe = SimProbe()


def unavailable_reason() -> str | None:
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"The sim device needs Python backends, which torch {torch.__version__} does not have."
    if _C._get_privateuse1_backend_name() not in ("privateuseone", "sim"):
        return f"The sim device needs torch's spare backend, which {_C._get_privateuse1_backend_name()} has."
    return None


def register() -> None:
    """Make `torch.device("sim")` work in this process."""
    if _libraries:
        return
    if reason := unavailable_reason():
        raise UsageError(reason)
    backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=_device_module())
    torch.autograd.set_multithreading_enabled(False)  # a Python backend has no streams for a device thread
    _register_operators()
    _patch_storages()


def devices() -> list[str]:
    return ["sim"]


def is_started() -> bool:
    return bool(_libraries)


def new_probe(device: str) -> SimProbe:
    if not is_started():
        advice = "use `memleak run --device sim` or `pytest --memleak-device sim`"
        raise UsageError(f"The sim device must be chosen for the whole process: {advice}.")
    return _probe


def _device_module() -> Any:
    module: Any = backend_registration._DummyBackendModule()
    module.synchronize = lambda device=None: None
    module.empty_cache = lambda: None
    module.set_device = lambda device: None
    module.memory_allocated = lambda device=None: _probe.host_bytes()
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    # The CPU's kernels draw from the CPU's generator.
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.device = lambda device: contextlib.nullcontext()
    return module


def _wrap(host: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a sim storage that owns the bytes of `host`."""
    construct = _C._construct_storage_from_data_pointer
    storage: torch.UntypedStorage = construct(host.data_ptr(), torch.device("sim", 0), host.nbytes())
    vars(storage)["_host"] = host
    registry.cpu_probe().disown(host)
    _probe.enter(storage)
    return storage


def _backing(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    host: torch.UntypedStorage | None = vars(storage).get("_host")
    return torch.UntypedStorage(0) if host is None else host


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "sim":
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(_backing(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
    _C._set_conj(alias, tensor.is_conj())
    _C._set_neg(alias, tensor.is_neg())
    return alias


def _run_on_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    inputs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    storages: dict[int, torch.UntypedStorage] = {}

    def lower(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "sim":
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device.type != "sim":
            if value.dim() and "index" not in operator.name():  # as on a GPU, scalars and indices may mix
                found = f"{operator} found sim:0 and {value.device}"
                raise RuntimeError(f"Expected all tensors to be on the same device, but {found}.")
            return value
        alias = _on_host(value)
        inputs[id(alias)] = (value, alias)
        storages[alias.untyped_storage()._cdata] = value.untyped_storage()
        return alias

    def lift(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        host = value.untyped_storage()
        storage = storages.get(host._cdata)
        if storage is None or storage.nbytes() != host.nbytes():  # new, or grown by resize_ or out=
            storage = storages[host._cdata] = _wrap(host)
        known = inputs.get(id(value))
        tensor = known[0] if known else _C._acc.create_empty_tensor((0,), value.dtype)
        layout = (value.storage_offset(), value.shape, value.stride())
        _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)
        return tensor

    args, kwargs = tree_map(lower, (args, kwargs))
    return tree_map(lift, operator(*args, **kwargs))


def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    _on_host(target).copy_(_on_host(source))
    return target


def _convolution_backward(gradient: Any, inputs: Any, weight: Any, *options: Any) -> Any:
    bias_shape = [gradient.shape[1]]
    return _run_on_host(_aten.convolution_backward.default, gradient, inputs, weight, bias_shape, *options)


def _register_operators() -> None:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, aten])
    everything.fallback(_run_on_host, "PrivateUse1")
    aten.impl("_copy_from", _copy_from, "PrivateUse1")
    convolution = functools.partial(_run_on_host, _aten.convolution.default)
    aten.impl("convolution_overrideable", convolution, "PrivateUse1")
    aten.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    # These change only metadata, so the CPU's kernel serves as it is.
    views = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
    setters = (_aten.set_.source_Storage, _aten.set_.source_Storage_storage_offset, _aten.set_.source_Tensor)
    for operator in (*(getattr(_aten, name).default for name in views), *setters):
        aten.impl(operator, functools.partial(operator.redispatch, _CPU_KEYS), "PrivateUse1")


def _patch_storages() -> None:
    """The backend has no C++ allocator, so whatever would ask for one is served here."""
    storage_type: Any = torch.UntypedStorage
    tensor_type: Any = torch.Tensor
    create, resize = _C.StorageBase.__new__, _C.StorageBase.resize_

    def new(kind: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return create(kind, *args, **kwargs)
        if torch.device(device).type == "sim":
            return _wrap(create(kind, *args, **kwargs))
        return create(kind, *args, device=device, **kwargs)

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "sim":
            return resize(storage, size)
        raise NotImplementedError("The sim device cannot resize a bare storage. Resize the tensor.")

    def restore(storage: Any, place: str) -> Any:
        return _wrap(storage.clone()) if place.startswith("sim") else None

    storage_type.__new__, storage_type.resize_ = staticmethod(new), resize_
    tensor_type.pin_memory = lambda tensor, device=None: tensor.clone()
    tensor_type.is_pinned = lambda tensor, device=None: False
    torch.serialization.register_package(1, lambda s: "sim:0" if s.device.type == "sim" else None, restore)
