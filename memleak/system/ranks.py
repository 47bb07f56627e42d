"""The environment of each rank of a job, as torchrun would set it."""

import os
import socket

_LOOPBACK = "127.0.0.1"
LONE_RANK = "MEMLEAK_EMULATOR_WORLD"  # is set under --world-size, where no launcher started anything


def own_rank() -> int | None:
    """Return this process's rank, if torchrun or a launcher like it started several."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ["RANK"]) if is_launched and LONE_RANK not in os.environ else None


def quiet_flight_recorder() -> dict[str, str]:
    """Return what switches off torch's log of 2,000 collectives, which looks like a leak until it fills."""
    is_chosen = os.environ.keys() & {"TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"}
    return {} if is_chosen else {"TORCH_FR_BUFFER_SIZE": "0"}


def rank_environments(size: int) -> list[dict[str, str]]:
    """Return the variables of each of `size` ranks on this machine. They stay off its network."""
    with socket.create_server((_LOOPBACK, 0)) as unused:
        port = unused.getsockname()[1]
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    defaults |= {"OMP_NUM_THREADS": "1"} if size > 1 else {}
    shared = {name: os.environ.get(name, value) for name, value in defaults.items()} | quiet_flight_recorder()
    shared |= {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": f"memleak-{port}"}
    shared |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "0"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size))
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(size)]
