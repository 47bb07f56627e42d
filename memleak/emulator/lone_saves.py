"""Lets one rank save without its peers, where torch checks that the ranks' shards make a whole."""

import dataclasses
import math
import pickle
from types import ModuleType
from typing import Any

from memleak.emulator.absent_peers import Call, refuse, wrapped
from memleak.emulator.notes import Omission, add_note, current_line


def adapt(module: ModuleType) -> None:
    """Wrap a module of `WRAPPERS`. The names are private, so a release of torch may lack some."""
    for path, wrapper in WRAPPERS[module.__name__].items():
        owner_name, _, name = path.rpartition(".")
        owner = getattr(module, owner_name, None) if owner_name else module
        if original := getattr(owner, name, None):
            setattr(owner, name, wrapped(original, wrapper))


def _coordinate_alone(original: Call, given: dict[str, Any]) -> Any:
    """Take a step of torch.distributed.checkpoint as a job of one, and allocate as one rank of many."""
    job = given["self"]
    ranks = job.get_world_size()
    if ranks <= 1:
        return original(**given)
    add_note(Omission.UNKNOWN_READ, current_line())
    given["self"] = type(job)(None, False, 0)
    if "reduce_fun" not in given:
        return original(**given)
    sent = 0

    def gather(parts: list[Any]) -> Any:
        nonlocal sent
        sent = len(pickle.dumps(parts[0]))
        _pass_through_card(job.group, [sent, sent * ranks * job.is_coordinator])
        return given["reduce_fun"](parts)

    result = original(**given | {"reduce_fun": gather})
    received = len(pickle.dumps(result))
    if original.__name__ == "reduce_scatter":  # a plan for each rank
        _pass_through_card(job.group, [received] * (1 + ranks * job.is_coordinator))
    else:  # the metadata, which lists what each rank wrote
        _pass_through_card(job.group, [received + sent * (ranks - 1)])
    return result


def _refuse_process(original: Call, given: dict[str, Any]) -> Any:
    """That process would form a gloo group with those of the peers."""
    import torch.distributed as dist

    if dist.is_initialized() and dist.get_world_size(given["process_group"]) > 1:
        refuse("async_save in a process of its own")
    return original(**given)


def _pass_through_card(group: Any, sizes: list[int]) -> None:
    """Objects travel as tensors, which are on the card unless the group has a backend for the CPU."""
    import torch
    import torch.distributed as dist

    if "cpu:" not in dist.get_backend_config(group):
        buffers = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
        buffers.clear()


def _validate_whole_tensors(original: Call, given: dict[str, Any]) -> Any:
    """Older releases want every tensor whole even from a job of one."""

    def is_whole(entry: Any) -> bool:
        chunks = getattr(entry, "chunks", None)
        return chunks is None or sum(math.prod(chunk.sizes) for chunk in chunks) >= math.prod(entry.size)

    entries = {name: one for name, one in given["metadata"].state_dict_metadata.items() if is_whole(one)}
    return original(
        **given | {"metadata": dataclasses.replace(given["metadata"], state_dict_metadata=entries)}
    )


def _add_keys_of_peers(original: Call, given: dict[str, Any]) -> Any:
    """With `use_orig_params`, FSDP1's optimizer has state only for the parameters in its own shard."""
    import torch.distributed as dist

    if not given["merge_keys"]:  # every rank has the same keys, so those of rank 0 need not be waited for
        _, own = original(**given | {"merge_keys": dist.get_rank(given["group"]) > 0})
        add_note(Omission.UNKNOWN_READ, current_line())
        return list(own), own
    keys, own = original(**given)
    units = given["fqn_to_fsdp_param_info"]
    names = [tuple(given["param_to_fqns"].get(one, ())) for one in given["param_key_to_param"].values()]
    trained = [one for one in names if one and one[0] in units and _is_trained(units[one[0]], one[0])]
    absent = [one for one in trained if not _is_in_shard(units[one[0]], one[0])]
    if pattern := next((key for key in keys if key.is_fsdp_managed), None):
        keys = sorted({*keys, *(pattern._replace(unflat_param_names=one) for one in absent)})
    elif absent and absent == trained:  # nothing here shows what state the peers keep
        add_note(Omission.GUESSED, "FSDP's optim_state_dict on a rank that holds no trained parameter")
    return keys, own


def _is_trained(unit: Any, name: str) -> bool:
    return bool(unit.param_requires_grad[unit.param_indices[name]])


def _is_in_shard(unit: Any, name: str) -> bool:
    return bool(unit.handle.flat_param._shard_param_infos[unit.param_indices[name]].in_shard)


def _add_state_of_peers(original: Call, given: dict[str, Any]) -> Any:
    """A peer's parameter gets the kinds of state that one here has. This rank's part of each is empty."""
    import torch

    units, own = given["fqn_to_fsdp_param_info"], given["optim_state_key_to_param_key"]
    states = given["optim_state_dict"]
    managed = {
        key: name for key in given["all_optim_state_keys"] if (name := key.unflat_param_names[0]) in units
    }
    by_unit = {id(units[name]): states[own[key]] for key, name in managed.items() if key in own}
    given["optim_state_key_to_param_key"], given["optim_state_dict"] = dict(own), dict(states)
    scalars: dict[str, dict[str, Any]] = {}
    for key, name in managed.items():
        if key in own:
            continue
        scalars[name], empty = {}, {}
        for kind, value in by_unit.get(id(units[name]), next(iter(by_unit.values()))).items():
            if torch.is_tensor(value) and value.dim():
                empty[kind] = value.new_empty(0)
            else:
                scalars[name][kind] = value.to("cpu", copy=True) if torch.is_tensor(value) else value
        given["optim_state_key_to_param_key"][key], given["optim_state_dict"][key] = key, empty
    gathered = original(**given)
    # torch takes the step count only from a rank whose part is not empty.
    return {name: scalars.get(name, {}) | state for name, state in gathered.items()}


WRAPPERS = {
    "torch.distributed.checkpoint.utils": {
        f"_DistWrapper.{name}": _coordinate_alone
        for name in ("reduce_scatter", "all_reduce", "all_gather", "barrier")
    },
    "torch.distributed.checkpoint.default_planner": {"_validate_global_plan": _validate_whole_tensors},
    "torch.distributed.checkpoint._async_process_executor": {
        "_ProcessBasedAsyncCheckpointExecutor.execute_save": _refuse_process
    },
    "torch.distributed.fsdp._optim_utils": {
        "_map_param_key_to_optim_keys": _add_keys_of_peers,
        "_convert_state_with_orig_params": _add_state_of_peers,
    },
}
