"""Lets torch.distributed form its groups when only one rank runs. The driver answers the collectives."""

import ctypes
import inspect
import pickle
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from memleak.emulator.launch import lone_rank
from memleak.emulator.notes import Omission, add_note, current_line

_NCCL_ID = re.compile(r"cuda/+(\d+(:\d+)?|UniqueNCCLID\S*)$")  # which a group's first rank makes
_NCCL_ID_BYTES = 128
_stores: list[Any] = []  # torch keeps only the C++ half of a store alive

Call = Callable[..., Any]
Arguments = tuple[Any, ...]


def adapt(c10d: ModuleType) -> None:
    """Wrap the functions of torch.distributed that would wait for another rank."""
    wrappers = {
        "init_process_group": _initialise,
        "_new_process_group_helper": _new_group,
        "split_group": _split_group,
        "_store_based_barrier": lambda *_: None,
        "all_gather_object": _gather_objects,
        "broadcast_object_list": _broadcast_objects,
        **dict.fromkeys(("gather_object", "scatter_object_list", "recv_object_list"), _exchange_objects),
    }
    for name, wrapper in wrappers.items():
        if original := getattr(c10d, name, None):
            setattr(c10d, name, wrapped(original, wrapper))
            if getattr(package := sys.modules["torch.distributed"], name, None) is original:
                setattr(package, name, getattr(c10d, name))


def wrapped(original: Call, wrapper: Callable[[Call, dict[str, Any]], Any]) -> Any:
    """The wrapper is given every argument by its name, and so a method's `self`."""
    signature = inspect.signature(original)

    def call(_: Call, instance: Any, arguments: Arguments, keywords: dict[str, Any]) -> Any:
        bound = signature.bind(*([] if instance is None else [instance]), *arguments, **keywords)
        bound.apply_defaults()
        return wrapper(original, dict(bound.arguments))

    return wrapt.FunctionWrapper(original, call)


def refuse(what: str) -> NoReturn:
    add_note(Omission.REFUSED, what)
    raise RuntimeError(f"memleak's --world-size runs no other rank, so {what} cannot work. Use --ranks.")


def _new_store() -> Any:
    from torch._C._distributed_c10d import Store

    class LoneStore(Store):
        """Never waits, since nobody else will write to it."""

        def __init__(self) -> None:
            super().__init__()
            self.values: dict[str, bytes] = {}

        def set(self, key: str, value: str | bytes) -> None:
            self.values[key] = value.encode() if isinstance(value, str) else value

        def get(self, key: str) -> bytes:
            self.wait([key])
            return self.values.get(key, bytes(_NCCL_ID_BYTES))

        def wait(self, keys: list[str], *timeout: Any) -> None:
            for key in keys:
                if key not in self.values and not _NCCL_ID.search(key):
                    refuse("a gloo collective" if "cpu/" in key else f"waiting for {key} in the store")

        def add(self, key: str, value: int) -> int:
            self.set(key, str(total := int(self.values.get(key, 0)) + value))
            return total

        def check(self, keys: list[str]) -> bool:
            return all(key in self.values for key in keys)

        def delete_key(self, key: str) -> bool:
            return self.values.pop(key, None) is not None

        def num_keys(self) -> int:
            return len(self.values)

        def clone(self) -> "LoneStore":
            return self

    _stores.append(LoneStore())
    return _stores[-1]


def _initialise(original: Call, given: dict[str, Any]) -> Any:
    """Whatever way of meeting the others was asked for, nobody would come."""
    world = lone_rank()
    assert world is not None
    defaults = {"rank": world.rank, "world_size": world.size}
    given |= {name: value for name, value in defaults.items() if given[name] in (-1, None)}
    return original(**given | {"init_method": None, "store": _new_store()})


def _expect_split(size: int) -> None:
    """NCCL learns the size of a new group from its members."""
    ctypes.CDLL(None).memleak_emulator_expect_split(size)


def _new_group(original: Call, given: dict[str, Any]) -> Any:
    _expect_split(given["group_size"])
    return original(**given)


def _split_group(original: Call, given: dict[str, Any]) -> Any:
    import torch.distributed as dist

    rank = dist.get_rank(given["parent_pg"])
    _expect_split(next((len(ranks) for ranks in given["split_ranks"] or () if rank in ranks), 0))
    return original(**given)


def _is_root(given: dict[str, Any], role: str) -> bool:
    """Say whether this rank is the call's `src` or `dst`."""
    import torch.distributed as dist

    if given.get(f"group_{role}") is not None:
        return bool(given[f"group_{role}"] == dist.get_rank(given["group"]))
    return bool((given[role] or 0) == dist.get_rank())


def _gather_objects(original: Call, given: dict[str, Any]) -> None:
    try:
        original(**given)
    except pickle.UnpicklingError:  # above the size limit, the driver gathers zeros
        own = pickle.dumps(given["obj"])
        given["object_list"][:] = [pickle.loads(own) for _ in given["object_list"]]


def _broadcast_objects(original: Call, given: dict[str, Any]) -> Any:
    """No pickle can be made up, but a rank that has objects of its own can go on with those."""
    import torch.distributed as dist

    if _is_root(given, "src") or dist.get_rank(given["group"]) < 0:
        return original(**given)
    if any(item is None for item in given["object_list"]):
        refuse("broadcast_object_list from another rank")
    return add_note(Omission.UNKNOWN_READ, current_line())


def _exchange_objects(original: Call, given: dict[str, Any]) -> Any:
    """Sending works, and so does a group of one."""
    import torch.distributed as dist

    name = original.__name__
    receives = name == "recv_object_list" or (
        _is_root(given, "dst") if name == "gather_object" else not _is_root(given, "src")
    )
    if not receives or dist.get_world_size(given["group"]) <= 1:
        return original(**given)
    if name != "gather_object":
        refuse(f"{name} from another rank")
    return dist.all_gather_object(given["object_gather_list"], given["obj"], given["group"])
