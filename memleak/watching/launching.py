"""`memleak watch --ranks N`: starts the ranks of a script on this machine, as torchrun would."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from memleak.model.results import Result
from memleak.runner.postmortem import describe_exit
from memleak.runner.ranks import LOOPBACK, keep_to_loopback
from memleak.watching.merging import Account, load_account, merge


def watch_ranks(name: str, size: int, arguments: Sequence[str], script: Sequence[str]) -> list[Result]:
    """Run `memleak watch ARGUMENTS SCRIPT` on each rank, and merge the accounts that they leave."""
    keep_to_loopback()
    if size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    died: dict[int, Account] = {}
    with tempfile.TemporaryDirectory(prefix="memleak-") as folder:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=size,
            run_id=Path(folder).name,
            rdzv_backend="c10d",
            rdzv_endpoint=f"{LOOPBACK}:0",
            local_addr=LOOPBACK,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            elastic_launch(config, sys.executable)(
                "-m", "memleak", "watch", "--accounts", folder, *arguments, *script
            )
        except ChildFailedError as error:
            for rank, failure in error.failures.items():
                if failure.exitcode != -signal.SIGTERM:
                    reason = f"The script {describe_exit(failure.exitcode)}."
                    died[rank] = Account(Result(name, "error", reason=reason), "died")
        except SignalException:  # the ranks were given the signal too, and have reported
            pass
        accounts = {int(path.stem): load_account(path.read_text()) for path in Path(folder).glob("*.json")}
        for path in Path(folder).glob("*.pid"):
            with contextlib.suppress(OSError):  # each rank leads a process group, with its workers in it
                os.killpg(int(path.read_text()), signal.SIGKILL)
    return merge(name, size, died | accounts)
